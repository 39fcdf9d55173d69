"""repeated_data: ranks or epochs train on the same batches, or on only a part of the data."""

import collections
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from distlog.analysis.findings import facts
from distlog.analysis.findings.check import Check, Scope, Stage
from distlog.analysis.findings.finding import NOTE, WARNING, Finding
from distlog.analysis.record import Record
from distlog.analysis.training.batches import BATCHES
from distlog.analysis.training.passes import PASSES
from distlog.analysis.wording import count
from distlog.events.job import Model
from distlog.events.learning import Epoch
from distlog.events.passes import LEFT, TRAINING
from distlog.events.ranks import name_ranks, parse_ranks
from distlog.merge.rows import Typed

_LEAST_STEPS, _LEAST_SAME_BATCH = 3, 8
_NEARLY_ALL = 0.8
_LEAST_EPOCHS = 3  # a script may try a few batches first, as to find its batch size or rate
_SMALL_PART = 0.5  # of a loader's batches; a script may drop the last few to keep its ranks even
_LAST = "attempt = (SELECT max(attempt) FROM batches)"
# This has the first batch of each step.
_STEPS = f"""(SELECT rank, step, arg_min(fingerprint, place) AS fingerprint,
    arg_max(replicas, place) AS replicas FROM batches WHERE {_LAST} GROUP BY rank, step)"""


class _Sampled(NamedTuple):
    """One rank's sampled batches, in the last attempt that has any."""

    attempt: int
    replicas: str
    steps: int
    distinct: int


def _by_rank(record: Record) -> dict[int, _Sampled]:
    query = f"""SELECT rank, (SELECT max(attempt) FROM batches), arg_max(replicas, step), count(*),
        count(DISTINCT fingerprint) FROM {_STEPS} GROUP BY rank"""
    return {rank: _Sampled(*row) for rank, *row in record.select(BATCHES, query)}


def find(record: Record) -> Iterator[Finding]:
    if not (sampled := record.derived(_by_rank)):
        return
    attempt, attempts = sampled[min(sampled)].attempt, record.manifest.attempts
    found = [
        _same_on_ranks(record, sampled),
        _same_order(record, attempt)
        or _same_start(record, attempt)
        or _cycle(record, attempt, sampled),
        _divided_twice(record, attempt),
        _one_batch(sampled),
    ]
    for finding in filter(None, found):
        yield finding.of_attempt(attempt, len(attempts))


def _same_on_ranks(record: Record, sampled: dict[int, _Sampled]) -> Finding | None:
    if not (varied := [rank for rank, one in sampled.items() if one.distinct > 1]):
        return None
    query = f"""SELECT ranks, replicas, count(*), min(step) FROM (
            SELECT replicas, step, list_sort(list(rank)) AS ranks
            FROM {_STEPS} SEMI JOIN (SELECT unnest({varied}) AS rank) USING (rank)
            WHERE replicas != '' GROUP BY replicas, step, fingerprint HAVING count(*) > 1
        ) GROUP BY ranks, replicas HAVING count(*) >= {_LEAST_STEPS} ORDER BY ranks"""
    lasting = [
        (ranks, steps, first_step)
        for ranks, replicas, steps, first_step in record.select(BATCHES, query)
        if len(parse_ranks(replicas)) > 1
        and steps >= _NEARLY_ALL * min(sampled[rank].steps for rank in ranks)
    ]
    if not lasting:
        return None
    first, steps, first_step = lasting[0]
    more = (
        (f", and the same holds for {count(len(lasting) - 1, 'more set')} of ranks")
        if len(lasting) > 1
        else ""
    )
    return Finding(
        code="repeated_data",
        severity=WARNING,
        ranks=sorted({rank for ranks, *_ in lasting for rank in ranks}),
        step=first_step,
        summary=f"{name_ranks(first)} train on the same batches{more}.",
        evidence=[
            f"The model's inputs were equal on these ranks in {steps} of the"
            f" {sampled[first[0]].steps} steps that were compared, so only one of the ranks adds"
            " anything."
        ],
        advice="Give each rank its own part of the data, as DistributedSampler does.",
    )


