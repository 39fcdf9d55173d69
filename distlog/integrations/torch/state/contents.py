"""Lists the tensors that a job would have to save, under names that are the same in any run.

It never calls `state_dict()`, which runs the job's hooks and may issue collectives.
"""

import itertools
import re
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

from distlog.integrations.torch import holdings, layout, models, optimizers, root_model
from distlog.integrations.torch.state.sampling import Held
from distlog.recording.recorder import active

_MAX_WEIGHTS, _MAX_TABLES, _MAX_BUFFERS, _MAX_OPTIMIZED = 128, 64, 64, 32
_MAX_COPIES, _MAX_COPIED = 2, 8
_MAX_LOADED, _MAX_VISITED, _MAX_DEPTH = 1024, 8192, 5
_WRAPPERS = re.compile(r"(^|(?<=\.))(module|_orig_mod|_\w+_wrapped_module)\.")
_SHARDED_TABLES = ("_model_parallel_name_to_sharded_tensor", "_model_parallel_name_to_dtensor")


class Live(NamedTuple):
    weights: list[Held]
    buffers: list[Held]
    moments: list[Held]
    copies: list[Held]
    without_moments: list[str]
    optimizers: list[str]


class Loaded(NamedTuple):
    tensors: list[Held]
    is_cut: bool
    is_only_tensors: bool


def of_the_job(with_tables: bool, with_buffers: bool) -> Live:
    weights: list[Held] = []
    tables: list[Held] = []
    buffers: list[Held] = []
    fused: list[Held] = []
    for number, model in enumerate(root_model.models()):
        prefix = _prefix(number)
        modules = [
            (prefix + _WRAPPERS.sub("", f"{p}." if p else ""), m) for p, m in model.named_modules()
        ]
        sharded = [table for path, module in modules for table in _tables(path, module)]
        taken = {table.name for table in sharded}
        weights += [weight for weight in _weights(prefix, model) if weight.name not in taken]
        if with_tables:
            tables += sharded
            fused += [one for path, module in modules for one in _fused_moments(path, module)]
        if with_buffers:
            buffers += _buffers(modules)
    plain = [one for one in optimizers.all_optimizers() if not optimizers.Known(one).is_wrapper]
    moments, without = _moments(plain, weights)
    return Live(
        weights=_some(weights, _MAX_WEIGHTS) + _some(tables, _MAX_TABLES),
        buffers=_some(buffers, _MAX_BUFFERS),
        moments=moments + _some(fused, _MAX_TABLES),
        copies=list(copied_weights()),
        without_moments=without,
        optimizers=sorted({type(one).__name__ for one in plain}),
    )


def dense_weights() -> list[Held]:
    numbered = enumerate(root_model.models())
    weights = [one for number, model in numbered for one in _weights(_prefix(number), model)]
    return _some(weights, _MAX_WEIGHTS)


def few_dense_weights() -> list[Held]:
    return _some(dense_weights(), _MAX_COPIED)


def _prefix(number: int) -> str:
    return f"model {number + 1}'s " if number else ""


