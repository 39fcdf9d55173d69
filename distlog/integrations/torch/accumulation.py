"""Records the passes of an accumulation whose gradients are zeroed before the update.

It follows a few values of one gradient through the first updates that have several passes, which
launches no kernel. An update that keeps all its passes ends that.
"""

import math
import sys
import weakref
from typing import Any, NamedTuple

from distlog.events.zeroing import DiscardedPasses
from distlog.integrations.process import stacks
from distlog.integrations.torch import backward, module_calls, optimizers, probes
from distlog.integrations.torch.tensors import leaves
from distlog.recording.integration import Integration
from distlog.recording.recorder import active

_UPDATES = 6
_MAX_PASSES = 512  # in all, since the followed optimizer may never update again
_LEAST_VALUES = 8  # fewer may point the same way by chance
_SAME_DIRECTION = 0.9999  # a cosine; clipping rounds a 16-bit gradient by less


class _Pass(NamedTuple):
    """A GPU fills the lists later. They stay empty where there is no gradient."""

    stack: int  # its hash
    weight: list[float]
    before: list[float]
    after: list[float]


class _Watch:
    """Follows the job's first optimizer."""

    def __init__(self) -> None:
        self.is_over = False
        self._optimizer: weakref.ref[Any] | None = None
        self._probe: probes.WeightProbe | None = None
        self._passes: list[_Pass] = []
        self._followed_passes = 0
        self._passes_before = 0  # the job's, at the last update
        self._site: str | None = None

    def before_update(self, optimizer: Any, known: optimizers.Known) -> bool:
        if self.is_over or module_calls.is_tracing():
            return self.is_over
        self._optimizer = self._optimizer or weakref.ref(optimizer)
        passes, self._passes = self._passes, []  # any optimizer's update may have used them
        if optimizer is not self._optimizer():
            return False
        so_far = active().updates.passes
        with leaves.unseen():
            if passes and self._probe:
                self._judge(type(optimizer).__name__, passes, self._probe.gradient())
            accumulates = so_far - self._passes_before > 1
            self._probe = probes.pick(optimizer, _LEAST_VALUES) if accumulates else None
        self._passes_before = so_far
        self.is_over |= known.steps >= _UPDATES
        if self._probe and self not in backward.followers:
            backward.followers.append(self)
        return self.is_over

    def forget_passes(self) -> None:
        self._passes = []

    def before_pass(self) -> None:
        self._followed_passes += 1
        self.is_over |= self._followed_passes > _MAX_PASSES
        if self.is_over or not self._probe:
            backward.followers.remove(self)
            return
        one = _Pass(stacks.hash_of_lines(sys._getframe()), [], [], [])
        self._passes.append(one)
        self._site = stacks.own_line(sys._getframe())
        probes.read(self._probe.weight(), one.weight.extend)
        probes.read(self._probe.gradient(), one.before.extend)

    def after_pass(self) -> None:
        if self._passes and self._probe and not self.is_over:
            probes.read(self._probe.gradient(), self._passes[-1].after.extend)

    def _judge(self, name: str, passes: list[_Pass], gradient: Any) -> None:
        step, site = active().steps.number, self._site

        def use(applied: list[float]) -> None:
            if lost := _lost_passes(passes, applied):
                event = DiscardedPasses(
                    optimizer=name, passes=len(passes), lost_passes=lost, site=site
                )
                active().observe(event, step)
            else:
                self.is_over = True

        probes.read(gradient, use)


def _lost_passes(passes: list[_Pass], applied: list[float]) -> int:
    """Some methods zero on purpose, and each shows that in one of three ways.

    An attack on the inputs makes its passes from another line. SAM moves the weights between its
    passes. A script that adds up the gradients itself does not apply the last pass's.
    """
    first, last = passes[0], passes[-1]
    is_one_loop = all((one.stack, one.weight) == (first.stack, first.weight) for one in passes)
    if not (is_one_loop and _has_same_direction(applied, last.after)):
        return 0
    places = range(1, len(passes))
    zeroings = (at for at in places if any(passes[at - 1].after) and not any(passes[at].before))
    return max(zeroings, default=0)


def _has_same_direction(one: list[float], other: list[float]) -> bool:
    """Clipping and unscaling change only a gradient's length."""
    if len(one) != len(other) or sum(map(bool, one)) < _LEAST_VALUES:
        return False
    product = sum(a * b for a, b in zip(one, other, strict=True))
    return product > _SAME_DIRECTION * math.hypot(*one) * math.hypot(*other)


_watch = _Watch()


def note_scaled_update() -> None:
    """A scaler rightly throws away the passes of an update that it skips."""
    _watch.forget_passes()


def _attach(autograd: Any) -> None:
    optimizers.before_step.append(_watch.before_update)
    active().on_fork.append(_watch.__init__)  # type: ignore[misc]


INTEGRATION = Integration("torch.accumulation", {"torch.autograd": _attach})
