"""Sees the batches that sharded modules get, and samples their ids."""

import sys
import weakref
from typing import Any

from distlog.events.learning import FeaturesWithIds
from distlog.events.measured import Inputs, LearningRates, Served, turns_of
from distlog.events.ranks import parse_ranks
from distlog.events.sharding import ROW_WISE, Sharding
from distlog.integrations.torch import module_calls, readback
from distlog.integrations.torchrec import (
    allocation,
    ids,
    jagged,
    pipelining,
    replication,
    uvm_caches,
)
from distlog.integrations.torchrec.id_checks import IdChecks, suspect_ends
from distlog.recording.guard import guarded, survive
from distlog.recording.integration import Integration
from distlog.recording.patching import wrap_family
from distlog.recording.recorder import active
from distlog.recording.schedule import is_sampled
from distlog.recording.steps import BY_EVALUATION
from distlog.recording.torch_versions import never_compile

_WATCHED_BATCHES = 1024  # each of the first so many is searched for features that had no id yet


class _Tracked:
    """Holds the state of one sharded module. Collections nested in it, as under ITEP, have none."""

    def __init__(self, sharded: Any, event: Sharding) -> None:
        self.event, self.rates = event, allocation.learning_rates(sharded)
        self.batches, self.computed = [0, 0], [0, 0]  # in training, and in evaluation
        self.checks = IdChecks(event)
        self.profiler = ids.profiler(event)
        watchers = (replication.watcher(sharded, event), uvm_caches.watcher(sharded, event))
        self.watchers = [watcher for watcher in watchers if watcher]
        self.is_checked = False  # the lengths of the batch that is being sent
        self.empty: set[str] | None = None  # the features that have had no id so far
        self.batch_type: Any = None
        self.inside = False  # a subclass calls its base
        # A sample has a count for each feature, so the ranks of a large group take turns.
        group, rank = parse_ranks(event.group), active().where().rank
        self.turns = turns_of(len(group))
        self.turn = group.index(rank) if rank in group else 0
        self.has_row_wise = any(table.sharding_type in ROW_WISE for table in event.plan)


_tracked: dict[int, _Tracked] = {}


@guarded
def track(sharded: Any, event: Sharding) -> None:
    if id(sharded) not in _tracked:
        weakref.finalize(sharded, _tracked.pop, id(sharded), None).atexit = False
    _tracked[id(sharded)] = _Tracked(sharded, event)


def applied(sharded: Any) -> Sharding | None:
    tracked = _tracked.get(id(sharded))
    return tracked.event if tracked else None


def _attach(types: Any) -> None:
    wrap_family(types.ShardedModule, "input_dist", _observing(_see_batch, _see_sent))
    for name in ("compute", "compute_and_output_dist"):
        wrap_family(types.ShardedModule, name, _observing(_see_served))


def _observing(see: Any, see_after: Any = None) -> Any:
    is_compiling = sys.modules["torch"].compiler.is_compiling
    never_compile(see)
    see_after = see_after and never_compile(guarded(see_after))

    def wrapper(original: Any) -> Any:
        def method(self: Any, *args: Any, **kwargs: Any) -> Any:
            tracked = None if is_compiling() else _tracked.get(id(self))
            if not tracked or tracked.inside:
                return original(self, *args, **kwargs)
            arguments = (*args, *kwargs.values())
            try:
                see(self, tracked, arguments)
            except Exception as error:
                survive(error, "sampling a sharded module's input")
            tracked.inside = True
            try:
                return original(self, *args, **kwargs)
            finally:
                tracked.inside = False
                if see_after:  # also if the call has failed, which bad lengths can cause
                    see_after(self, tracked, arguments)

        return method

    return wrapper


def _is_evaluating(module: Any) -> bool:
    return not (module.training and sys.modules["torch"].is_grad_enabled())


