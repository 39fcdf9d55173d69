"""Records the loss that `backward` is called on, as a series for each set of weights it trains."""

import functools
import os
import sys
from typing import Any

from distlog.events.metrics import LOSS
from distlog.integrations.metrics import values
from distlog.integrations.torch import backward, module_calls, optimizers, root_model
from distlog.recording.integration import Integration
from distlog.recording.metrics import Series
from distlog.recording.recorder import active

_MAX_NODES, _MAX_WALKS, _MAX_LOSSES = 50_000, 64, 16
_SAME_WEIGHTS = 0.75  # a model's branches may differ from step to step


class _Losses:
    def __init__(self) -> None:
        self.weights: list[set[int]] = []  # the ids of those that each loss reaches
        self.known: dict[tuple[object, ...], tuple[int, Series | None]] = {}
        self.number = self.step = 0  # of the latest
        self.passes = 0
        self.scale: Any = None  # of a GradScaler that has just scaled it
        self._updates = self._since_update = 0

    def see(self, tensors: Any) -> None:
        """Runs in every step."""
        scale, self.scale = self.scale, None
        loss = tensors[0] if len(tensors) == 1 else None
        if not isinstance(loss, sys.modules["torch"].Tensor) or loss.numel() != 1:
            return
        # Walking the graph is slow. What tells one model's pass from another's comes cheaper.
        if self._updates != optimizers.updates:
            self._updates, self._since_update = optimizers.updates, 0
        self._since_update += 1
        self.passes += 1
        key = (min(self._since_update, 8), optimizers.last_stepped, root_model.last_called)
        if key not in self.known and not self._learn(key, loss):
            return
        self.number, series = self.known[key]
        recorder = active()
        step = self.step = recorder.steps.in_training
        if (
            scale is None
            and type(loss) is sys.modules["torch"].Tensor
            and loss.is_cpu
            and not loss.ndim
        ):
            recorder.metrics.add(series, step, loss.tolist())  # the usual case, in the fewest calls
        elif not module_calls.is_tracing():
            unscaled = (
                loss if scale is None else loss.detach() / scale.to(loss.device, non_blocking=True)
            )
            values.read(unscaled, functools.partial(recorder.metrics.add, series, step))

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
