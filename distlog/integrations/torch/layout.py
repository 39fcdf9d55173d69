"""Works out this rank's place in the layout from what the job built, and records it.

The names of a mesh's dimensions are never read: a job may call them anything.
"""

import sys
import weakref
from typing import Any

from msgspec.structs import replace

from distlog.events.layout import CONTEXT, DATA, PIPELINE, TENSOR, UNKNOWN, RankLayout
from distlog.events.ranks import encode_ranks
from distlog.integrations.torch import holdings, optimizers
from distlog.integrations.torch.holdings import is_a, mesh_ranks, ranks_of
from distlog.integrations.torch.tensors import leaves
from distlog.recording.guard import guarded
from distlog.recording.integration import Integration
from distlog.recording.patching import subscribe
from distlog.recording.recorder import active

_MOST_SURVEYS = 32  # a job may make a model or an optimizer in every step
_TENSOR_STYLES = ("ColwiseParallel", "RowwiseParallel", "SequenceParallel")


class _Built:
    """What the job has built so far. It keeps none of that alive."""

    def __init__(self) -> None:
        self.models: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()  # by root
        # By model: its data group, which stays known if the script drops the wrapper.
        self.data: weakref.WeakKeyDictionary[Any, list[int]] = weakref.WeakKeyDictionary()
        # By layer: its tensor group, and whether it expects the same input on all of that.
        self.split: weakref.WeakKeyDictionary[Any, tuple[list[int], bool]]
        self.split = weakref.WeakKeyDictionary()
        # The split layers that are given, and that return, only this rank's rows of the batch.
        self.takes_rows: weakref.WeakSet[Any] = weakref.WeakSet()
        self.returns_rows: weakref.WeakSet[Any] = weakref.WeakSet()
        self.loss_parts = 1  # the tensor group's size, where its ranks' losses add up
        # By module: its pipeline group, and its stage's number.
        self.stages: weakref.WeakKeyDictionary[Any, tuple[list[int], int]]
        self.stages = weakref.WeakKeyDictionary()
        self.context: list[int] = []
        self.hides_sizes = False  # a library has split weights into pieces that look whole
        self.surveys = 0
        self.recorded: RankLayout | None = None
        self.other_data = ""  # the ranks that should each take other data, where that is known


built = _Built()


def _attach(torch: Any) -> None:
    active().on_fork.append(_forget_record)


def _attach_styles(module: Any) -> None:
    for name in _TENSOR_STYLES:
        subscribe(getattr(module, name), "_apply", after=_note_style)


def _forget_record() -> None:
    built.recorded, built.surveys = None, 0


def _note_style(result: object, style: Any, module: Any, mesh: Any) -> None:
    inputs = getattr(style, "input_layouts", ())
    takes_all = bool(inputs) and all(placement.is_replicate() for placement in inputs)
    built.split[module] = mesh_ranks(mesh), takes_all
    if inputs and inputs[0].is_shard(0):
        built.takes_rows.add(module)
    outputs = getattr(style, "output_layouts", ())
    if outputs and outputs[0].is_shard(0) and style.use_local_output:
        built.returns_rows.add(module)


def note_stage(stage: Any) -> None:
    built.stages[stage.submod] = ranks_of(stage.group), int(stage.stage_index)


def note_context(ranks: list[int]) -> None:
    if ranks != built.context:
        built.context = ranks
        survey()


@guarded
def follow(root: Any, model: Any) -> None:
    built.models[root] = weakref.ref(model)
    built.data[model] = max(built.data.get(model, []), _data_group(root, model), key=len)
    survey()


def _data_group(root: Any, model: Any) -> list[int]:
    groups = [mesh_ranks(group.mesh_info.mesh) for group in holdings.fsdp_groups(model)]
    for module in (root, *model.modules()):
        if is_a(module, "DistributedDataParallel") and hasattr(module, "process_group"):
            groups.append(ranks_of(module.process_group))
        elif is_a(module, "FullyShardedDataParallel"):
            groups.append(holdings.crossed(ranks_of(module.process_group), _copies(module)))
        elif is_a(module, "DeepSpeedEngine"):
            groups.append(ranks_of(module.seq_data_parallel_group))
        elif is_a(module, "DistributedModelParallel") or is_a(module, "ShardedEmbeddingModule"):
            group = getattr(vars(module).get("_env"), "process_group", None)
            groups.append(ranks_of(group) if group else [])
    return max(groups, key=len, default=[])


def _copies(fsdp: Any) -> list[int]:
    """Returns the ranks that hold the same shard under FSDP 1."""
    if fsdp.sharding_strategy.name == "NO_SHARD":
        return ranks_of(fsdp.process_group)
    group = getattr(fsdp, "_inter_node_pg", None)
    return ranks_of(group) if group else []


