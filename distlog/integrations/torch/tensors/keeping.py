"""Keeps watched tensors as safetensors files, up to the rank's share of DISTLOG_WATCH_KEEP."""

import itertools
import sys
from typing import Any

from distlog.events.tensors import KeepLimit
from distlog.integrations.torch import readback
from distlog.interruptions import ignoring
from distlog.recording.recorder import active

_FILE_OVERHEAD_BYTES = 128
_numbers = itertools.count()
_used = 0


def keep(tensor: Any) -> str | None:
    """The file's name, or None where keeping is off or its room is used up."""
    global _used
    recorder = active()
    if not (recorder.settings.watch_keep and recorder.place and recorder.spool):
        return None
    share = recorder.settings.watch_keep // recorder.place.world_size
    was_full, _used = _used > share, _used + tensor.nbytes + _FILE_OVERHEAD_BYTES
    if _used > share:
        if not was_full:
            recorder.emit(KeepLimit())
        return None
    name = f"{recorder.spool.writer.name}.tensor-{next(_numbers):06}.safetensors"
    path = recorder.spool.folder / name

    def write(copy: Any) -> None:
        from safetensors.torch import save

        with ignoring(OSError):  # the spool reports a failing disk
            path.write_bytes(save({"tensor": copy}))

    contiguous = sys.modules["torch"].contiguous_format
    readback.copy_later(tensor.detach().clone(memory_format=contiguous), write)
    return name
