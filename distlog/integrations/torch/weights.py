"""Takes checksums of the root models' weights now and then, and notes who updates them."""

import os
import sys
import weakref
from typing import Any

from distlog.events.learning import Checked, CheckedWeights, Checksums, Optimizer
from distlog.events.ranks import format_ranks
from distlog.integrations.torch import backward, module_calls, optimizers, readback
from distlog.integrations.torch.tensors import leaves
from distlog.recording.guard import guarded
from distlog.recording.integration import Integration
from distlog.recording.patching import after, wrap
from distlog.recording.recorder import active
from distlog.recording.steps import BY_MODEL, is_compared
from distlog.recording.torch_versions import data_parallel_ranks

_MAX_WEIGHTS, _MAX_VALUES, _MAX_MODELS = 256, 1 << 20, 8
_MOST_ACCUMULATED = 128
_SETTINGS = ("lr", "eps", "weight_decay")


class _Followed:
    def __init__(self, number: int, model: Any) -> None:
        self.number, self.model = number, weakref.ref(model)
        self.updates = 0
        self.passes = 0  # backward passes since the last update
        self.is_due = True
        self.announced: CheckedWeights | None = None


_models: list[_Followed] = []
_replicas: dict[int, str] = {}  # the ranks that hold each weight, by its id
_described: set[tuple[str, int]] = set()
_count = 0


def _attach(autograd: Any) -> None:
    backward.after.append(_after_backward)
    optimizers.before_step.append(_before_update)
    os.register_at_fork(after_in_child=_models.clear)


def _attach_ddp(module: Any) -> None:
    """Also those that TorchRec makes, for the dense part and for data-parallel tables."""
    wrap(module.DistributedDataParallel, "_ddp_init_helper", after(_remember))


def _remember(result: object, ddp: Any, *args: Any, **kwargs: Any) -> None:
    """Now, since a script that bypasses the wrapper may not even keep it."""
    ranks = format_ranks(data_parallel_ranks(ddp))
    for name, weight in ddp.module.named_parameters():
        if name not in ddp.parameters_to_ignore:
            if id(weight) not in _replicas:
                weakref.finalize(weight, _replicas.pop, id(weight), None).atexit = False
            _replicas[id(weight)] = ranks


@guarded
def follow(model: Any) -> None:
    global _count
    _models[:] = [followed for followed in _models if followed.model() is not None]
    is_new = all(followed.model() is not model for followed in _models)
    if is_new and len(_models) < _MAX_MODELS and not INTEGRATION.is_disabled:
        _models.append(_Followed(_count, model))
        _count += 1


def _is_fused(weight: Any) -> bool:
    """TorchRec lists such a table as a parameter, though its kernel updates it."""
    in_backward = getattr(weight, "_in_backward_optimizers", ())
    return any("Fused" in type(optimizer).__name__ for optimizer in in_backward)


def _before_update(optimizer: Any, known: optimizers.Known) -> None:
    """Runs in every step."""
    if not known.steps:
        _meet(optimizer, known)
    for followed in _models:
        if followed.passes and followed.number in known.models:  # once, with several optimizers
            followed.updates, followed.passes = followed.updates + 1, 0
            followed.is_due = is_compared(followed.updates)


def _meet(optimizer: Any, known: optimizers.Known) -> None:
    held, fused = set(map(id, optimizers.weights_of(optimizer))), []
    for followed in _models:
        model = followed.model()
        own = [pair for pair in (model.named_parameters() if model else ()) if id(pair[1]) in held]
        fused += [name.split(".")[-2] for name, weight in own if _is_fused(weight)]
        if own:
            known.models.add(followed.number)
    key = (type(optimizer).__name__, known.first_weight)
    if key not in _described and len(_described) < _MAX_WEIGHTS and optimizer.param_groups:
        _described.add(key)
        group = optimizer.param_groups[0]
        given = {name: group.get(name) for name in _SETTINGS}
        given |= dict(zip(("beta1", "beta2"), group.get("betas", ()), strict=False))
        settings = {name: float(v) for name, v in given.items() if type(v) in (int, float)}
        active().observe(Optimizer(name=key[0], settings=settings, fused_tables=fused))


