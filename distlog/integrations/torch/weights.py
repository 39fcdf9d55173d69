"""Takes checksums of the root models' weights now and then, and notes who updates them."""

import itertools
import sys
import time
import weakref
from collections.abc import Iterator
from typing import Any

from distlog.events.learning import CheckedWeight, CheckedWeights, Checksums, Optimizer, SpotCheck
from distlog.events.ranks import encode_ranks
from distlog.integrations.torch import (
    backward,
    buffers,
    checksums,
    holdings,
    layout,
    module_calls,
    optimizers,
)
from distlog.integrations.torch.tensors import leaves
from distlog.recording.guard import guarded
from distlog.recording.integration import Integration
from distlog.recording.patching import subscribe
from distlog.recording.recorder import active
from distlog.recording.schedule import is_compared, spot_check_gap
from distlog.recording.steps import BY_MODEL

_MAX_WEIGHTS, _MAX_MODELS = 256, 8
_MOST_ACCUMULATED = 128
# A costly check follows each of the first updates, and then every fourth at most.
_FIRST_UPDATES, _COSTLY_EVERY = 10, 4
_SPOT_CHECKED = 4  # few weights, since a long job stores them several times a minute
_SETTINGS = ("lr", "initial_lr", "eps", "weight_decay")


class _Followed:
    def __init__(self, number: int, model: Any) -> None:
        self.number, self.model = number, weakref.ref(model)
        self.updates = 0
        self.passes = 0  # backward passes since the last update
        self.is_due = True
        self.is_costly = False
        self.is_managed = False  # an engine takes its gradients away, and updates it through copies
        self.buffers = buffers.Buffers(number)
        self.announced: CheckedWeights | None = None
        self.spot_gap = spot_check_gap(0)
        self._looked = (0, time.monotonic())  # the updates and the time of the last check

    def space_spot_checks(self) -> None:
        (updates, began), now = self._looked, time.monotonic()
        if self.updates > updates:
            self.spot_gap = spot_check_gap((now - began) / (self.updates - updates))
        self._looked = self.updates, now


_models: list[_Followed] = []
_described: set[tuple[str, int, float | None]] = set()
_numbers = itertools.count()


def _attach(autograd: Any) -> None:
    backward.after.append(_after_backward)
    optimizers.before_step.append(_before_update)
    active().on_fork += [_models.clear, _described.clear]


def _attach_ddp(module: Any) -> None:
    """TorchRec makes these too, for the dense part and for data-parallel tables."""
    subscribe(module.DistributedDataParallel, "_ddp_init_helper", after=_remember)


def _remember(result: object, ddp: Any, *args: Any, **kwargs: Any) -> None:
    named = ddp.module.named_parameters()
    shared = [pair for pair in named if pair[0] not in ddp.parameters_to_ignore]
    holdings.note_replicas(ddp.module, holdings.ranks_of(ddp.process_group), shared)


@guarded
def follow(model: Any) -> None:
    _models[:] = [followed for followed in _models if followed.model() is not None]
    is_new = all(followed.model() is not model for followed in _models)
    if is_new and len(_models) < _MAX_MODELS and not INTEGRATION.is_disabled:
        _models.append(_Followed(next(_numbers), model))


def of_followed_models() -> Iterator[Any]:
    for followed in _models:
        if (model := followed.model()) is not None:
            yield from model.parameters()


def with_names() -> Iterator[tuple[int, str, Any]]:
    """Yields the followed models' weights, each after its model's number and its name."""
    for followed in _models:
        if (model := followed.model()) is not None:
            # Each stage of a pipeline may number its layers from 0.
            stage = layout.built.stages.get(model)
            prefix = f"stage_{stage[1]}/" if stage else ""
            for name, weight in holdings.named_weights(model):
                yield 0 if stage else followed.number, prefix + name, weight


def _before_update(optimizer: Any, known: optimizers.Known) -> None:
    """Runs in every step."""
    if not known.steps:
        _meet(optimizer, known)
    for followed in _models:
        if followed.passes and followed.number in known.models:  # once, with several optimizers
            _count_update(followed)


def note_managed_update(model: Any) -> None:
    """An engine, such as DeepSpeed's, is about to update the model."""
    for followed in _models:
        if followed.model() is model:
            followed.is_managed = True
            if followed.passes:
                _count_update(followed)


def _count_update(followed: _Followed) -> None:
    followed.updates, followed.passes = followed.updates + 1, 0
    every = _COSTLY_EVERY if followed.is_costly and followed.updates > _FIRST_UPDATES else 1
    is_scheduled = is_compared(followed.updates) or followed.updates % followed.spot_gap == 0
    followed.is_due = is_scheduled and followed.updates % every == 0


