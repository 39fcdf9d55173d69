"""Records the sum of what `backward` is given for an update, as a series for each set of weights.

The gradients that a pass changes tell those weights. Walking the autograd graph would give each
node a Python object, and freeing a long chain of those overflows the stack.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from distlog.events.metrics import LOSS
from distlog.integrations.metrics import values
from distlog.integrations.torch import (
    backward,
    device_time,
    layout,
    module_calls,
    optimizers,
    root_model,
    weights,
)
from distlog.integrations.torch.tensors import leaves
from distlog.recording.guard import guarded
from distlog.recording.integration import Integration
from distlog.recording.metrics import LiveSeries
from distlog.recording.recorder import active

_MAX_KINDS, _MAX_LOSSES = 64, 16
_MAX_PLACE = 8  # later passes before one update are of one kind
_TORCHS_FRAME = 6  # Tensor.backward's
_SAME_WEIGHTS = 0.75  # a model's branches may differ from step to step


class Scaled(NamedTuple):
    """What a GradScaler has just done."""

    scale: Any
    given: Any
    result: int  # its id


class _Kind(NamedTuple):
    """What tells one model's backward pass from another's, and is cheap enough for every step."""

    place: int  # among the passes since the last update
    last_stepped: int
    root: int
    callers: tuple[int, int]


_Known = tuple[int, LiveSeries | None]  # a loss's number and its series
Gradients = dict[int, tuple[int, int]]  # the identity and version of each, by its weight's id


class _Sum:
    """One loss, over the passes of an update. A GPU's parts arrive later."""

    __slots__ = ("series", "step", "total", "unread")

    def __init__(self, series: LiveSeries | None) -> None:
        self.series, self.total, self.unread = series, 0.0, 0
        self.step: int | None = None  # known once there are no more parts

    def add(self, factor: float, part: float) -> None:
        self.total += part * factor
        self.unread -= 1
        if self.step is not None:
            self.close(self.step)

    def close(self, step: int) -> None:
        self.step = step
        if not self.unread:
            active().metrics.add(self.series, step, self.total * layout.built.loss_parts)


def _calling_places() -> tuple[int, int]:
    """Returns where the two functions above torch's own have made their calls."""
    frame: Any = sys._getframe(_TORCHS_FRAME)
    caller = frame.f_back or frame
    return caller.f_lasti, (caller.f_back or caller).f_lasti


