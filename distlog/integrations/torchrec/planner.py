"""Records each planner call: its inputs, its search, and the plan or the error."""

import contextlib
import sys
import threading
from collections.abc import Iterator
from typing import Any

from distlog.integrations.torchrec import constraints, estimates
from distlog.integrations.torchrec.search import Search
from distlog.recording.guard import guarded
from distlog.recording.integration import Integration
from distlog.recording.patching import after, arguments_of, before, wrap, wrap_family
from distlog.recording.recorder import active


class _Running(threading.local):
    search: Search | None = None
    partitioning = False


_running = _Running()


def _attach(planners: Any) -> None:
    from torchrec.distributed.planner.types import Enumerator, Partitioner, StorageReservation
    from torchrec.distributed.types import ShardingPlanner

    wrap_family(ShardingPlanner, "plan", _wrap_plan)
    wrap_family(Enumerator, "enumerate", after(_note_options))
    wrap_family(Partitioner, "partition", _wrap_partition)
    wrap_family(StorageReservation, "reserve", after(_note_room))
    if hasattr(planners, "log_proposer_result"):  # a stub from TorchRec 1.7 on, bound at import
        wrap(planners, "log_proposer_result", before(_note_proposals))


def _wrap_plan(original: Any) -> Any:
    def plan(self: Any, *args: Any, **kwargs: Any) -> Any:
        if _running.search and _running.search.planner is self:  # a subclass calling its base
            return original(self, *args, **kwargs)
        arguments = arguments_of(original, (self, *args), kwargs)

        def rehearse() -> tuple[list[Any], list[Any]]:
            with _searching(self) as search:
                original(self, *args, **kwargs)
            return search.options, search.chosen

        with contextlib.ExitStack() as stack:
            if active().settings.constraints and {"module", "sharders"} <= arguments.keys():
                stack.enter_context(constraints.given(self, arguments, rehearse))
            search, error = stack.enter_context(_searching(self)), None
            try:
                return original(self, *args, **kwargs)
            except Exception as raised:
                error = raised
                raise
            finally:
                _record(search, arguments, error)
                del error

    return plan


@contextlib.contextmanager
def _searching(planner: Any) -> Iterator[Search]:
    outer, stats = _running.search, vars(planner).get("_stats")
    search = _running.search = Search(planner)
    if stats is not None:
        planner._stats = [search, *stats]
    try:
        yield search
    finally:
        _running.search = outer
        if stats is not None:
            planner._stats = stats


def _wrap_partition(original: Any) -> Any:
    def partition(self: Any, *args: Any, **kwargs: Any) -> Any:
        # MemoryBalanced runs a Greedy inside, and a subclass may call its base.
        if _running.partitioning or not _running.search:
            return original(self, *args, **kwargs)
        _running.search.partitioner_calls += 1
        _running.partitioning = True
        try:
            return original(self, *args, **kwargs)
        finally:
            _running.partitioning = False

    return partition


def _note_options(options: Any, *args: Any, **kwargs: Any) -> None:
    if _running.search:
        _running.search.options = list(options)


def _note_proposals(*args: Any, **kwargs: Any) -> None:
    if _running.search:
        stub = sys.modules["torchrec.distributed.logging_handlers"].log_proposer_result
        _running.search.add_proposals(arguments_of(stub, args, kwargs))


def _note_room(left: Any, *args: Any, **kwargs: Any) -> None:
    if _running.search:
        _running.search.available = estimates.per_rank(left)


@guarded
def _record(search: Search, arguments: dict[str, Any], error: Exception | None) -> None:
    active().emit(search.describe(arguments.get("module"), arguments.get("sharders") or [], error))


INTEGRATION = Integration("torchrec.planner", {"torchrec.distributed.planner.planners": _attach})
