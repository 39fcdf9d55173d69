"""Takes a number in any form. One on a GPU stays there, and is read later with many others."""

import functools
import numbers
import operator
import os
import sys
import time
from collections.abc import Callable
from typing import Any

from distlog.events.codec import MAX_NUMBER
from distlog.events.metrics import USER
from distlog.integrations.torch import module_calls, readback
from distlog.integrations.torch.tensors import leaves
from distlog.interruptions import ignoring
from distlog.keeping import never_free
from distlog.recording import recorder
from distlog.recording.calls import is_off
from distlog.recording.guard import guarded
from distlog.recording.notices import say_once
from distlog.recording.recorder import active

Use = Callable[[float], None]
_BATCH, _MAX_WAIT_SECONDS = 64, 2


class _OnDevice:
    def __init__(self) -> None:
        self.copies: list[Any] = []
        self.uses: list[Use] = []
        self.began = time.monotonic()


_batches: dict[Any, _OnDevice] = {}  # by device


def metric(name: str, value: Any) -> None:
    """Records a number, or a one-element tensor on any device with no sync, at the current step."""
    if not is_off():
        _record_users(name, value)


@guarded
def _record_users(name: object, value: Any) -> None:
    current = recorder.active()
    if not current.silenced:
        current.open()
    if not record(str(name), USER, value):
        text = f"metric {name!r} is not recorded: it takes a number or a tensor of one element."
        say_once(f"metric {name}", text, current.where().scratch)


def record(name: str, source: str, value: Any, step: Any = None) -> bool:
    """False if the value is no single number."""
    metrics = active().metrics
    if not (isinstance(step, numbers.Integral) and abs(int(step)) <= MAX_NUMBER):
        step = active().steps.number or 0
    at = operator.index(step)
    return read(value, lambda number: metrics.add(metrics.series(name, source), at, number))


def read(value: Any, use: Use) -> bool:
    """Calls `use` now, or for a GPU's tensor later. False if the value is no single number."""
    torch = sys.modules.get("torch")
    if torch and isinstance(value, torch.Tensor):
        return _read_tensor(_local_part(value), use)
    if type(value).__module__ == "numpy" and getattr(value, "size", 0) == 1:
        value = value.item()
    if is_number := isinstance(value, numbers.Real):
        use(float(value))
    return is_number


def _local_part(tensor: Any) -> Any:
    """Of a DTensor, where that is the whole. Making it so would take a collective."""
    if type(tensor).__name__ == "DTensor" and all(p.is_replicate() for p in tensor.placements):
        return tensor._local_tensor
    return tensor


def _read_tensor(tensor: Any, use: Use) -> bool:
    if not leaves.is_readable(tensor) or tensor.numel() != 1:
        return False
    if module_calls.is_tracing():
        return True
    with leaves.unseen():
        if tensor.is_cpu:
            number = float(tensor.item())
        else:  # a copy, since the job may change its own in place
            _keep(tensor.reshape(()).to(sys.modules["torch"].float64, copy=True), use)
            return True
    use(number)
    return True


def _keep(copy: Any, use: Use) -> None:
    _prepare()
    batch = _batches.get(copy.device) or _batches.setdefault(copy.device, _OnDevice())
    batch.copies.append(copy)
    batch.uses.append(use)
    if len(batch.copies) >= _BATCH or time.monotonic() - batch.began > _MAX_WAIT_SECONDS:
        _send(copy.device)


def _send(device: Any) -> None:
    batch = _batches.pop(device)

    def share_out(arrived: list[float]) -> None:
        for use, number in zip(batch.uses, arrived, strict=True):
            use(number)

    readback.later(sys.modules["torch"].stack(batch.copies), share_out)


@functools.cache
def _prepare() -> None:
    active().on_finish.insert(0, _send_all)  # before the hook that waits for the copies
    os.register_at_fork(after_in_child=_abandon)


@guarded
def _send_all() -> None:
    with ignoring(RuntimeError):  # the job's own CUDA error
        for device in list(_batches):
            _send(device)


def _abandon() -> None:
    """Freeing a GPU's tensor may call CUDA, which aborts a forked child."""
    never_free(dict(_batches))
    _batches.clear()


def numbered(name: str, number: int) -> str:
    """loss, loss_2, loss_3."""
    return f"{name}_{number + 1}" if number else name