@guarded
def note_fsdp_replicas(fsdp: Any) -> None:
    if fsdp._handle and not INTEGRATION.is_disabled:
        flat = fsdp._handle.flat_param
        held = {id(weight) for weight in (flat, *(flat._params or ()))}
        named = [pair for pair in fsdp.module.named_parameters() if id(pair[1]) in held]
        holdings.note_replicas(fsdp.module, _copies(fsdp), named)


def tensor_group(model: Any) -> tuple[list[int], bool]:
    """Returns the group's ranks, and whether its first split layer expects one input on all."""
    if built.split:
        for module in model.modules():
            if module in built.split:
                return built.split[module]
    # Data parallelism shards only a weight's first dimension, so a later one is split by tensor.
    for _, weight in holdings.named_weights(model):
        placements = weight.placements if holdings.is_distributed(weight) else ()
        for at, placement in enumerate(placements):
            if placement.is_shard() and placement.dim > 0 and weight.ndim == 2:
                ranks = mesh_ranks(weight.device_mesh, [at])
                if len(set(ranks) & set(built.data.get(model, ()))) < 2:
                    return ranks, False
    return [], False


def _end_layers(model: Any) -> tuple[Any, Any]:
    """Returns the first and the last layer that has weights."""
    layers = [module for module in model.modules() if module._parameters] or [model]
    return layers[0], layers[-1]


def data_group(model: Any) -> list[int]:
    return built.data.get(model, [])


@guarded
def survey() -> None:
    """Records the layout if it has changed. This runs for each new model and optimizer."""
    built.surveys += 1
    if built.surveys > _MOST_SURVEYS or INTEGRATION.is_disabled:
        return
    with leaves.unseen():
        if not (trained := _trained_models()):
            return
        groups, event = _describe(trained)
    built.other_data = encode_ranks(_takers_of_other_data(groups))
    if event != built.recorded:
        built.recorded = event
        active().observe(replace(event, number=built.surveys))


def _trained_models() -> list[tuple[Any, Any]]:
    """Returns roots with their models. An optimizer may hold copies, and then all of them count."""
    roots = {id(held()): root for root, held in list(built.models.items())}
    models = [(roots.get(id(model), model), model) for model in list(built.data)]
    held = set(map(id, optimizers.all_weights()))

    def is_trained(model: Any) -> bool:
        return any(id(weight) in held for _, weight in holdings.named_weights(model))

    return [pair for pair in models if is_trained(pair[1])] or models


def _describe(trained: list[tuple[Any, Any]]) -> tuple[dict[str, list[int]], RankLayout]:
    models = [model for _, model in trained]
    stages = sorted(built.stages.values(), key=lambda stage: stage[1])
    tensor, needs_same_batch = max(map(tensor_group, models), key=lambda found: len(found[0]))
    groups = {
        DATA: max(map(data_group, models), key=len),
        TENSOR: tensor,
        CONTEXT: built.context,
        PIPELINE: stages[0][0] if stages else [],
    }
    weights = (weight for model in models for _, weight in holdings.named_weights(model))
    meshes = {id(w.device_mesh): w.device_mesh for w in weights if holdings.is_distributed(w)}
    widest = max(map(mesh_ranks, meshes.values()), key=len, default=[])
    if len(widest) > len(holdings.crossed(groups[DATA], tensor)):
        groups[UNKNOWN] = widest
    sizes = {key: size for pair in trained for key, size in holdings.whole_sizes(*pair).items()}
    first, last = _end_layers(models[0])
    has_own_rows = first in built.takes_rows
    built.loss_parts = len(tensor) if has_own_rows and last in built.returns_rows else 1
    return groups, RankLayout(
        groups={axis: encode_ranks(ranks) for axis, ranks in groups.items() if len(ranks) > 1},
        stages=[number for _, number in stages],
        needs_same_batch=needs_same_batch,
        has_own_rows=has_own_rows,
        parameters=None if built.hides_sizes else sum(size for size, _ in sizes.values()),
        frozen_parameters=sum(size for size, is_trained in sizes.values() if not is_trained),
    )


def _takers_of_other_data(groups: dict[str, list[int]]) -> list[int]:
    dist = sys.modules["torch.distributed"]
    if not (dist.is_available() and dist.is_initialized()):
        return []
    rank, data, context = dist.get_rank(), groups[DATA], groups[CONTEXT]
    if len(context) > 1 and set(context) <= set(data):
        stride, size = context[1] - context[0], len(context)
        return [one for one in data if one // stride % size == rank // stride % size]
    sharing = holdings.crossed(holdings.crossed(groups[TENSOR], context), groups[PIPELINE])
    return data or ([rank] if len(sharing) == dist.get_world_size() else [])


INTEGRATION = Integration(
    "torch.layout", {"torch": _attach, "torch.distributed.tensor.parallel.style": _attach_styles}
)
