"""Records the learning rates of each optimizer when they change."""

import functools
import operator
from typing import Any

from distlog.events.metrics import RATE
from distlog.integrations.metrics import values
from distlog.integrations.torch import optimizers
from distlog.recording.integration import Integration
from distlog.recording.recorder import active

_MAX_OPTIMIZERS, _MAX_GROUPS = 16, 8
_rate_of = operator.methodcaller("get", "lr")
# By the id of its first weight, so that an optimizer that is made anew goes on with its series.
_numbers: dict[int, int] = {}


def _attach(module: Any) -> None:
    optimizers.before_step.append(_see)
    active().on_fork.append(_numbers.clear)


def _see(optimizer: Any, known: optimizers.Known) -> None:
    """Runs in every step."""
    rates = list(map(_rate_of, optimizer.param_groups[:_MAX_GROUPS]))
    if not rates or (type(rates[0]) is float and known.has_plain_rates and rates == known.rates):
        return
    # A tensor changes in place, and comparing one would sync its device.
    known.has_plain_rates = all(type(rate) is float for rate in rates)
    known.rates = rates if known.has_plain_rates else []
    number = _numbers.setdefault(known.first_weight, min(len(_numbers), _MAX_OPTIMIZERS))
    if number == _MAX_OPTIMIZERS:
        del _numbers[known.first_weight]
        return
    metrics, step = active().metrics, active().steps.number or 0
    for place, rate in enumerate(rates):
        if rate is not None and optimizer.param_groups[place]["params"]:
            name = values.numbered("lr", number) + (f"/group_{place}" if place else "")
            add = functools.partial(metrics.add_if_changed, metrics.series(name, RATE), step)
            values.read(rate, add)


INTEGRATION = Integration("metrics.rates", {"torch.optim.optimizer": _attach})
