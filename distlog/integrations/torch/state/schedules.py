"""Knows where the learning-rate schedules stand, and records the rates with which a run begins."""

import weakref
from typing import Any

from distlog.events.resuming import FIRST_RATES, FirstRates, Schedule
from distlog.recording.recorder import active

_MAX_OPTIMIZERS = _MAX_SCHEDULES = 8
_LENGTHS = ("T_max", "total_iters", "total_steps")
_schedulers: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()  # by id
_updating: "list[tuple[weakref.ref[Any], list[float]]]" = []  # each with its first rates


def forget() -> None:
    _updating.clear()


def note_scheduler(result: object, scheduler: Any, *args: Any, **kwargs: Any) -> None:
    _schedulers[id(scheduler)] = scheduler


def note_update(optimizer: Any, count: int) -> None:
    """Takes one of an optimizer's first updates, which `count` others came before."""
    if active().where().rank or (rate := _highest(optimizer, "lr")) is None:
        return
    if not count and len(_updating) < _MAX_OPTIMIZERS:
        _updating.append((weakref.ref(optimizer), []))
    for number, (held, first) in enumerate(_updating):
        if held() is optimizer:
            first.append(rate)
            if len(first) == FIRST_RATES:
                base = _highest(optimizer, "initial_lr") or first[0]
                active().observe(FirstRates(optimizer=number, rates=first, base=base))


def rates() -> dict[int, float]:
    alive = ((number, held()) for number, (held, _) in enumerate(_updating))
    found = ((number, _highest(one, "lr")) for number, one in alive if one is not None)
    return {number: rate for number, rate in found if rate is not None}


def _highest(optimizer: Any, key: str) -> float | None:
    """A rate that is a tensor is left out, since reading it could sync a GPU."""
    given = (group.get(key) for group in optimizer.param_groups)
    return max((float(rate) for rate in given if isinstance(rate, float | int)), default=None)


def schedules() -> list[Schedule]:
    found = []
    for scheduler in list(_schedulers.values()):
        fields = vars(scheduler)
        ends = [*(fields.get(name) for name in _LENGTHS), *fields.get("milestones", ())]
        length = max((end for end in ends if type(end) is int), default=0)
        period = fields["step_size"] if type(fields.get("step_size")) is int else 0
        if type(position := fields.get("last_epoch")) is int:
            found.append(Schedule(type(scheduler).__name__, position, length, period))
    return found[:_MAX_SCHEDULES]
