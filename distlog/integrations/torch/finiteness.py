"""Checks the root model's inputs and loss for NaN and infinity."""

import math
import sys
from typing import Any

from distlog.events.tensors import Finiteness, FrequentFiniteness
from distlog.integrations.torch import readback
from distlog.integrations.torch.tensors import leaves
from distlog.recording.integration import Integration
from distlog.recording.recorder import active
from distlog.recording.steps import StepCounter

_SMALL_OUTPUT = 1 << 14
_ESSENTIAL_EVENTS = 50


class _History:
    """Only changes are recorded."""

    def __init__(self) -> None:
        self.checked: int | None = None
        self.finite = True
        self.inputs: set[str] = set()
        self.events = 0

    def note(self, step: int, inputs: list[str], loss: float | None) -> None:
        finite = self.finite if loss is None else math.isfinite(loss)
        changed = finite != self.finite or not self.inputs.issuperset(inputs)
        if changed:
            self.events += 1
            kind = Finiteness if self.events <= _ESSENTIAL_EVENTS else FrequentFiniteness
            active().observe(kind(inputs=inputs, loss=loss, checked_before=self.checked), step)
        self.checked, self.finite = step, finite
        self.inputs.update(inputs)


_history = _History()


class Check:
    """One training call. Its inputs are read before the model can change them."""

    def __init__(self, steps: StepCounter, args: Any, kwargs: Any) -> None:
        self._step, self._sampled = steps.number or 0, steps.is_due(steps.count - 1, steps.number)
        self._bad_inputs: list[str] = []
        if self._sampled:
            self._check_inputs(args, kwargs)

    def _check_inputs(self, args: Any, kwargs: Any) -> None:
        torch = sys.modules["torch"]
        given = {"input" if len(args) == 1 else f"input {i}": arg for i, arg in enumerate(args)}
        with leaves.unseen():
            for name, tensor in _floats(given | kwargs):

                def note(extremes: list[float], name: str = name) -> None:
                    if not all(map(math.isfinite, extremes)):
                        self._bad_inputs.append(name)

                readback.later(torch.stack(torch.aminmax(tensor)), note)

    def finish(self, output: Any) -> None:
        """The loss is the first scalar that needs a gradient, else the first float tensor."""
        first = output[0] if type(output) is tuple and output else output
        if type(first) is sys.modules["torch"].Tensor and first.requires_grad and not first.ndim:
            readback.later(first.detach(), self._note)  # the usual case, without a search
            return
        found = []
        for _, tensor in _floats({"": output}):
            found.append(tensor)
            if tensor.numel() == 1 and tensor.requires_grad:
                readback.later(tensor.detach().reshape(()), self._note)
                return
        if found and (self._sampled or found[0].numel() <= _SMALL_OUTPUT):
            with leaves.unseen():
                # The largest alone: -inf is an ordinary mask in logits.
                readback.later(found[0].amax(), self._note)
        elif self._sampled:
            self._note(None)

    def _note(self, loss: float | None) -> None:
        _history.note(self._step, self._bad_inputs, loss)


def _floats(values: dict[str, Any]) -> Any:
    for root, value in values.items():
        for name, kind, leaf in leaves.leaves(value, root):
            if kind == leaves.LAZY:
                continue
            if kind in (leaves.JAGGED, leaves.KEYED_JAGGED) and leaf.weights_or_none() is not None:
                name, tensor = f"{name}.weights()", leaf.weights_or_none()
            else:
                tensor = leaf if kind == leaves.TENSOR else leaf.values()
            is_float = tensor.is_floating_point() and tensor.itemsize > 1
            if is_float and tensor.numel() and leaves.is_readable(tensor):
                yield name, tensor


INTEGRATION = Integration.called_by_others("torch.finiteness", "torch")
