"""Summarises one call's outputs, and later their gradients."""

import itertools
import sys
from typing import Any, NamedTuple

from distlog.events.tensors import Tensors
from distlog.integrations.torch.tensors import keeping, leaves, statistics
from distlog.integrations.torchrec import jagged
from distlog.recording.guard import guarded
from distlog.recording.recorder import active
from distlog.recording.torch_versions import never_compile


class WatchedCall(NamedTuple):
    module: str
    number: int
    step: int


class _Split(NamedTuple):
    """How one tensor divides into named parts. Its gradient divides alike."""

    names: list[str]
    sizes: list[int] | None = None
    dim: int = 0

    def parts(self, tensor: Any) -> list[tuple[str, Any]]:
        if self.sizes is None:
            return [(self.names[0], tensor)]
        starts = itertools.accumulate([0, *self.sizes])
        spans = zip(self.names, starts, self.sizes, strict=False)
        return [(name, tensor.narrow(self.dim, start, size)) for name, start, size in spans]


@guarded
@leaves.unseen()
def summarise(call: WatchedCall, output: Any, name: str = "") -> None:
    found = []
    for label, kind, leaf in leaves.leaves(output, name):
        if kind == leaves.LAZY:
            _when_waited_for(call, leaf, label)
            continue
        tensor = leaf if kind == leaves.TENSOR else leaf.values()
        if leaves.is_readable(tensor):
            found.append((_split(label, kind, leaf), tensor))
    _record(call, found, gradient=False)
    for split, tensor in found:
        if tensor.grad_fn is not None:  # a hook on a parameter would stay for ever
            tensor.register_hook(_gradient_hook(call, split))


def _when_waited_for(call: WatchedCall, lazy: Any, name: str) -> None:
    """Calling `wait()` here would break the model's own wait."""
    if (result := vars(lazy).get("_result")) is not None:
        summarise(call, result, name)
        return
    is_compiling, pending = sys.modules["torch"].compiler.is_compiling, [call]

    def see(result: Any) -> Any:
        if not is_compiling() and pending:
            summarise(pending.pop(), result, name)
        return result

    lazy.callbacks.append(never_compile(see))


def _split(name: str, kind: str, leaf: Any) -> _Split:
    if kind not in (leaves.KEYED, leaves.KEYED_JAGGED) or not leaf.keys():
        return _Split([name])
    keys = list(leaf.keys())
    names = [f"{name}[{key}]" for key in keys]
    if kind == leaves.KEYED:
        return _Split(names, list(leaf.length_per_key()), leaf.key_dim())
    sizes = leaf.length_per_key_or_none()
    if sizes is None and leaf.values().is_cpu:  # on a GPU, finding the keys' ends would sync
        ends = jagged.key_ends(leaf).tolist()
        sizes = [end - start for start, end in itertools.pairwise([0, *ends])]
    return _Split([name]) if sizes is None else _Split(names, list(sizes))


def _gradient_hook(call: WatchedCall, split: _Split) -> Any:
    @guarded
    @leaves.unseen()
    def see(gradient: Any) -> None:
        if gradient is not None and leaves.is_readable(gradient):
            _record(call, [(split, gradient)], gradient=True)

    return see


def _record(call: WatchedCall, found: list[tuple[_Split, Any]], gradient: bool) -> None:
    parts = [part for split, tensor in found for part in split.parts(tensor)]
    for device in dict.fromkeys(tensor.device for _, tensor in parts):
        _record_on_device(call, [part for part in parts if part[1].device == device], gradient)


def _record_on_device(call: WatchedCall, parts: list[tuple[str, Any]], gradient: bool) -> None:
    described = [statistics.describe(name, tensor) for name, tensor in parts]
    for item, (_, tensor) in zip(described, parts, strict=True):
        item.kept = keeping.keep(tensor)
    event = Tensors(module=call.module, call=call.number, gradient=gradient, tensors=described)
    tensors = [tensor for _, tensor in parts]
    statistics.measure(described, tensors, lambda: active().observe(event, call.step))
