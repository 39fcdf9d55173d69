"""Gives a planner the constraints of DISTLOG_CONSTRAINTS, for the length of one `plan()` call.

This is the one place where distlog changes a job, so it runs under no error guard.
"""

import collections
import contextlib
import copy
import difflib
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import msgspec

from distlog.events.advice import (
    ESTIMATES,
    ConstraintsFile,
    GivenConstraints,
    Overruled,
    TableAdvice,
)
from distlog.events.sharding import DATA_PARALLEL
from distlog.integrations.torchrec import constraints_file, describe
from distlog.interruptions import ignoring
from distlog.recording.notices import say
from distlog.recording.recorder import active

# The attributes that lead from a planner to all of its parts that hold the constraints.
_PARTS = ("_enumerator", "_enumerators", "_estimators", "_estimator")
_SHOWN_LINES = 5

# Plans, and returns all the options that were enumerated and those that were chosen.
Rehearse = Callable[[], tuple[list[Any], list[Any]]]


@contextlib.contextmanager
def given(planner: Any, arguments: dict[str, Any], rehearse: Rehearse) -> Iterator[None]:
    path = active().settings.constraints
    file, digest = constraints_file.read(path)
    holders = [part for part in _parts(planner) if "_constraints" in vars(part)]
    if not holders:
        raise constraints_file.refusal(path, f"{type(planner).__name__} takes no constraints")
    features = _features_by_table(arguments)
    _check(path, file, features)
    of_script = {name: c for holder in holders for name, c in (holder._constraints or {}).items()}
    keeps_replicas = (file.tables or file.batch_size) and not file.sets_replicas
    types = _types_that_keep_replication(planner, rehearse) if keeps_replicas else {}
    merger = _Merger(file, features, types)
    with contextlib.ExitStack() as undo:
        for holder in holders:
            undo.enter_context(_set(holder, _constraints=merger.merged(holder._constraints or {})))
            undo.enter_context(_set(holder, _last_stored_module=None))  # the enumerator's cache
            undo.enter_context(_in_the_sharders_order(holder))
            if file.batch_size:
                undo.enter_context(_set(holder, _batch_size=file.batch_size))
        event = GivenConstraints(
            path=path,
            digest=digest,
            file=file,
            of_script={name: describe.changed_fields(c) for name, c in of_script.items() if c},
            unknown_tables=[name for name in file.tables if name not in features],
            overruled=list(merger.overruled.values()),
        )
        active().emit(event)
        if not active().where().rank:
            say("\n".join(_announcement(event, features)))
        yield


def _parts(part: Any) -> Iterator[Any]:
    if isinstance(part, dict):
        part = list(part.values())
    if isinstance(part, list):
        for item in part:
            yield from _parts(item)
    elif hasattr(part, "__dict__"):
        yield part
        yield from _parts([vars(part).get(name) for name in _PARTS])


@contextlib.contextmanager
def _set(holder: Any, **values: Any) -> Iterator[None]:
    """Sets, for the length of the block, whichever of these attributes the holder has."""
    before = {name: vars(holder)[name] for name in values if name in vars(holder)}
    vars(holder).update({name: values[name] for name in before})
    try:
        yield
    finally:
        vars(holder).update(before)


@contextlib.contextmanager
def _in_the_sharders_order(holder: Any) -> Iterator[None]:
    """TorchRec takes constrained types from a set, whose order differs from process to process.

    That order breaks ties, so ranks that each plan for themselves would make different plans.
    """
    if not (original := getattr(holder, "_filter_sharding_types", None)):
        yield
        return

    def in_order(name: str, offered: list[str], *args: Any, **kwargs: Any) -> list[str]:
        return sorted(original(name, offered, *args, **kwargs), key=offered.index)

    holder._filter_sharding_types = in_order
    try:
        yield
    finally:
        del holder._filter_sharding_types


def _features_by_table(arguments: dict[str, Any]) -> dict[str, list[str]]:
    sharders = {sharder.module_type: sharder for sharder in arguments["sharders"]}
    features: dict[str, list[str]] = {}
    for _, module, _ in describe.shardable_modules(arguments["module"], sharders):
        for config, _ in describe.configs(module):
            # Tables of one name share their constraints, which may be meant for any of them.
            features[config.name] = max(
                features.get(config.name, []), config.feature_names, key=len
            )
    return features


def _check(path: str, file: ConstraintsFile, features: dict[str, list[str]]) -> None:
    """TorchRec would drop a name that it does not know, and fail on a list of the wrong length."""
    distributed = sys.modules["torchrec.distributed"]
    enums = {
        "sharding_types": distributed.types.ShardingType,
        "compute_kernels": distributed.embedding_types.EmbeddingComputeKernel,
    }
    for table, advice in file.tables.items():
        for field, enum in enums.items():
            known = [member.value for member in enum]
            if wrong := [name for name in getattr(advice, field) or () if name not in known]:
                reason = (
                    f"{table} has {wrong[0]!r} in {field}, which is not one of {', '.join(known)}"
                )
                raise constraints_file.refusal(path, reason)
        if table in features and len(advice.pooling_factors or ()) > len(features[table]):
            reason = f"{table} has more pooling_factors than its features, {features[table]}"
            raise constraints_file.refusal(path, reason)