class _Losses:
    def __init__(self) -> None:
        self.weights: list[set[int]] = []  # the ids of those that each loss reaches
        self.known: dict[_Kind, _Known] = {}
        self.number = 0  # of the latest
        self.scaled: Scaled | None = None
        self.engine_scale = 1.0  # the factor of a loss scaler that keeps it on the host
        self.summed_over = 1.0  # the number of ranks whose gradients are summed, not averaged
        self.is_in_schedule = False  # a pipeline's schedule says for itself what the loss is
        self._sums: dict[int, _Sum] = {}  # by the number of the loss
        self._since_update = 0
        self._most_applied = 0  # the most passes that one update has had

    def see(self, this_pass: backward.Pass) -> None:
        """Runs in every step."""
        scaled, self.scaled = self.scaled, None
        if self.is_in_schedule or len(this_pass.tensors) != 1:
            return
        torch, loss = sys.modules["torch"], this_pass.tensors[0]
        with torch._C.DisableTorchFunction():
            if not isinstance(loss, torch.Tensor) or loss.numel() != 1 or loss.is_complex():
                return
            self._since_update += 1
            place = min(self._since_update, _MAX_PLACE)
            stepped, called = optimizers.stepped.last_weight, root_model.called.last
            # A plain tuple is quicker to make than the `_Kind` that it equals.
            kind: Any = place, stepped, called, _calling_places()
            if known := self.known.get(kind) or self._meet(_Kind(*kind), this_pass, scaled):
                self._record(known, loss, scaled, this_pass)

    def _meet(self, kind: _Kind, this_pass: backward.Pass, scaled: Scaled | None) -> _Known | None:
        """Takes the first pass of its kind, whose series may be known only once it has run."""
        if len(self.known) >= _MAX_KINDS:  # a script that makes an optimizer for each step
            return next(iter(self.known.values()))
        if module_calls.is_tracing():
            return None
        loss, gradients, is_first = this_pass.tensors[0], _gradients(), not self.known

        def see_result(has_returned: bool) -> None:
            if has_returned:
                self._learn(kind, gradients)
                if not is_first:
                    self._record_apart(self.known[kind], loss, scaled)

        this_pass.endings.append(see_result)
        return _series(0) if is_first else None

    def _learn(self, kind: _Kind, earlier: Gradients) -> None:
        changed = {weight for weight, _ in _gradients().items() - earlier.items()}
        number = self._number_of(kind, changed)
        if number == len(self.weights):
            self.weights.append(set())
        self.weights[number] |= changed
        self.known[kind] = _series(number)

    def see_microbatch(self, loss: Any, share: float) -> None:
        self._record_apart(_series(0), loss, None, share)

    def settle(self) -> None:
        """Records the sums, since their passes have had their update or will get none."""
        sums, passes, recorder = self._sums, self._since_update, active()
        self._sums, self._since_update = {}, 0
        if passes > self._most_applied:
            if recorder.updates.passes_at_update == recorder.updates.passes:
                self._most_applied = passes
            elif self._most_applied:
                return  # they were no step, but such as an evaluation that attacks the inputs
        for summed in sums.values():
            summed.close(recorder.core.step or 0)

    def _number_of(self, kind: _Kind, changed: set[int]) -> int:
        """The loss that reaches about these weights, or else the number for a new one."""
        shares = [len(changed & seen) / max(len(changed | seen), 1) for seen in self.weights]
        if max(shares, default=0) >= _SAME_WEIGHTS or len(shares) == _MAX_LOSSES:
            return shares.index(max(shares))
        # A pass may leave no gradient to see, as under FSDP's `no_sync`. Then the model decides.
        alike = [
            (earlier.callers != kind.callers, number)
            for earlier, (number, _) in self.known.items()
            if earlier.root in (0, kind.root) and not (changed and self.weights[number])
        ]
        return min(alike)[1] if alike else len(self.weights)

    def _record_apart(
        self, known: _Known, loss: Any, scaled: Scaled | None, share: float = 1
    ) -> None:
        """Records a loss whose pass is not about to run."""
        with sys.modules["torch"]._C.DisableTorchFunction():
            self._record(known, loss, scaled, None, share)

    def _record(
        self,
        known: _Known,
        loss: Any,
        scaled: Scaled | None,
        this_pass: backward.Pass | None,
        share: float = 1,
    ) -> None:
        """Call this with torch functions disabled."""
        self.number, series = known
        torch, factor = sys.modules["torch"], share * self.summed_over / self.engine_scale
        if not (summed := self._sums.get(self.number)):
            summed = self._sums[self.number] = _Sum(series)
        is_plain = not scaled and type(loss) is torch.Tensor
        if is_plain and loss.is_cpu and not loss.ndim and loss.layout is torch.strided:
            summed.total += loss.tolist() * factor  # the usual case, in the fewest calls
            return
        summed.unread += 1  # a sum with a part that cannot be read is never recorded
        read = functools.partial(_read, loss, scaled, functools.partial(summed.add, factor))
        is_written = not loss.is_cuda or device_time.is_compute_stream_current(loss.device)
        # A job may call `backward` with no wait for the stream that is still computing the loss.
        if is_written or not (this_pass and this_pass.at_start(read)):
            read()


def _read(loss: Any, scaled: Scaled | None, use: Callable[[float], None]) -> None:
    if not scaled:
        values.read(loss, use)
    elif id(loss) == scaled.result:
        values.read(scaled.given, use)
    elif not module_calls.is_tracing():
        values.read_ratio(loss, scaled.scale, use)


def _series(number: int) -> _Known:
    return number, active().metrics.series(values.numbered("loss", number), LOSS)


def _gradients() -> Gradients:
    """A backward pass gives a weight a new gradient, or a new version of its old one."""
    with leaves.unseen():
        return {
            id(weight): (gradient._cdata, 0 if gradient.is_inference() else gradient._version)
            for weight in (*optimizers.all_weights(), *weights.of_followed_models())
            if weight.is_leaf and (gradient := weight.grad) is not None
        }


losses = _Losses()


def _attach(autograd: Any) -> None:
    backward.before.append(losses.see)
    active().on_fork.append(_start)
    active().on_finish.insert(0, guarded(losses.settle))
    _start()


def _start() -> None:
    losses.__init__()  # type: ignore[misc]
    active().updates.on_settled.append(losses.settle)


INTEGRATION = Integration("metrics.loss", {"torch.autograd": _attach})
