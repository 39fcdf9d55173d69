"""repeated_data: ranks train on the same batches, or a shuffled epoch repeats its order."""

import collections
import itertools
import math
from collections.abc import Iterator

from distlog.analysis.findings import facts
from distlog.analysis.findings.check import Check, Stage
from distlog.analysis.findings.finding import NOTE, WARNING, Finding
from distlog.analysis.record import Record
from distlog.events.learning import Batch, Epoch
from distlog.events.ranks import name_ranks, parse_ranks
from distlog.merge.rows import Typed

_LEAST_STEPS, _LEAST_SAME_BATCH = 3, 8
_NEARLY_ALL = 0.8
_Prints = dict[int, dict[int, int]]  # by rank and step


def find(record: Record) -> Iterator[Finding]:
    if not (events := record.typed(Batch)):
        return
    attempt, attempts = events[-1].attempt, record.manifest.attempts
    events = record.typed(Batch, attempt)
    prints: _Prints = collections.defaultdict(dict)
    groups: dict[int, str] = {}
    for event in events:
        for rank in event.ranks:
            prints[rank].setdefault(event.step or 0, event.data.fingerprint)
            groups[rank] = event.data.replicas
    varied = {rank: own for rank, own in prints.items() if len(set(own.values())) > 1}
    in_order = _same_order(record.typed(Epoch, attempt), events)
    is_meant = any(not epoch.data.shuffles for epoch in record.typed(Epoch, attempt))
    found = [
        _same_on_ranks(varied, groups),
        in_order or _cycle(varied, is_meant),
        _one_batch({rank: own for rank, own in prints.items() if rank not in varied}),
    ]
    for finding in filter(None, found):
        yield finding.of_attempt(attempt, len(attempts))


def _same_on_ranks(prints: _Prints, groups: dict[int, str]) -> Finding | None:
    twins: dict[tuple[int, ...], list[int]] = collections.defaultdict(list)
    holders = collections.defaultdict(list)
    for rank, own in sorted(prints.items()):
        for step, fingerprint in own.items():
            holders[groups[rank], step, fingerprint].append(rank)
    for (group, step, _), ranks in holders.items():
        if len(ranks) > 1 and len(parse_ranks(group) if group else []) > 1:
            twins[tuple(ranks)].append(step)
    lasting = {
        ranks: steps
        for ranks, steps in twins.items()
        if len(steps) >= max(_LEAST_STEPS, _NEARLY_ALL * min(len(prints[r]) for r in ranks))
    }
    if not lasting:
        return None
    first, steps = next(iter(lasting.items()))
    more = f", and so do {len(lasting) - 1} more sets of ranks" if len(lasting) > 1 else ""
    return Finding(
        code="repeated_data",
        severity=WARNING,
        ranks=sorted({rank for ranks in lasting for rank in ranks}),
        step=min(steps),
        summary=f"{name_ranks(first)} train on the same batches{more}.",
        evidence=[
            f"The model's inputs were equal there in {len(steps)} of the {len(prints[first[0]])}"
            " steps that were compared, so all but one of those ranks add nothing."
        ],
        advice="Give each rank its own part of the data, as DistributedSampler does.",
    )


def _same_order(epochs: list[Typed[Epoch]], events: list[Typed[Batch]]) -> Finding | None:
    firsts = collections.defaultdict(list)
    for event in events:
        for rank in event.ranks if event.data.epoch is not None else ():
            firsts[rank, event.data.epoch].append(event.data.fingerprint)
    passes = collections.defaultdict(list)
    for epoch in epochs:
        for rank in epoch.ranks:
            # A look at the first batch or two is no epoch.
            if epoch.data.shuffles and len(firsts[rank, epoch.data.number]) >= _LEAST_STEPS:
                passes[rank, epoch.data.site].append(epoch)
    repeats = {}
    for (rank, _), own in passes.items():
        for before, after in itertools.pairwise(own[-2:]):
            same_seed = (
                before.data.loader == after.data.loader
                and before.data.order == after.data.order != []
            )
            prints = [firsts[rank, epoch.data.number][:_LEAST_STEPS] for epoch in (before, after)]
            if same_seed or (prints[0] == prints[1] and len(set(prints[0])) > 1):
                repeats[rank] = before, after
    if not repeats:
        return None
    before, after = repeats[min(repeats)]
    cause = "Its random seed is the same each time. Seed once, before the first epoch."
    if after.data.order:
        cause = "Call the sampler's `set_epoch(epoch)` before each epoch."
    return Finding(
        code="repeated_data",
        severity=WARNING,
        ranks=sorted(repeats),
        step=after.step,
        summary=f"a loader that shuffles gives {name_ranks(repeats)} the same order in each epoch.",
        evidence=[
            f"The epoch from step {after.step} repeats that from step {before.step}"
            + (f", at {after.data.site}." if after.data.site else ".")
        ],
        advice=cause,
    )


def _cycle(prints: _Prints, is_meant: bool) -> Finding | None:
    """Only a DataLoader's epochs say whether the data was meant to be shuffled."""
    periods = {rank: period for rank, own in prints.items() if (period := _period(own))}
    if is_meant or not periods:
        return None
    return Finding(
        code="repeated_data",
        severity=NOTE,
        ranks=sorted(periods),
        summary=f"the batches of {name_ranks(periods)} come again in the same order, every"
        f" {periods[min(periods)]:,} steps.",
        advice="If they are meant to be shuffled, draw a new order for each epoch.",
    )


def _period(own: dict[int, int]) -> int | None:
    first_seen: dict[int, int] = {}
    gaps = [step - first_seen.setdefault(own[step], step) for step in sorted(own)]
    period = math.gcd(*gaps)
    if period < 2 or sum(map(bool, gaps)) < _LEAST_STEPS:
        return None
    by_place: dict[int, int] = {}
    is_regular = all(by_place.setdefault(step % period, own[step]) == own[step] for step in own)
    return period if is_regular else None


def _one_batch(prints: _Prints) -> Finding | None:
    if not (ranks := sorted(r for r, own in prints.items() if len(own) >= _LEAST_SAME_BATCH)):
        return None
    return Finding(
        code="repeated_data",
        severity=NOTE,
        ranks=ranks,
        summary=f"the model on {name_ranks(ranks)} got one and the same batch in every step that"
        " was looked at.",
        advice="In a benchmark, or a test that the model can overfit, that is as it should be.",
    )


def _data_parallel_groups(record: Record) -> facts.Lack | None:
    events = record.typed(Batch, record.typed(Batch)[-1].attempt)
    groups = {rank: event.data.replicas for event in events for rank in event.ranks}
    return facts.require(
        len(groups) < 2 or any(groups.values()),
        "it is not known which ranks should get different data",
    )


CHECK = Check(Stage.MODEL_QUALITY, find, {"repeated_data": (facts.batches, _data_parallel_groups)})