def _first_batches(record: Record) -> dict[tuple[int, int], list[int]]:
    """Returns the fingerprints with which each epoch began, by its rank and number."""
    query = f"""SELECT rank, epoch, arg_min(fingerprint, place, {_LEAST_STEPS}) FROM batches
        WHERE {_LAST} AND epoch IS NOT NULL
        GROUP BY rank, epoch HAVING count(*) >= {_LEAST_STEPS}"""
    return {(rank, epoch): prints for rank, epoch, prints in record.select(BATCHES, query)}


def _last_epochs(record: Record, attempt: int) -> list[Typed[Epoch]]:
    """Returns the newest model's epochs, since the trials of a search may begin with equal data."""
    newest = max((model.step or 0 for model in record.typed(Model, attempt)), default=0)
    return [epoch for epoch in record.typed(Epoch, attempt) if (epoch.step or 0) >= newest]


def _same_order(record: Record, attempt: int) -> Finding | None:
    if not (epochs := [epoch for epoch in _last_epochs(record, attempt) if epoch.data.shuffles]):
        return None
    firsts = _first_batches(record)
    passes = collections.defaultdict(list)
    for epoch in epochs:
        for rank in epoch.ranks:
            # A script may fetch only the first batch or two, which is no epoch.
            if (rank, epoch.data.number) in firsts:
                passes[rank, epoch.data.site].append(epoch)
    repeats = {}
    for (rank, _), at_site in passes.items():
        for before, after in itertools.pairwise(at_site[-2:]):
            same_seed = (
                before.data.loader == after.data.loader
                and before.data.order == after.data.order != []
            )
            prints = [firsts[rank, epoch.data.number] for epoch in (before, after)]
            if same_seed or (prints[0] == prints[1] and len(set(prints[0])) > 1):
                repeats[rank] = before, after
    if not repeats:
        return None
    before, after = repeats[min(repeats)]
    cause = "The loader's random seed is the same in each epoch. Seed once, before the first epoch."
    if after.data.order:
        cause = "Call the sampler's `set_epoch(epoch)` before each epoch."
    return Finding(
        code="repeated_data",
        severity=WARNING,
        ranks=sorted(repeats),
        step=after.step,
        summary=f"a loader that shuffles gives {name_ranks(repeats)} the same order in each epoch.",
        evidence=[
            f"The epoch from step {after.step} repeats the one from step {before.step}"
            + (f", at {after.data.site}." if after.data.site else ".")
        ],
        advice=cause,
    )


def _same_start(record: Record, attempt: int) -> Finding | None:
    """Finds a loop that leaves its loader early each time, and so never gets to the rest."""
    query = f"""SELECT list(rank ORDER BY rank), site, max(passes), max(batches), min(length) FROM (
            SELECT rank, any_value(site) AS site, count(*) AS passes, max(batches) AS batches,
                min(length) AS length
            FROM passes WHERE attempt = {attempt} AND use = '{TRAINING}' GROUP BY rank, dataset
            HAVING count(*) >= {_LEAST_EPOCHS} AND bool_and(ending = '{LEFT}')
                AND max(batches) <= {_SMALL_PART} * min(length) AND count(DISTINCT loop) = 1
        ) GROUP BY site ORDER BY site"""
    for leaving, site, passes, batches, length in list(record.select(PASSES, query)):
        if ranks := sorted(_starting_alike(record, attempt, site).intersection(leaving)):
            return Finding(
                code="repeated_data",
                severity=WARNING,
                ranks=ranks,
                summary=f"every epoch of {name_ranks(ranks)} trains on the same first {batches:,}"
                f" of its loader's {length:,} batches, and the rest are never read.",
                evidence=[
                    f"{passes:,} passes began with equal batches and were left early"
                    + (f", at {site}." if site else ".")
                ],
                advice="Keep one iterator for all the short epochs, or shuffle the data. To train"
                " on a part on purpose, give the loader a `Subset`.",
            )
    return None


def _starting_alike(record: Record, attempt: int, site: str | None) -> set[int]:
    """Takes the latest epochs, since a model with no wrapper is first seen in its second step."""
    epochs = [
        e for e in _last_epochs(record, attempt) if e.data.site == site and not e.data.shuffles
    ]
    firsts, starts = _first_batches(record) if epochs else {}, collections.defaultdict(list)
    for epoch in sorted(epochs, key=lambda epoch: epoch.data.number):
        for rank in epoch.ranks:
            if len(set(prints := firsts.get((rank, epoch.data.number), []))) > 1:
                starts[rank].append(prints)
    return {
        rank for rank, seen in starts.items() if seen[-_LEAST_EPOCHS:] == seen[-1:] * _LEAST_EPOCHS
    }


