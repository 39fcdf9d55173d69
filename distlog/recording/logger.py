"""`distlog.logger`: loguru's logger, with the rank and step in `extra`."""

import os
from typing import Any

import loguru

from distlog.recording import recorder
from distlog.recording.guard import guarded


@guarded
def _recorded_position() -> tuple[int | None, int | None] | None:
    if recorder.current is None:
        return None
    return recorder.current.open().writer.rank, recorder.current.steps.number


def _add_position(record: Any) -> None:
    launched_as = os.environ.get("RANK", "")
    rank, step = _recorded_position() or (int(launched_as) if launched_as.isdecimal() else 0, None)
    record["extra"].setdefault("rank", rank)
    record["extra"].setdefault("step", step)


logger = loguru.logger.patch(_add_position)
