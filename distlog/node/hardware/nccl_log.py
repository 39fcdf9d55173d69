"""Reads the warnings that `integrations/torch/nccl_warnings.py` has NCCL write for a rank."""

import contextlib
import os
import re
from pathlib import Path

from distlog.events import hardware
from distlog.events.hardware import DeviceReport

_READ_BYTES = 64 << 10  # of a file at each look; the rest of a flood is dropped
_MOST_DISK_BYTES = 4 << 20
_MARK = "NCCL WARN "
# An event "on QP" or "on CQ" is left out, since a program or its peer can cause that.
_ADAPTER_FAILED = re.compile(r"NET/IB ?: (\S+:\d+) async fatal event: ")


class NcclLog:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._offsets: dict[Path, int] = {}

    def new_warnings(self) -> list[str]:
        lines = []
        with contextlib.suppress(OSError):
            for path in self._folder.iterdir():
                lines += self._new_text(path).splitlines()
        return [line[line.index(_MARK) :] for line in lines if _MARK in line]

    def _new_text(self, path: Path) -> str:
        with open(path, "r+b") as file:
            offset, status = self._offsets.get(path, 0), os.fstat(file.fileno())
            file.seek(offset)
            text = file.read(_READ_BYTES)
            is_flood = len(text) == _READ_BYTES
            text = text[: text.rfind(b"\n") + 1]
            self._offsets[path] = status.st_size if is_flood else offset + len(text)
            if status.st_blocks * 512 > _MOST_DISK_BYTES:
                file.truncate(0)  # NCCL goes on at its own offset, after a hole that takes no room
        return text.decode(errors="replace")


def report_in(warning: str, rank: int) -> DeviceReport | None:
    if not (found := _ADAPTER_FAILED.search(warning)):
        return None
    return DeviceReport(device=found[1], what=hardware.ADAPTER_FAILED, text=warning, ranks=[rank])