def _divided_twice(record: Record, attempt: int) -> Finding | None:
    world_size = record.manifest.attempt(attempt).world_size
    epochs = [
        epoch
        for epoch in record.typed(Epoch, attempt)
        if len(epoch.data.divisions) > 1 and math.prod(epoch.data.divisions) > world_size
    ]
    if not epochs:
        return None
    first = epochs[0].data
    return Finding(
        code="repeated_data",
        severity=WARNING,
        ranks=sorted({rank for epoch in epochs for rank in epoch.ranks}),
        step=epochs[0].step,
        summary="the data is divided among the ranks twice, so an epoch has only"
        f" {world_size / math.prod(first.divisions):.0%} of it.",
        evidence=[
            f"A DistributedSampler gives each rank one of {first.divisions[-1]:,} parts, and"
            f" Accelerate divides that part by {first.divisions[0]:,} again"
            + (f", at {first.site}." if first.site else ".")
        ],
        advice="Give Accelerate or the Trainer a loader without a DistributedSampler.",
    )


def _cycle(record: Record, attempt: int, sampled: dict[int, _Sampled]) -> Finding | None:
    """Only a DataLoader's epochs say whether the data was meant to be shuffled."""
    repeating = [rank for rank, one in sampled.items() if 1 < one.distinct < one.steps]
    if not repeating or any(not epoch.data.shuffles for epoch in record.typed(Epoch, attempt)):
        return None
    query = f"""SELECT rank, map(list(step), list(fingerprint))
        FROM {_STEPS} SEMI JOIN (SELECT unnest({repeating}) AS rank) USING (rank) GROUP BY rank"""
    rows = record.select(BATCHES, query)
    if not (periods := {rank: period for rank, prints in rows if (period := _period(prints))}):
        return None
    return Finding(
        code="repeated_data",
        severity=NOTE,
        ranks=sorted(periods),
        summary=f"the batches of {name_ranks(periods)} come again in the same order, every"
        f" {periods[min(periods)]:,} steps.",
        advice="If they are meant to be shuffled, draw a new order for each epoch.",
    )


def _period(prints: dict[int, int]) -> int | None:
    first_seen: dict[int, int] = {}
    gaps = [step - first_seen.setdefault(prints[step], step) for step in sorted(prints)]
    period = math.gcd(*gaps)
    if period < 2 or sum(map(bool, gaps)) < _LEAST_STEPS:
        return None
    by_place: dict[int, int] = {}
    is_regular = all(
        by_place.setdefault(step % period, prints[step]) == prints[step] for step in prints
    )
    return period if is_regular else None


def _one_batch(sampled: dict[int, _Sampled]) -> Finding | None:
    constant = {rank: one.steps for rank, one in sampled.items() if one.distinct == 1}
    if not (ranks := sorted(r for r, steps in constant.items() if steps >= _LEAST_SAME_BATCH)):
        return None
    return Finding(
        code="repeated_data",
        severity=NOTE,
        ranks=ranks,
        summary=f"the model on {name_ranks(ranks)} got the same batch in every sampled step.",
        advice="If this is a benchmark, or a test that the model can overfit one batch, nothing is"
        " wrong.",
    )


def _data_parallel_groups(record: Record) -> facts.Lack | None:
    groups = [one.replicas for one in record.derived(_by_rank).values()]
    return facts.require(
        len(groups) < 2 or any(groups),
        "it is not known which ranks should get different data",
    )


def _compared(record: Record) -> str:
    sampled = record.derived(_by_rank)
    steps = count(max((one.steps for one in sampled.values()), default=0), "sampled step")
    if len(sampled) < 2:
        return f"no shuffled epoch repeated its order, in {steps}"
    return f"no two ranks had equal batches, in the same step or a few steps apart, in {steps}"


CHECK = Check(
    Stage.MODEL_QUALITY,
    find,
    {"repeated_data": Scope((facts.batches, _data_parallel_groups), _compared)},
)
