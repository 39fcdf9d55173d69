"""Records the loss that `backward` is called on, as a series for each set of weights it trains."""

import os
import sys
from typing import Any, NamedTuple

from distlog.events.metrics import LOSS
from distlog.integrations.metrics import values
from distlog.integrations.torch import backward, module_calls, optimizers, root_model
from distlog.recording.integration import Integration
from distlog.recording.metrics import Series
from distlog.recording.recorder import active

_MAX_NODES, _MAX_WALKS, _MAX_LOSSES = 50_000, 64, 16
_TORCHS_FRAME = 5
_SAME_WEIGHTS = 0.75  # a model's branches may differ from step to step


class Scaled(NamedTuple):
    """What a GradScaler has just done."""

    scale: Any
    given: Any
    result: int  # its id

    def undone(self, loss: Any) -> Any:
        if id(loss) == self.result:
            return self.given
        return loss.detach() / self.scale.to(loss.device, non_blocking=True)


def _calling_places() -> tuple[int, int]:
    """Above our frames and torch's two. Which is the script's depends on our other wrapper."""
    frame: Any = sys._getframe(_TORCHS_FRAME)
    caller = frame.f_back or frame
    return caller.f_lasti, (caller.f_back or caller).f_lasti


class _Losses:
    def __init__(self) -> None:
        self.weights: list[set[int]] = []  # the ids of those that each loss reaches
        self.known: dict[tuple[object, ...], tuple[int, Series | None]] = {}
        self.number = self.step = 0  # of the latest
        self.passes = 0
        self.parts = 1  # what a framework has divided the loss by, to accumulate gradients
        self.scaled: Scaled | None = None
        self._updates = self._since_update = 0

    def see(self, tensors: Any) -> None:
        """Runs in every step."""
        scaled, self.scaled, tensor = self.scaled, None, sys.modules["torch"].Tensor
        loss = tensors[0] if len(tensors) == 1 else None
        if not isinstance(loss, tensor) or loss.numel() != 1:
            return
        # Walking the graph is slow. What tells one model's pass from another's comes cheaper.
        if self._updates != optimizers.updates:
            self._updates, self._since_update = optimizers.updates, 0
        self._since_update += 1
        self.passes += 1
        key: tuple[object, ...] = (min(self._since_update, 8), optimizers.last_stepped)
        key += (root_model.last_called, _calling_places())
        if key not in self.known and not self._learn(key, loss):
            return
        self.number, series = self.known[key]
        recorder = active()
        step = self.step = recorder.steps.in_training
        parts = self.parts
        if not scaled and type(loss) is tensor and loss.is_cpu and not loss.ndim:
            # The usual case, in the fewest calls.
            recorder.metrics.add(series, step, loss.tolist() * parts)
        elif not module_calls.is_tracing():
            unscaled = scaled.undone(loss) if scaled else loss
            values.read(unscaled, lambda value: recorder.metrics.add(series, step, value * parts))

    def _learn(self, key: tuple[object, ...], loss: Any) -> bool:
        if module_calls.is_tracing():
            return False
        if len(self.known) >= _MAX_WALKS:  # a script that makes an optimizer for each step
            self.known.popitem()
            self.known[key] = next(iter(self.known.values()))
            return True
        reached = _weights_behind(loss)
        shares = [len(reached & own) / len(reached | own) if reached else 1 for own in self.weights]
        if max(shares, default=0) < _SAME_WEIGHTS and len(self.weights) < _MAX_LOSSES:
            self.weights.append(set())
            shares.append(1)
        number = shares.index(max(shares))
        self.weights[number] |= reached
        self.known[key] = number, active().metrics.series(values.numbered("loss", number), LOSS)
        return True


def _weights_behind(loss: Any) -> set[int]:
    parameter = sys.modules["torch"].nn.Parameter
    seen, waiting, found = set[Any](), [loss.grad_fn], set[int]()
    while waiting and len(seen) < _MAX_NODES:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
            if isinstance(leaf := getattr(node, "variable", None), parameter):
                found.add(id(leaf))
    return found


losses = _Losses()


def _attach(autograd: Any) -> None:
    backward.before.append(losses.see)
    os.register_at_fork(after_in_child=losses.__init__)  # type: ignore[misc]


INTEGRATION = Integration("metrics.loss", {"torch.autograd": _attach})
