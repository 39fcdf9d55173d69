"""Records whether an optimizer's gradients are still there when the next passes add to them.

There are many ways to zero a gradient, and some leave no trace but its values. So this follows a
few values of one gradient from an update to the next, which launches no kernel. One zeroing ends
that, so a healthy job pays for it once.
"""

import functools
from collections.abc import Callable
from typing import Any

from distlog.events.zeroing import Zeroing
from distlog.integrations.torch import backward, module_calls, optimizers, probes
from distlog.integrations.torch.tensors import leaves
from distlog.recording.integration import Integration
from distlog.recording.recorder import active

_MAX_OPTIMIZERS = 16
_MAX_PASSES = 1024  # an optimizer that waits longer for its next update is no longer in use


class _Watch:
    """Follows one optimizer. On a GPU the values arrive late, but in their order."""

    def __init__(self, optimizer: Any, number: int) -> None:
        self._name, self._number = type(optimizer).__name__, number
        self.is_over = False
        self._probe: probes.WeightProbe | None = None
        self._identity = self._passes = 0
        self._values: list[float] = []
        self._was_filled = self._has_grown = self._is_handled = False

    def start(self, optimizer: Any) -> None:
        self._probe = probes.pick(optimizer)
        if self._probe:
            self._identity, self._passes = self._probe.gradient()._cdata, 0
            backward.followers.append(self)
            self._read(self._see_update)

    def before_pass(self) -> None:
        self._passes += 1
        if self._passes > _MAX_PASSES or not self._probe or self._probe.optimizer() is None:
            self._stop()
        else:
            self._read(self._see_before_pass)

    def after_pass(self) -> None:
        self._read(self._see_after_pass)

    def finish(self) -> None:
        if self._probe:
            self._read(functools.partial(self._see_next_update, active().steps.number))
            self._stop()

    def _stop(self) -> None:
        if self._probe:
            self._probe = None
            backward.followers.remove(self)

    def _read(self, use: Callable[[list[float]], None]) -> None:
        gradient = self._probe.gradient() if self._probe else None
        is_same = gradient is not None and gradient._cdata == self._identity
        if self.is_over or not is_same or not probes.read(gradient, use):
            self._end(active().steps.number)
            self._stop()

    def _see_update(self, values: list[float]) -> None:
        self._values, self._has_grown, self._is_handled = values, False, False
        self._was_filled = any(values)  # zeros look the same whether or not they are kept

    def _see_before_pass(self, values: list[float]) -> None:
        # A script that scales its gradients, as for a momentum, keeps them on purpose.
        self._is_handled |= repr(values) != repr(self._values)  # as text, NaN equals NaN

    def _see_after_pass(self, values: list[float]) -> None:
        self._has_grown |= repr(values) != repr(self._values)
        self._values = values

    def _see_next_update(self, step: int | None, values: list[float]) -> None:
        # Otherwise a change since the last pass is a clip, an unscaling or a reduction.
        may_be_copied = not self._has_grown or active().updates.makes_own_gradients
        is_overwritten = may_be_copied and repr(values) != repr(self._values)
        if self._is_handled or is_overwritten:
            self._end(step)
        elif self._has_grown and self._was_filled and not self.is_over:
            active().observe(Zeroing(optimizer=self._name, number=self._number, is_kept=True), step)

    def _end(self, step: int | None) -> None:
        if not self.is_over:
            self.is_over = True
            event = Zeroing(optimizer=self._name, number=self._number, is_kept=False)
            active().observe(event, step)


_watches: dict[optimizers.Known, _Watch] = {}


def _attach(autograd: Any) -> None:
    optimizers.before_step.append(_before_update)
    active().on_fork.append(_watches.clear)


def _before_update(optimizer: Any, known: optimizers.Known) -> bool:
    watch = _watches.get(known)
    if not watch and len(_watches) < _MAX_OPTIMIZERS:
        watch = _watches[known] = _Watch(optimizer, len(_watches))
    if watch and not watch.is_over and not module_calls.is_tracing():
        with leaves.unseen():
            watch.finish()
            if not watch.is_over and active().steps.is_due(known.steps):
                watch.start(optimizer)
    return not watch or watch.is_over


INTEGRATION = Integration("torch.zeroing", {"torch.autograd": _attach})