def _after_backward(tensors: Any) -> None:
    """Runs in every step. The gradients are there, and replicas' weights should still be equal."""
    for followed in _models:
        followed.passes += 1
        # With no update in sight, the passes decide.
        is_idle = not followed.updates or followed.passes > _MOST_ACCUMULATED
        if followed.is_due or (is_idle and is_compared(followed.passes - 1)):
            followed.is_due = False
            if (model := followed.model()) is not None and not module_calls.is_tracing():
                _check(followed, model)


def _local(weight: Any) -> Any:
    return getattr(weight, "_local_tensor", weight).data


def _check(followed: _Followed, model: Any) -> None:
    named = [pair for pair in model.named_parameters() if not _is_fused(pair[1])]
    with leaves.unseen():
        named = [pair for pair in named if leaves.is_readable(_local(pair[1]))]
        named = named[:: len(named) // _MAX_WEIGHTS + 1]
        if not named:
            return
        figures = _figures([_local(weight) for _, weight in named])
    _announce(followed, named)
    held, steps = optimizers.held_weights(), active().steps
    trained = [(place, weight) for place, (_, weight) in enumerate(named) if weight.requires_grad]
    event = Checksums(
        model=followed.number,
        updates=followed.updates,
        passes=followed.passes,
        sums=[],
        norms=[],
        frozen=[place for place, (_, weight) in enumerate(named) if not weight.requires_grad],
        without_gradient=[place for place, weight in trained if weight.grad is None],
        in_no_optimizer=[place for place, weight in trained if id(weight) not in held],
        is_wrapper_called=steps.source >= BY_MODEL,
    )
    step = steps.in_training

    def record(found: list[float]) -> None:
        event.sums, event.norms = found[::2], found[1::2]
        active().observe(event, step)

    readback.later(figures, record)


def _figures(tensors: list[Any]) -> Any:
    """Each one's sum and norm. Of a large model, those of evenly spaced values."""
    torch, figures = sys.modules["torch"], []
    is_large = sum(tensor.numel() for tensor in tensors) > _MAX_VALUES
    most = _MAX_VALUES // len(tensors) if is_large else _MAX_VALUES
    for tensor in tensors:
        # In the order of its storage: `reshape` would copy one that is not contiguous.
        stride = tensor.numel() // most | 1 if tensor.numel() > most else 1
        sample = (
            tensor.as_strided((tensor.numel() // stride,), (stride,))
            if _is_dense(tensor)
            else tensor
        )
        sample = sample.double()
        figures += [sample.sum(), torch.linalg.vector_norm(sample)]
    device = next((figure.device for figure in figures if not figure.is_cpu), figures[0].device)
    return torch.stack([figure.to(device, non_blocking=True) for figure in figures])


def _is_dense(tensor: Any) -> bool:
    extent = 1 + sum(
        (size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True)
    )
    return bool(extent == tensor.numel())


def _announce(followed: _Followed, named: list[tuple[str, Any]]) -> None:
    names = [name for name, _ in named]
    if followed.announced and names == [weight.name for weight in followed.announced.weights]:
        return
    # A data-parallel table is a slice of the weights that DDP was given.
    ranks = [
        _replicas.get(id(getattr(w, "_original_tensor", w)), _replicas.get(id(w))) for _, w in named
    ]
    groups = sorted(set(filter(None, ranks)))
    weights = [
        Checked(name, weight.numel(), groups.index(own) if own else -1)
        for (name, weight), own in zip(named, ranks, strict=True)
    ]
    followed.announced = CheckedWeights(model=followed.number, groups=groups, weights=weights)
    active().observe(followed.announced, active().steps.in_training)


INTEGRATION = Integration(
    "torch.weights", {"torch.autograd": _attach, "torch.nn.parallel.distributed": _attach_ddp}
)
