"""feature_order: a batch's keys or dtypes differ from the first batch's, or its keys by rank."""

import collections
from collections.abc import Iterator

from distlog.analysis.findings import facts
from distlog.analysis.findings.check import Check, Scope, Stage
from distlog.analysis.findings.finding import ERROR, NOTE, SEVERITIES, WARNING, Finding
from distlog.analysis.findings.setup import feature_types
from distlog.analysis.record import Record
from distlog.analysis.wording import at_step, count, listing
from distlog.events.ranks import name_ranks
from distlog.events.sharding import Sharding
from distlog.events.tensors import Features
from distlog.merge.rows import Typed


def find(record: Record) -> Iterator[Finding]:
    by_module = collections.defaultdict(list)
    for event in record.typed(Features):
        by_module[event.attempt, event.data.call, event.data.module].append(event)
    tables = {
        (event.attempt, event.data.call, event.data.module): event.data.tables
        for event in (record.typed(Sharding) if by_module else ())
    }
    found, retyped = [], record.derived(feature_types.by_attempt)
    for key, events in by_module.items():
        owners = {feature: t.name for t in tables.get(key, ()) for feature in t.features}
        for finding in (_from_first(events, owners), _between_ranks(events, owners)):
            if finding and (finding.tables or key[0] not in retyped):
                finding.attempt = key[0]
                found.append(finding)
    # Modules mostly share one batch, and so one mistake.
    if found:
        first = min(found, key=lambda finding: SEVERITIES.index(finding.severity))
        first.tables = sorted({name for finding in found for name in finding.tables})
        yield first


def _moved(before: Features, after: Features, owners: dict[str, str]) -> list[str]:
    return [
        key for i, key in enumerate(before.keys) if after.keys[i : i + 1] != [key] and key in owners
    ]


def _difference(before: Features, after: Features) -> str:
    if before.keys == after.keys:
        return f"dtypes {after.dtypes} instead of {before.dtypes}"
    pairs = zip([*before.keys, None], [*after.keys, None], strict=False)
    start = next(index for index, (old, new) in enumerate(pairs) if old != new)
    new, old = (", ".join(side.keys[start : start + 4]) for side in (after, before))
    return f"keys [{new}] instead of [{old}], from position {start}"


def _from_first(events: list[Typed[Features]], owners: dict[str, str]) -> Finding | None:
    first = {rank: event.data for event in events if event.data.first for rank in event.ranks}
    changes = [
        (event, rank, _moved(first[rank], event.data, owners))
        for event in sorted(events, key=lambda event: event.step or 0)
        for rank in event.ranks
        if rank in first
        and (event.data.keys, event.data.dtypes) != (first[rank].keys, first[rank].dtypes)
    ]
    harmful = [change for change in changes if change[2]]
    if not changes:
        return None
    event, rank, moved = (harmful or changes)[0]
    ranks = sorted({rank for _, rank, _ in harmful or changes})
    retyped = any(other.data.dtypes != first[sender].dtypes for other, sender, _ in changes)
    effect = "No feature of this module changed its position."
    if moved:
        effect = (
            "TorchRec keeps the first batch's order, so the wrong ids go to"
            f" {listing(dict.fromkeys(owners[key] for key in moved))}."
        )
    return Finding(
        code="feature_order",
        severity=ERROR if harmful else WARNING if retyped else NOTE,
        ranks=ranks,
        tables=[owners[key] for key in moved],
        step=event.step,
        summary=f"the batches of {name_ranks(ranks)} differ from the first one, starting"
        f" {at_step(event.step)}: {_difference(first[rank], event.data)}.",
        evidence=[effect],
        advice="Build every KeyedJaggedTensor from one fixed list of keys, with fixed dtypes.",
    )


def _between_ranks(events: list[Typed[Features]], owners: dict[str, str]) -> Finding | None:
    layouts: dict[str, tuple[Features, list[int]]] = {}
    for event in sorted(events, key=lambda event: event.ranks):
        if event.data.first:
            key = repr(event.data.keys)
            layouts.setdefault(key, (event.data, []))[1].extend(event.ranks)
    if len(layouts) < 2:
        return None
    (usual, most), *others = sorted(layouts.values(), key=lambda layout: -len(layout[1]))
    odd, ranks = others[0][0], sorted(rank for _, holders in others for rank in holders)
    return Finding(
        code="feature_order",
        severity=WARNING,
        ranks=ranks,
        tables=[owners[key] for key in _moved(usual, odd, owners)],
        step=min((event.step or 0 for event in events if event.data.first), default=None),
        summary=f"the first batch of {name_ranks(ranks)} differs from that of {name_ranks(most)}:"
        f" {_difference(usual, odd)}.",
        evidence=[
            "TorchRec handles each rank's own order, but code that picks features by position does"
            " not."
        ],
        advice="Build the keys from a list, not a set.",
    )


def _compared(record: Record) -> str:
    keys = {key for event in record.typed(Features) for key in event.data.keys}
    return f"every batch of every rank had its {count(len(keys), 'feature')} in one order"


CHECK = Check(Stage.BAD_DATA, find, {"feature_order": Scope((facts.feature_keys,), _compared)})
