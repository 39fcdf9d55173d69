"""Records the loss that `backward` is called on, as a series for each set of weights it trains.

The gradients that a pass changes tell those weights. Walking the autograd graph would give each
node a Python object, and freeing a long chain of those overflows the stack.
"""

import sys
from typing import Any, NamedTuple

from distlog.events.metrics import LOSS
from distlog.integrations.metrics import values
from distlog.integrations.torch import (
    backward,
    device_time,
    module_calls,
    optimizers,
    root_model,
    weights,
)
from distlog.integrations.torch.tensors import leaves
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


Gradients = dict[int, tuple[int, int]]  # the identity and version of each, by its weight's id


class _Watched(NamedTuple):
    """The first pass of its kind, whose series is known only once it has run."""

    kind: _Kind
    gradients: Gradients
    loss: int  # its id
    scaled: Scaled | None
    is_recorded: bool


def _calling_places() -> tuple[int, int]:
    """Returns where the two functions above torch's own have made their calls."""
    frame: Any = sys._getframe(_TORCHS_FRAME)
    caller = frame.f_back or frame
    return caller.f_lasti, (caller.f_back or caller).f_lasti


class _Losses:
    def __init__(self) -> None:
        self.weights: list[set[int]] = []  # the ids of those that each loss reaches
        self.known: dict[_Kind, tuple[int, LiveSeries | None]] = {}
        self.number = self.step = 0  # of the latest
        self.clips = 0  # of the gradients, since the latest pass
        self.parts = 1  # what a framework has divided the loss by, to accumulate gradients
        self.scaled: Scaled | None = None
        self._updates = self._since_update = 0
        self._watched: _Watched | None = None

    def see(self, tensors: Any) -> None:
        """Runs in every step."""
        scaled, self.scaled, self._watched = self.scaled, None, None
        torch, loss = sys.modules["torch"], tensors[0] if len(tensors) == 1 else None
        with torch._C.DisableTorchFunction():
            if not isinstance(loss, torch.Tensor) or loss.numel() != 1 or loss.is_complex():
                return
        if self._updates != optimizers.updates.count:
            self._updates, self._since_update = optimizers.updates.count, 0
        self._since_update += 1
        self.clips = 0
        place = min(self._since_update, _MAX_PLACE)
        # A plain tuple is quicker to make than the `_Kind` that it equals.
        kind: Any = (
            place,
            optimizers.updates.last_weight,
            root_model.called.last,
            _calling_places(),
        )
        if known := self.known.get(kind):
            self._record(known, loss, scaled)
        elif len(self.known) >= _MAX_KINDS:  # a script that makes an optimizer for each step
            self._record(next(iter(self.known.values())), loss, scaled)
        elif not module_calls.is_tracing():
            is_first = not self.known
            self._watched = _Watched(_Kind(*kind), _gradients(), id(loss), scaled, is_first)
            if is_first:
                self._record(_series(0), loss, scaled)

    def see_result(self, tensors: Any) -> None:
        watched, self._watched = self._watched, None
        if not (watched and len(tensors) == 1 and id(tensors[0]) == watched.loss):
            return
        changed = {weight for weight, _ in _gradients().items() - watched.gradients.items()}
        number = self._number_of(watched.kind, changed)
        if number == len(self.weights):
            self.weights.append(set())
        self.weights[number] |= changed
        self.known[watched.kind] = _series(number)
        if not watched.is_recorded:
            self._record(self.known[watched.kind], tensors[0], watched.scaled)

    def _number_of(self, kind: _Kind, changed: set[int]) -> int:
        """The loss that reaches about these weights, or else the number for a new one."""
        shares = [len(changed & seen) / max(len(changed | seen), 1) for seen in self.weights]
        if max(shares, default=0) >= _SAME_WEIGHTS or len(shares) == _MAX_LOSSES:
            return shares.index(max(shares))
        # A pass may leave no gradient to see, as under FSDP's `no_sync`. Then the model decides.
        alike = [
            (earlier.callers != kind.callers, number)
            for earlier, (number, _) in self.known.items()
            if earlier.root == kind.root and not (changed and self.weights[number])
        ]
        return min(alike)[1] if alike else len(self.weights)

    def _record(
        self, known: tuple[int, LiveSeries | None], loss: Any, scaled: Scaled | None
    ) -> None:
        self.number, series = known
        torch, recorder = sys.modules["torch"], active()
        step = self.step = recorder.steps.in_training
        parts = self.parts
        if not scaled and type(loss) is torch.Tensor:
            with torch._C.DisableTorchFunction():
                if loss.is_cpu and not loss.ndim and loss.layout is torch.strided:
                    # The usual case, in the fewest calls.
                    recorder.metrics.add(series, step, loss.tolist() * parts)
                    return

        def add(value: float) -> None:
            recorder.metrics.add(series, step, value * parts)

        def read() -> None:
            if not scaled:
                values.read(loss, add)
            elif id(loss) == scaled.result:
                values.read(scaled.given, add)
            elif not module_calls.is_tracing():
                values.read_ratio(loss, scaled.scale, add)

        with leaves.unseen():
            is_written = not loss.is_cuda or device_time.is_compute_stream_current(loss.device)
        # A job may call `backward` with no wait for the stream that is still computing the loss.
        if is_written or not backward.at_start(read):
            read()


def _series(number: int) -> tuple[int, LiveSeries | None]:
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
    backward.after.append(losses.see_result)
    active().on_fork.append(losses.__init__)  # type: ignore[misc]


INTEGRATION = Integration("metrics.loss", {"torch.autograd": _attach})