def _see_batch(module: Any, tracked: _Tracked, arguments: tuple[Any, ...]) -> None:
    steps, evaluating = active().steps, _is_evaluating(module)
    batch = tracked.batches[evaluating]
    tracked.batches[evaluating] += 1
    tracked.is_checked = False
    features: Any = arguments[1] if len(arguments) > 1 else None
    if type(features) is not tracked.batch_type:
        if not jagged.is_keyed_jagged(features):
            return
        tracked.batch_type = type(features)
    changed = tracked.checks.layout_changed(features)
    if tracked.empty and batch < _WATCHED_BATCHES and not module_calls.is_tracing():
        _look_for_ids(tracked, features)
    if not (changed or steps.every or is_sampled(batch)):
        return
    step = _step_of(module, features)
    if changed:
        tracked.checks.record_layout(step)
    if not steps.is_due(batch, step) or module_calls.is_tracing() or not features.keys():
        return
    event, keys, samples = tracked.event, list(features.keys()), jagged.samples(features)
    bags, id_count = jagged.variable_bags(features), features.values().numel()

    def record(ends: list[int]) -> None:
        tracked.checks.check_lengths(keys, ends, id_count, step)
        counts = jagged.counts(keys, ends)
        sent = Inputs(call=event.call, module=event.module, samples=samples, ids=counts, bags=bags)
        sent.evaluating = evaluating
        if tracked.turn % tracked.turns == 0:
            active().observe(sent, step)
        tracked.turn += 1
        if tracked.empty is None:
            used = (feature for table in event.tables for feature in table.features)
            tracked.empty = {feature for feature in used if counts.get(feature) == 0}

    ends = jagged.key_ends(features)
    tracked.is_checked = ends.is_cpu  # a GPU's answer may never come, if the batch is bad
    readback.later(ends, record)
    tracked.checks.check_range(features, ends, step)
    if (rates := allocation.learning_rates(module)) != tracked.rates:
        tracked.rates = rates
        active().observe(LearningRates(call=event.call, module=event.module, rates=rates))


def _step_of(module: Any, features: Any) -> int | None:
    steps = active().steps
    step = steps.number
    if step is not None and (steps.source == BY_EVALUATION or not _is_evaluating(module)):
        step += pipelining.batches_ahead(steps.pipeline, module, features)
    return step


def _see_sent(module: Any, tracked: _Tracked, arguments: tuple[Any, ...]) -> None:
    features: Any = arguments[1] if len(arguments) > 1 else None
    if tracked.is_checked or type(features) is not tracked.batch_type:
        return
    if ends := suspect_ends(features):
        id_count, step = features.values().numel(), _step_of(module, features)
        tracked.checks.check_lengths(features.keys(), ends, id_count, step)


def _look_for_ids(tracked: _Tracked, features: Any) -> None:
    """Looks for ids of features that had none, since sampled batches may miss a rare feature."""
    keys = list(features.keys())

    def note(ends: list[int]) -> None:
        counts = jagged.counts(keys, ends)
        if found := {feature for feature in tracked.empty or () if counts.get(feature)}:
            tracked.empty = (tracked.empty or set()) - found
            active().observe(FeaturesWithIds(features=sorted(found)))

    if keys:
        readback.later(jagged.key_ends(features), note)


def _see_served(module: Any, tracked: _Tracked, arguments: tuple[Any, ...]) -> None:
    if tracked.profiler and not module_calls.is_tracing():
        tracked.profiler.add(module, arguments[1])
    for watcher in tracked.watchers:
        watcher.before_lookup(module, _is_evaluating(module))
    if not tracked.has_row_wise:
        return
    evaluating = _is_evaluating(module)
    tracked.computed[evaluating] += 1
    if not active().steps.is_due(tracked.computed[evaluating] - 1) or module_calls.is_tracing():
        return
    event, step = tracked.event, active().steps.number
    for sharding_type, features in zip(_sharding_types(module), arguments[1], strict=False):
        if sharding_type in ROW_WISE and jagged.is_keyed_jagged(features) and features.keys():
            keys = list(features.keys())

            def record(ends: list[int], keys: list[str] = keys) -> None:
                counts = jagged.counts(keys, ends)
                served = Served(
                    call=event.call, module=event.module, ids=counts, evaluating=evaluating
                )
                active().observe(served, step)

            readback.later(jagged.key_ends(features), record)


def _sharding_types(sharded: Any) -> list[str]:
    """Lists the types in the order of the distributed inputs, for bag and sequence collections."""
    for module in sharded.modules():
        held = vars(module)
        if types := held.get("_sharding_types") or held.get("_sharding_type_to_sharding"):
            return list(types)
    return []


INTEGRATION = Integration("torchrec.inputs", {"torchrec.distributed.types": _attach})
