"""plan_mismatch: ranks of one group applied different plans."""

import collections
from collections.abc import Iterator

import msgspec

from distlog.analysis.findings import counts, facts
from distlog.analysis.findings.check import Check, Scope, Stage
from distlog.analysis.findings.finding import ERROR, Finding
from distlog.analysis.findings.sides import minority
from distlog.analysis.record import Record
from distlog.analysis.wording import listing
from distlog.events.ranks import name_ranks
from distlog.events.sharding import Placement, Sharding, unpack
from distlog.merge.rows import Typed

_SHOWN_TABLES = 8
_Views = dict[bytes | None, set[int]]  # the ranks that hold each version of a table's placement


class _Comparison:
    def __init__(self, events: list[Typed[Sharding]]) -> None:
        self._modules: dict[object, dict[bytes, tuple[Sharding, set[int]]]]
        self._modules = collections.defaultdict(dict)
        for event in events:
            plan = event.data
            versions = self._modules[plan.call, plan.group, plan.module]
            _, holders = versions.setdefault(msgspec.json.encode(plan), (plan, set()))
            holders.update(event.ranks)

    def _differences(self) -> Iterator[tuple[str, _Views]]:
        for versions in self._modules.values():
            if len(versions) < 2:
                continue
            plans = [({p.name: p for p in event.plan}, ranks) for event, ranks in versions.values()]
            for name in dict.fromkeys(name for plan, _ in plans for name in plan):
                views: _Views = collections.defaultdict(set)
                for plan, ranks in plans:
                    views[msgspec.json.encode(plan[name]) if name in plan else None] |= ranks
                if len(views) > 1:
                    yield name, views
        yield from self._unsharded()

    def _unsharded(self) -> Iterator[tuple[str, _Views]]:
        """A module that one rank's plan leaves out gives no event on that rank."""
        everything = [item for versions in self._modules.values() for item in versions.values()]
        listed = collections.defaultdict(dict)  # type: ignore[var-annotated]
        for event, ranks in everything:
            if event.modules:
                listed[event.call, event.group].setdefault(tuple(event.modules), set()).update(
                    ranks
                )
        for event, ranks in everything:
            if event.module not in event.modules:
                continue
            without: set[int] = set()
            for modules, holders in listed[event.call, event.group].items():
                if event.module not in modules:
                    without |= holders
            if without:
                for placement in event.plan:
                    yield placement.name, {msgspec.json.encode(placement): ranks, None: without}

    def finding(self) -> Finding | None:
        differences = dict(self._differences())
        if not differences:
            return None
        blamed = {rank for views in differences.values() for rank in minority(views.values())}
        evidence = [
            f"{name}: "
            + "; ".join(f"{_words(view)} on {name_ranks(r)}" for view, r in views.items())
            for name, views in list(differences.items())[:_SHOWN_TABLES]
        ]
        return Finding(
            code="plan_mismatch",
            severity=ERROR,
            ranks=sorted(blamed),
            tables=sorted(differences),
            summary=f"the ranks applied different plans for {listing(sorted(differences))}, so"
            " lookups go to the wrong tables.",
            evidence=evidence,
            advice="Make the plan once and share it: planner.collective_plan(model, sharders).",
        )


def _words(view: bytes | None) -> str:
    if view is None:
        return "not in the plan"
    placement = msgspec.json.decode(view, type=Placement)
    shards = list(unpack(placement.shards))
    owners = listing((str(shard.rank) for shard in shards), most=6)
    shape = "x".join(map(str, shards[0].sizes))
    return f"[{placement.sharding_type}, {placement.compute_kernel}, {shape}, held by {owners}]"


def find(record: Record) -> Iterator[Finding]:
    for attempt in reversed(record.manifest.attempts):
        if finding := _Comparison(record.typed(Sharding, attempt.number)).finding():
            finding.attempt = attempt.number
            yield finding
            return


def _compared(record: Record) -> str:
    return f"{counts.ranks(record)} applied the same plan for {counts.tables(record)}"


_SCOPE = Scope((facts.several_ranks, facts.sharded_tables), _compared)
CHECK = Check(Stage.SET_UP, find, {"plan_mismatch": _SCOPE})
