"""Checks the root model's inputs and loss for NaN and infinity."""

import functools
import math
import sys
from collections.abc import Callable
from typing import Any

from distlog.events.tensors import Finiteness, FrequentFiniteness
from distlog.integrations.torch import readback
from distlog.integrations.torch.tensors import leaves, pieces
from distlog.recording.integration import Integration
from distlog.recording.recorder import active
from distlog.recording.steps import StepCounter

_SMALL_OUTPUT = 1 << 14
_ESSENTIAL_EVENTS = 50
# Of one call's inputs, or of its output, the host looks at this much. That launches no kernel.
_HOST_BYTES = 4 << 20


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


class CheckedCall:
    """One training call. Its inputs are read before the model can change them."""

    def __init__(self, steps: StepCounter, args: Any, kwargs: Any) -> None:
        self._step, self._sampled = steps.number or 0, steps.is_due(steps.count - 1, steps.number)
        self._bad_inputs: list[str] = []
        if self._sampled:
            self._check_inputs(args, kwargs)

    def _check_inputs(self, args: Any, kwargs: Any) -> None:
        given = {"input" if len(args) == 1 else f"input {i}": arg for i, arg in enumerate(args)}
        room = _HOST_BYTES
        with leaves.unseen():
            for name, tensor in _floats(given | kwargs):
                note = functools.partial(self._note_input, name)
                room -= _reduce(tensor, _largest_magnitude, note, room)

    def _note_input(self, name: str, largest: float) -> None:
        if not math.isfinite(largest):
            self._bad_inputs.append(name)

    def finish(self, output: Any) -> None:
        """The loss is the first scalar that needs a gradient, else the first float tensor."""
        with leaves.unseen():
            first = None
            for _, tensor in _floats({"": output}):
                if tensor.numel() == 1 and tensor.requires_grad:
                    readback.on_host(tensor, lambda copy: self._note(copy.item()))
                    return
                first = tensor if first is None else first
            if first is not None and (self._sampled or first.numel() <= _SMALL_OUTPUT):
                # The largest alone: -inf is an ordinary mask in logits.
                _reduce(first, sys.modules["torch"].amax, self._note, _HOST_BYTES)
            elif self._sampled:
                self._note(None)

    def _note(self, loss: float | None) -> None:
        _history.note(self._step, self._bad_inputs, loss)


def _reduce(
    tensor: Any, reduction: Callable[[Any], Any], use: Callable[[float], None], room: int
) -> int:
    """The host reduces a tensor of up to `room` bytes. Returns how many it was given."""
    # Each value of an expanded tensor counts once, and the order of the values does not matter.
    tensor, _ = pieces.as_stored(tensor)
    if tensor.is_contiguous() and tensor.nbytes <= room:
        readback.on_host(tensor, lambda copy: use(reduction(copy).item()))
        return int(tensor.nbytes)
    readback.on_host(reduction(tensor), lambda copy: use(copy.item()))
    return 0


def _largest_magnitude(tensor: Any) -> Any:
    """Neither way copies the tensor. The norm is one kernel on a GPU, but slow on a CPU."""
    torch = sys.modules["torch"]
    if tensor.is_cuda:
        return torch.linalg.vector_norm(tensor, math.inf)
    return torch.maximum(tensor.amax(), -tensor.amin())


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


def _attach(torch: Any) -> None:
    active().on_fork.append(_history.__init__)  # type: ignore[misc]


INTEGRATION = Integration("torch.finiteness", {"torch": _attach})