def _some(items: list[Any], most: int) -> list[Any]:
    """An odd spacing takes both weights and biases."""
    return items[:: (len(items) // most + 1) | 1] if len(items) > most else items


def _weights(prefix: str, model: Any) -> Iterator[Held]:
    by_wrapper, (tensor_group, _) = holdings.wrapper_replicas(), layout.tensor_group(model)
    rank = active().where().rank or 0
    for name, weight in holdings.named_weights(model):
        holder: int | None = 0
        is_flat = hasattr(weight, "_is_flat_param") or hasattr(weight, "_st_info")
        if is_flat or holdings.is_piece(weight):
            holder = None
        elif rank and not holdings.is_distributed(weight):
            holder = min(holdings.replicas(weight, by_wrapper, tensor_group), default=rank)
        if not holdings.is_fused(weight):
            yield Held(prefix + _WRAPPERS.sub("", name), weight, holder)


def copied_weights() -> Iterator[Held]:
    for number, copy in enumerate(models.untrained_copies()[:_MAX_COPIES], 1):
        yield from _some(list(_weights(f"copy {number}'s ", copy)), _MAX_COPIED)


def _tables(path: str, module: Any) -> Iterator[Held]:
    folder = "embedding_bags" if "embedding_bags" in module._modules else "embeddings"
    for attribute in _SHARDED_TABLES:
        for name, table in vars(module).get(attribute, {}).items():
            yield Held(f"{path}{folder}.{name}.weight", table)


def _fused_moments(path: str, module: Any) -> Iterator[Held]:
    if _SHARDED_TABLES[0] in vars(module):
        for _, optimizer in getattr(vars(module).get("_optim"), "_optims", ()):
            for state in optimizer.state.values():
                for key, moment in state.items():
                    table, _, kind = key.rpartition(".")
                    if _is_tensor(moment):
                        yield Held(f"{path}{table}:{kind}", moment, None)


def _buffers(modules: list[tuple[str, Any]]) -> Iterator[Held]:
    """Running statistics rightly differ between ranks, and ITEP and ZCH divide their state."""
    rank = active().where().rank or 0
    sharded = tuple(path for path, module in modules if holdings.is_a(module, "ShardedModule"))
    for path, module in modules:
        holder = None if path.startswith(sharded) else rank
        if type(module).__name__ == "GenericITEPModule":  # its tables are not divided by rows
            holder = 0
        for name, buffer in module._buffers.items():
            if buffer is not None and name not in module._non_persistent_buffers_set:
                yield Held(path + name, buffer, holder)


def _moments(plain: list[Any], weights: list[Held]) -> tuple[list[Held], list[str]]:
    states: dict[int, dict[Any, Any]] = {}
    for optimizer in plain:
        for weight in optimizers.weights_of(optimizer):
            if weight.requires_grad:
                states[id(weight)] = optimizer.state.get(weight) or states.get(id(weight), {})
    optimized = [weight for weight in weights if id(weight.tensor) in states]
    if not optimized and len(plain) == 1:  # it updates copies, as DeepSpeed's does
        copies = enumerate(optimizers.weights_of(plain[0]))
        optimized = [Held(f"copy {at}", one, None) for at, one in copies if id(one) in states]
    moments, without = [], []
    for name, weight, holder in _some(optimized, _MAX_OPTIMIZED):
        state = states[id(weight)]
        # An update that only sets up the state counts a step too, so the count shows nothing.
        kept = {key: item for key, item in state.items() if _is_tensor(item) and key != "step"}
        moments += [Held(f"{name}:{key}", item, holder) for key, item in kept.items()]
        if not state and (local := holdings.local(weight)) is not None and local.numel():
            without.append(name)
    return moments, without


def of_a_load(loaded: object) -> Loaded:
    visited = list(itertools.islice(_entries(loaded, "", 0), _MAX_VISITED))
    tensors = [Held(name, item) for name, item in visited if _is_tensor(item)]
    is_cut = len(visited) == _MAX_VISITED or len(tensors) > _MAX_LOADED
    return Loaded(tensors[:_MAX_LOADED], is_cut, len(tensors) == len(visited))


def _entries(value: Any, name: str, depth: int) -> Iterator[tuple[str, Any]]:
    """Yields what is no container, named as in torch's distributed checkpoints."""
    inner: Any = None
    if issubclass(type(value), sys.modules["torch"].nn.Module):
        own = vars(value)
        inner = {**own["_parameters"], **own["_buffers"], **own["_modules"]}.items()
        depth -= 1
    elif issubclass(type(value), dict) and not dict.__contains__(value, "param_groups"):
        inner = dict.items(value)
    elif type(value) in (list, tuple) and len(value) <= _MAX_LOADED:
        inner = enumerate(value)
    if inner is None or depth >= _MAX_DEPTH:
        yield name, value
        return
    for key, item in inner:
        label = str(key) if type(key) in (str, int) else "?"
        yield from _entries(item, f"{name}.{label}" if name else label, depth + 1)


def _is_tensor(value: object) -> bool:
    return issubclass(type(value), sys.modules["torch"].Tensor)
