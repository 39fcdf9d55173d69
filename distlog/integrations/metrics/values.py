"""Takes a number in any form. One on a GPU is read once its copy has arrived."""

import numbers
import operator
import sys
from collections.abc import Callable
from typing import Any

from distlog.events.codec import MAX_NUMBER
from distlog.events.metrics import USER
from distlog.integrations.torch import module_calls, readback
from distlog.integrations.torch.tensors import leaves
from distlog.recording import recorder
from distlog.recording.calls import is_off
from distlog.recording.guard import guarded
from distlog.recording.notices import say_once
from distlog.recording.recorder import active

Use = Callable[[float], None]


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


def read_ratio(above: Any, below: Any, use: Use) -> None:
    """Divides two tensors of one element on the host, which launches no kernel."""
    with leaves.unseen():
        pair = [_local_part(above), _local_part(below)]
        if all(map(leaves.is_readable, pair)):
            readback.all_on_host(pair, lambda copies: use((copies[0] / copies[1]).item()))


def _local_part(tensor: Any) -> Any:
    """Returns a replicated DTensor's local tensor. Any other DTensor would take a collective."""
    if type(tensor).__name__ == "DTensor" and all(p.is_replicate() for p in tensor.placements):
        return tensor._local_tensor
    return tensor


def _read_tensor(tensor: Any, use: Use) -> bool:
    if module_calls.is_tracing():
        return True
    with leaves.unseen():
        if is_number := leaves.is_readable(tensor) and tensor.numel() == 1:
            readback.on_host(tensor, lambda copy: use(float(copy.item())))
    return bool(is_number)


def numbered(name: str, number: int) -> str:
    """loss, loss_2, loss_3."""
    return f"{name}_{number + 1}" if number else name
