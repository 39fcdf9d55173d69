"""Keeps watched tensors as safetensors files, up to the rank's share of DISTLOG_WATCH_KEEP."""

import functools
import itertools
import json
import sys
from pathlib import Path
from typing import Any

from distlog.events.tensors import KeepLimit
from distlog.integrations.torch import readback
from distlog.integrations.torch.tensors import pieces
from distlog.interruptions import ignoring
from distlog.recording.recorder import active
from distlog.store import budget, layout

_FILE_OVERHEAD_BYTES = 128
_WORD_BYTES = 8
_numbers = itertools.count()
_used, _was_full = 0, False


def keep(tensor: Any) -> str | None:
    """Returns the file's name, or None where the tensor is not kept."""
    global _used, _was_full
    recorder = active()
    if not (recorder.settings.watch_keep and recorder.place and recorder.spool):
        return None
    if not _stored_name(tensor.dtype):
        return None
    allowed = min(recorder.settings.watch_keep, _room_on_disk(recorder.spool.folder))
    _used += tensor.nbytes + _FILE_OVERHEAD_BYTES
    if _used > allowed // recorder.place.world_size:
        if not _was_full:
            recorder.emit(KeepLimit())
        _was_full = True
        return None
    name = f"{recorder.spool.writer.name}.tensor-{next(_numbers):06}.safetensors"
    file = _File(recorder.spool.folder / name, _header(tensor))
    for piece in pieces.split(tensor.detach()):
        readback.on_host(piece.contiguous(), file.append)
    return name


def _room_on_disk(folder: Path) -> int:
    """Kept tensors may take as much of the disk as the spools may, whatever the setting says."""
    with ignoring(OSError):  # the disk is nearly full
        return budget.room_bytes(layout.run_of(folder))
    return 0


class _File:
    """Is written piece by piece, since safetensors' own writer needs whole copies of a tensor."""

    def __init__(self, path: Path, header: bytes) -> None:
        self._path, self._header, self._has_failed = path, header, False

    def append(self, piece: Any) -> None:
        if self._has_failed:  # the rest would land in the wrong place
            return
        flat = piece.as_strided([piece.numel()], [1])
        self._has_failed = True
        with ignoring(OSError):  # the spool reports a failing disk
            with self._path.open("ab") as file:
                file.write(self._header)
                file.write(flat.view(sys.modules["torch"].uint8).numpy())
            self._header, self._has_failed = b"", False


def _header(tensor: Any) -> bytes:
    """The format begins with the length of a JSON object, which is padded to whole words."""
    entry = {
        "dtype": _stored_name(tensor.dtype),
        "shape": list(tensor.shape),
        "data_offsets": [0, tensor.nbytes],
    }
    text = json.dumps({"tensor": entry}, separators=(",", ":")).encode()
    text += b" " * (-len(text) % _WORD_BYTES)
    return len(text).to_bytes(_WORD_BYTES, "little") + text


@functools.cache
def _stored_name(dtype: Any) -> str | None:
    """Asks safetensors what it calls the dtype. It has no name for some kinds of float8."""
    import safetensors.torch

    example = sys.modules["torch"].empty(1, dtype=dtype, device="cpu")
    with ignoring(KeyError, safetensors.SafetensorError):
        [(_, stored)] = safetensors.deserialize(safetensors.torch.save({"example": example}))
        return stored["dtype"]
    return None