def _types_that_keep_replication(planner: Any, rehearse: Rehearse) -> dict[str, list[str]]:
    """A move to or from data_parallel changes a table's optimizer and its checkpoint keys.

    Only the script's own plan can tell which tables it would replicate, so that is made first.
    """
    options: list[Any] = []
    chosen: list[Any] = []
    with contextlib.ExitStack() as undo:
        proposers = _stand_in(vars(planner).get("_proposers"))
        undo.enter_context(_set(planner, _stats=[], _callbacks=[], _proposers=proposers))
        for part in _parts(planner):
            undo.enter_context(_set(part, _last_stored_module=None))
        # A script that has no plan of its own has no checkpoints from one.
        with ignoring(RuntimeError, sys.modules["torchrec.distributed.planner.types"].PlannerError):
            options, chosen = rehearse()
    offered = collections.defaultdict(set)
    for option in options:
        offered[option.name].add(option.sharding_type)
    return {
        option.name: [DATA_PARALLEL]
        if option.sharding_type == DATA_PARALLEL
        else sorted(offered[option.name])
        for option in chosen
    }


def _stand_in(item: Any) -> Any:
    """Copies proposers with their state, since some propose only in their first `plan()` call.

    A deep copy might also take the model's tables, through the options that a proposer holds.
    """
    if type(item) is list:
        return [_stand_in(one) for one in item]
    if isinstance(item, sys.modules["torchrec.distributed.planner.types"].Proposer):
        twin = copy.copy(item)
        vars(twin).update({name: _stand_in(value) for name, value in vars(item).items()})
        return twin
    return copy.copy(item) if isinstance(item, dict | set | collections.deque) else item


class _Merger:
    def __init__(
        self, file: ConstraintsFile, tables: Iterable[str], types: dict[str, list[str]]
    ) -> None:
        self._file, self._tables, self._types = file, tables, types
        self.overruled: dict[tuple[str, str], Overruled] = {}

    def merged(self, of_script: dict[str, Any]) -> dict[str, Any]:
        blank = sys.modules["torchrec.distributed.planner.types"].ParameterConstraints
        result = dict(of_script)
        for name in self._tables:
            result[name] = copy.copy(of_script.get(name)) or blank()
            self._merge(name, result[name], self._file.tables.get(name, TableAdvice()))
            self._keep_replication(name, result[name])
        return result

    def _merge(self, table: str, constraints: Any, advice: TableAdvice) -> None:
        for field, value in msgspec.to_builtins(advice).items():
            holder, name = constraints, field
            if field == "cache_load_factor":
                blank = sys.modules["torchrec.distributed.types"].CacheParams
                constraints.cache_params = copy.copy(constraints.cache_params) or blank()
                holder, name = constraints.cache_params, "load_factor"
            required = None if field in ESTIMATES or self._file.override else getattr(holder, name)
            if required and isinstance(required, list):
                value = [item for item in value if item in required]
            elif required and value != required:
                value = None
            if value:
                setattr(holder, name, value)
            else:
                self._overrule(table, field, f"the script requires {required}")
        for field in ("num_poolings", "batch_sizes"):  # each needs an entry for each factor
            if (listed := getattr(constraints, field)) and len(listed) != len(
                constraints.pooling_factors
            ):
                setattr(constraints, field, listed[:1] * len(constraints.pooling_factors))

    def _keep_replication(self, table: str, constraints: Any) -> None:
        if not (types := self._types.get(table)):
            return
        is_replicated = types == [DATA_PARALLEL]
        wanted = constraints.sharding_types or types
        kept = [kind for kind in wanted if (kind == DATA_PARALLEL) == is_replicated]
        if not kept:
            way = "from" if is_replicated else "to"
            self._overrule(table, "sharding_types", f"the file moves no table {way} data_parallel")
            kept = [kind for kind in types if (kind == DATA_PARALLEL) == is_replicated]
        if is_replicated or kept != wanted:
            constraints.sharding_types = kept
        # The dense kernel is data_parallel's, and its only one.
        if constraints.compute_kernels and not any(
            (k == "dense") == is_replicated for k in constraints.compute_kernels
        ):
            self._overrule(table, "compute_kernels", "the file keeps data_parallel as it is")
            constraints.compute_kernels = None

    def _overrule(self, table: str, field: str, reason: str) -> None:
        self.overruled[table, field] = Overruled(table=table, field=field, reason=reason)


def _announcement(event: GivenConstraints, tables: Iterable[str]) -> list[str]:
    known = len(event.file.tables) - len(event.unknown_tables)
    over = ", over the script's own" if event.file.override else ""
    lines = [f"the planner gets constraints for {known} of its tables from {event.path}{over}."]
    for name in event.unknown_tables:
        near = difflib.get_close_matches(name, tables, n=1)
        hint = f"; did you mean {near[0]}?" if near else "."
        lines.append(f"  The model has no table {name!r}{hint}")
    lines += [f"  {o.table} does not get {o.field}: {o.reason}." for o in event.overruled]
    if len(lines) > _SHOWN_LINES + 1:
        lines[_SHOWN_LINES:] = [f"  `distlog doctor` lists {len(lines) - _SHOWN_LINES} more."]
    return lines
