"""Records what the GPU holds when a rank runs out of its memory, and how that has changed."""

import collections
import sys
from collections.abc import Iterable, Iterator
from typing import Any

from distlog.events.out_of_memory import GpuHoldings, Reading, says_gpu_is_full
from distlog.integrations.torch import gpu_memory, optimizers, root_model
from distlog.integrations.torch.tensors import leaves
from distlog.recording.guard import guarded
from distlog.recording.integration import Integration
from distlog.recording.recorder import active

_MOST_READINGS = 40
_readings: collections.deque[Reading] = collections.deque(maxlen=_MOST_READINGS)


def _attach(module: Any) -> None:
    optimizers.before_compared_step.append(_read)
    active().on_failure.append(_record)
    active().on_fork.append(_readings.clear)


def _read(optimizer: Any, known: optimizers.Known) -> None:
    steps = active().steps
    if steps.compared and steps.number is not None:
        _add_reading(steps.number)


@guarded
def _add_reading(step: int) -> None:
    if _readings and _readings[-1].step == step:  # another optimizer of the same step
        return
    if figures := gpu_memory.of_fullest_gpu():
        _readings.append(Reading(step, figures.allocated_bytes, figures.peak_bytes))


def _record(error: BaseException) -> None:
    """This may run on the watchdog's thread, so it asks the tensors and never the allocator."""
    chain = (error, error.__cause__, error.__context__)
    if not any(isinstance(one, RuntimeError) and says_gpu_is_full(str(one)) for one in chain):
        return
    with leaves.unseen():
        models = root_model.models()
        weights = [*optimizers.all_weights(), *(w for model in models for w in model.parameters())]
        buffers = [buffer for model in models for buffer in model.buffers()]
        states = [list(optimizer.state.values()) for optimizer in optimizers.all_optimizers()]
        counted: set[int] = set()
        holdings = GpuHoldings(
            weights_bytes=_gpu_bytes([*weights, *buffers], counted),
            gradients_bytes=_gpu_bytes([w.grad for w in weights if w.is_leaf], counted),
            optimizer_bytes=_gpu_bytes([state for of_one in states for state in of_one], counted),
            readings=list(_readings),
        )
    active().observe(holdings)


def _gpu_bytes(values: Iterable[Any], counted: set[int]) -> int:
    """Adds up the storages that are not yet in `counted`, since many tensors may share one."""
    total = 0
    for tensor in _gpu_tensors(values):
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in counted:
            counted.add(storage.data_ptr())
            total += storage.nbytes()
    return total


def _gpu_tensors(values: Iterable[Any]) -> Iterator[Any]:
    """Yields the plain tensors among the values, and this rank's piece of each DTensor."""
    found = (
        leaf for value in values for _, kind, leaf in leaves.leaves(value) if kind == leaves.TENSOR
    )
    for tensor in (getattr(leaf, "_local_tensor", leaf) for leaf in found):
        is_plain = type(tensor).__name__ in ("Tensor", "Parameter", "FlatParameter")
        if is_plain and tensor.is_cuda and sys.modules["torch"]._C._has_storage(tensor):
            yield tensor


INTEGRATION = Integration("torch.out_of_memory", {"torch": _attach})
