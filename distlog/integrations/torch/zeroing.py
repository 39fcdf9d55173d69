"""Records whether an optimizer's gradients are still there when the next passes add to them.

There are many ways to zero a gradient, and some leave no trace but its values. So this follows a
few values of one gradient from an update to the next, which launches no kernel. One zeroing ends
that, so a healthy job pays for it once.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

from distlog.events.zeroing import Zeroing
from distlog.integrations.torch import backward, holdings, module_calls, optimizers, readback
from distlog.integrations.torch.tensors import leaves
from distlog.recording.integration import Integration
from distlog.recording.recorder import active

_VALUES = 64
_MAX_OPTIMIZERS = 16
_MAX_PASSES = 1024  # an optimizer that waits longer for its next update is no longer in use


class _Watch:
    """Follows one optimizer. On a GPU the values arrive late, but in their order."""

    def __init__(self, optimizer: Any, number: int) -> None:
        self._optimizer, self._number = weakref.ref(optimizer), number
        self._name = type(optimizer).__name__
        self.is_over = False
        # A weak reference to a weight would make `torch.utils.swap_tensors` refuse it.
        self._place: tuple[int, int] | None = None  # in `param_groups`, while one is followed
        self._identity = self._passes = 0
        self._values: list[float] = []
        self._was_filled = self._has_grown = self._is_handled = False

    def start(self) -> None:
        """Picks the last weight with a gradient, since the first is often a sparsely used table."""
        groups = getattr(self._optimizer(), "param_groups", [])
        for group in reversed(range(len(groups))):
            for place in reversed(range(len(groups[group]["params"]))):
                self._place = group, place
                if (gradient := self._gradient()) is not None and head_of(gradient) is not None:
                    self._identity, self._passes = gradient._cdata, 0
                    _following.append(self)
                    self._read(self._see_update)
                    return
        self._place = None

    def before_pass(self) -> None:
        self._passes += 1
        if self._passes > _MAX_PASSES or self._optimizer() is None:
            self._stop()
        else:
            self._read(self._see_before_pass)

    def after_pass(self) -> None:
        self._read(self._see_after_pass)

    def finish(self) -> None:
        if self._place is not None:
            self._read(functools.partial(self._see_next_update, active().steps.number))
            self._stop()

    def _stop(self) -> None:
        if self._place is not None:
            self._place = None
            _following.remove(self)

    def _gradient(self) -> Any:
        groups = getattr(self._optimizer(), "param_groups", [])
        group, place = self._place or (len(groups), 0)
        if group >= len(groups) or place >= len(groups[group]["params"]):
            return None
        weight = groups[group]["params"][place]
        return weight.grad if weight.is_leaf else None

    def _read(self, use: Callable[[list[float]], None]) -> None:
        gradient = self._gradient()
        is_same = gradient is not None and gradient._cdata == self._identity
        if is_same and not self.is_over and (head := head_of(gradient)) is not None:
            readback.later(head, use)
        else:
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
_following: list[_Watch] = []


def head_of(gradient: Any) -> Any:
    """Returns a view of the first values that this rank holds, or None if there is none."""
    local = holdings.local(gradient)
    if local is None or not local.numel():
        return None
    if not local.is_contiguous():  # as in channels-last; one value needs no kernel either
        return local.as_strided((1,), (1,))
    return local.view(-1)[:_VALUES]


def _attach(autograd: Any) -> None:
    optimizers.before_step.append(_before_update)
    backward.before.append(_before_pass)
    backward.after.append(_after_pass)
    active().on_fork += [_watches.clear, _following.clear]


def _before_update(optimizer: Any, known: optimizers.Known) -> None:
    """Runs in every step."""
    watch = _watches.get(known)
    if not watch and len(_watches) < _MAX_OPTIMIZERS:
        watch = _watches[known] = _Watch(optimizer, len(_watches))
    if watch and not watch.is_over and not module_calls.is_tracing():
        with leaves.unseen():
            watch.finish()
            if not watch.is_over and active().steps.is_due(known.steps):
                watch.start()


def _before_pass(tensors: Any) -> None:
    """Runs in every step."""
    if _following:
        _tell(_Watch.before_pass)


def _after_pass(tensors: Any) -> None:
    """Runs in every step."""
    if _following:
        _tell(_Watch.after_pass)


def _tell(look: Callable[[_Watch], None]) -> None:
    if not module_calls.is_tracing():
        with leaves.unseen():
            for watch in list(_following):
                look(watch)


INTEGRATION = Integration("torch.zeroing", {"torch.autograd": _attach})