def _meet(optimizer: Any, known: optimizers.Known) -> None:
    held, fused = set(map(id, optimizers.weights_of(optimizer))), []
    for followed in _models:
        model = followed.model()
        named = holdings.named_weights(model) if model is not None else ()
        updated = [(name, weight) for name, weight in named if id(weight) in held]
        fused += [name.split(".")[-2] for name, weight in updated if holdings.is_fused(weight)]
        if updated:
            known.models.add(followed.number)
    group = optimizer.param_groups[0] if optimizer.param_groups else {}
    given: dict[str, Any] = {name: group.get(name) for name in _SETTINGS}
    given |= dict(zip(("beta1", "beta2"), group.get("betas", ()), strict=False))
    settings = {name: float(v) for name, v in given.items() if type(v) in (int, float)}
    key = (type(optimizer).__name__, known.first_weight, settings.get("lr"))
    if key not in _described and len(_described) < _MAX_WEIGHTS and group:
        _described.add(key)
        active().observe(Optimizer(name=key[0], settings=settings, fused_tables=fused))


def _after_backward(this_pass: backward.Pass) -> None:
    """Runs in every step. The gradients are there, and replicas' weights should still be equal."""
    for followed in _models:
        followed.passes += 1
        # With no update in sight, the passes decide.
        is_idle = not followed.updates or followed.passes > _MOST_ACCUMULATED
        if followed.is_due or (is_idle and is_compared(followed.passes - 1)):
            followed.is_due = False
            if (model := followed.model()) is not None and not module_calls.is_tracing():
                with leaves.unseen():
                    _check(followed, model)


def _check(followed: _Followed, model: Any) -> None:
    readable = [
        (name, weight, local)
        for name, weight in holdings.named_weights(model)
        if not holdings.is_fused(weight) and (local := holdings.local(weight)) is not None
    ]
    if not all(isinstance(weight, sys.modules["torch"].nn.Parameter) for _, weight, _ in readable):
        # Computed tensors stand in for the weights, as in meta-learning. A later pass may do.
        followed.is_due = followed.passes < _MOST_ACCUMULATED
        return
    readable = readable[:: len(readable) // _MAX_WEIGHTS + 1]
    if not readable:
        return
    named = [(name, weight) for name, weight, _ in readable]
    tensors = [local for _, _, local in readable]
    followed.is_costly = checksums.is_costly(tensors)
    described = _announce(followed, model, named, tensors)
    followed.space_spot_checks()
    if followed.passes <= _MOST_ACCUMULATED and not is_compared(followed.updates):
        _spot_check(followed, described, readable)
        return
    followed.buffers.check(model)
    held, steps = set(map(id, optimizers.all_weights())), active().steps
    idle = optimizers.idle_weights()
    trained = [(place, weight) for place, (_, weight) in enumerate(named) if weight.requires_grad]
    if followed.is_managed:
        trained = []
    event = Checksums(
        model=followed.number,
        updates=followed.updates,
        passes=followed.passes,
        sums=[],
        norms=[],
        frozen=[place for place, (_, weight) in enumerate(named) if not weight.requires_grad],
        without_gradient=[place for place, weight in trained if weight.grad is None],
        in_no_optimizer=[place for place, weight in trained if id(weight) not in held],
        in_idle_optimizer=[place for place, weight in trained if id(weight) in idle],
        is_wrapper_called=steps.source >= BY_MODEL,
    )
    step = steps.in_training

    def record(sums: list[float], norms: list[float]) -> None:
        event.sums, event.norms = sums, norms
        active().observe(event, step)

    checksums.take(tensors, record)


def _spot_check(followed: _Followed, described: CheckedWeights, readable: list[Any]) -> None:
    replicated = [at for at, one in enumerate(described.weights) if one.group >= 0 and one.values]
    trained = [at for at in replicated if readable[at][1].requires_grad]
    places = trained[:: -(len(trained) // _SPOT_CHECKED + 1)]  # from the last layer backwards
    updates, step = followed.updates, active().steps.in_training

    def record(sums: list[float], norms: list[float]) -> None:
        figures = list(zip(places, sums, norms, strict=True))
        active().observe(SpotCheck(model=followed.number, updates=updates, weights=figures), step)

    if places:
        checksums.take([readable[at][2] for at in places], record)


def _announce(
    followed: _Followed, model: Any, named: list[tuple[str, Any]], tensors: list[Any]
) -> CheckedWeights:
    names = [name for name, _ in named]
    if followed.announced and names == [weight.name for weight in followed.announced.weights]:
        return followed.announced
    by_wrapper, (tensor_group, _) = holdings.wrapper_replicas(), layout.tensor_group(model)
    replicas = (holdings.replicas(weight, by_wrapper, tensor_group) for _, weight in named)
    ranks = [encode_ranks(group) if len(group) > 1 else "" for group in replicas]
    groups = sorted(set(filter(None, ranks)))
    weights = [
        CheckedWeight(name, tensor.numel(), groups.index(group) if group else -1)
        for name, tensor, group in zip(names, tensors, ranks, strict=True)
    ]
    pieces = [place for place, (_, weight) in enumerate(named) if holdings.is_piece(weight)]
    followed.announced = CheckedWeights(
        model=followed.number, groups=groups, weights=weights, pieces=pieces
    )
    active().observe(followed.announced, active().steps.in_training)
    return followed.announced


INTEGRATION = Integration(
    "torch.weights", {"torch.autograd": _attach, "torch.nn.parallel.distributed": _attach_ddp}
)
