"""empty_epoch: a training pass over data that has batches made no step."""

import collections
from collections.abc import Iterator

from distlog.analysis.findings import facts
from distlog.analysis.findings.check import Check, Scope, Stage
from distlog.analysis.findings.finding import WARNING, Finding
from distlog.analysis.record import Record
from distlog.analysis.training.passes import PASSES
from distlog.analysis.wording import count
from distlog.events.passes import EVALUATION, EXHAUSTED, TRAINING, IdleStop, LoaderPass
from distlog.events.ranks import name_ranks
from distlog.events.training import Pipeline
from distlog.merge.rows import Typed

# A loop may ask an iterator once more to learn that it has ended, and may evaluate once on its
# training data. It does neither twice in a row.
_LEAST_REPEATS = 2
_NEW_ITERATOR = "Call `iter(loader)` again for each epoch."


def find(record: Record) -> Iterator[Finding]:
    attempts = record.manifest.attempts
    for attempt in reversed(attempts):
        for finder in (_of_loaders, _of_pipelines, _only_evaluated):
            if finding := finder(record, attempt.number):
                yield finding.of_attempt(attempt.number, len(attempts))
                return


def _of_loaders(record: Record, attempt: int) -> Finding | None:
    """A loader that feeds training again later was only waiting for new data.

    One that has fed several passes can be read again, so one empty pass is the end of its data.
    """
    query = f"""WITH empty AS (
            SELECT rank, dataset, min(serial) AS serial, min(step) AS step,
                max(number) - min(number) + 1 AS passes, bool_and(is_reused) AS is_reused,
                arg_min(trained_before, serial) AS before, arg_min(site, serial) AS site
            FROM (SELECT *, count(*) FILTER (use = '{TRAINING}') OVER (PARTITION BY rank, dataset)
                AS trained_passes FROM passes WHERE attempt = {attempt})
            WHERE ending = '{EXHAUSTED}' AND batches = 0
                AND trained_before > 0 AND NOT no_grad AND length IS DISTINCT FROM 0
            GROUP BY rank, dataset, loop
            HAVING (NOT bool_and(is_reused) AND (count(*) > 1 OR max(trained_passes) = 1))
                OR count(*) - count(DISTINCT step) + 1 >= {_LEAST_REPEATS}
        ) SELECT list(DISTINCT rank), step, max(passes), bool_and(is_reused), max(before), site
        FROM empty WHERE NOT EXISTS (
            FROM passes AS later WHERE later.attempt = {attempt} AND later.rank = empty.rank
                AND later.dataset = empty.dataset AND later.serial > empty.serial
                AND (later.batches > 0 OR later.ending IS NULL))
        GROUP BY step, site ORDER BY step, site"""
    if not (rows := list(record.select(PASSES, query))):
        return None
    _, step, passes, is_reused, before, site = rows[0]
    cause = "The loader delivered no batch"
    advice = (
        "The dataset or its sampler can be read only once, like a generator, or it keeps its"
        " position. Make its `__iter__` start from the beginning."
    )
    if is_reused:
        cause, advice = "The loop went over an iterator that had already ended", _NEW_ITERATOR
    evidence = f"{cause}{_at(site)}. The last pass that trained had {count(before, 'batch')}."
    return _finding({rank for row in rows for rank in row[0]}, step, passes, evidence, advice)


def _of_pipelines(record: Record, attempt: int) -> Finding | None:
    by_rank = collections.defaultdict(list)
    for stop in record.typed(IdleStop, attempt):
        for rank in stop.ranks:
            by_rank[rank].append(stop)
    empty = {rank: found for rank, stops in by_rank.items() if (found := _empty_stops(stops))}
    if not empty:
        return None
    stops = sorted(empty[min(empty)], key=lambda stop: stop.data.number)
    first = stops[0].data
    what, advice = "since its iterator had no batch", _NEW_ITERATOR
    if first.is_unread:
        what = "without asking its new iterator for a batch"
        advice = (
            "The pipeline remembers that its data has ended. Call its `reset()` before each"
            " epoch, or build a new pipeline if it has none."
        )
    if first.is_persistent:
        advice += " With persistent workers, `iter(loader)` is the same object in every epoch."
    evidence = f"{first.pipeline} raised StopIteration at once{_at(first.site)}, {what}."
    passes = stops[-1].data.number - first.number + 1
    return _finding(set(empty), stops[0].step, passes, evidence, advice)


def _empty_stops(stops: list[Typed[IdleStop]]) -> list[Typed[IdleStop]]:
    if unread := [stop for stop in stops if stop.data.is_unread]:
        return unread
    is_polling = any(stop.data.has_recovered for stop in stops)
    return stops if len(stops) >= _LEAST_REPEATS and not is_polling else []


def _only_evaluated(record: Record, attempt: int) -> Finding | None:
    """A pipeline trains only while its model is in training mode, and says nothing otherwise."""
    if not record.typed(Pipeline, attempt):
        return None
    query = f"""SELECT list(rank), min(step), max(passes), any_value(site) FROM (
            SELECT rank, min(step) FILTER (is_idle) AS step, any_value(site) AS site,
                max(number) - min(number) FILTER (is_idle) + 1 AS passes
            FROM (SELECT *, use = '{EVALUATION}' AND NOT no_grad AND ending = '{EXHAUSTED}'
                AS is_idle FROM passes WHERE attempt = {attempt})
            GROUP BY rank, loop, dataset
            HAVING count(*) FILTER (is_idle) >= {_LEAST_REPEATS}
                AND max(number) FILTER (use = '{TRAINING}') < min(number) FILTER (is_idle)
        ) HAVING count(*) > 0"""
    for ranks, step, passes, site in record.select(PASSES, query):
        evidence = (
            f"The loop that had trained{_at(site)} went on to call the model on the same data, with"
            " gradients on and no backward pass."
        )
        advice = "A pipeline trains only in training mode. Call `model.train()` after evaluating."
        return _finding(set(ranks), step, passes, evidence, advice)
    return None


def _finding(ranks: set[int], step: int | None, passes: int, evidence: str, advice: str) -> Finding:
    what = "a training pass" if passes == 1 else f"{passes:,} training passes"
    return Finding(
        code="empty_epoch",
        severity=WARNING,
        ranks=sorted(ranks),
        step=step,
        summary=f"{what} on {name_ranks(ranks)} ended without making a step. Step {step or 0:,}"
        " would have been next.",
        evidence=[evidence],
        advice=advice,
    )


def _at(site: str | None) -> str:
    return f" ({site})" if site else ""


def _training_passes(record: Record) -> int:
    query = f"""SELECT count(*) AS passes FROM passes WHERE use = '{TRAINING}'
        GROUP BY rank ORDER BY passes DESC LIMIT 1"""
    return record.number(PASSES, query)


def _passes(record: Record) -> facts.Lack | None:
    needed = ("torch.loaders", "torch.passes", "torchrec.pipeline", "torchrec.feeding")
    if lack := facts.attached(record, *needed):
        return lack
    has_pipeline = record.typed(Pipeline) and facts.is_attached(record, "torchrec.feeding")
    if has_pipeline or record.derived(_training_passes):
        return None
    if not facts.is_attached(record, "torch.passes"):
        return facts.Lack("no pass over a loader was recorded")
    if LoaderPass.kind in record.kinds:
        return facts.Lack("no training pass over a DataLoader has ended")
    return facts.applies(record, False, "the job read no DataLoader")


def _compared(record: Record) -> str:
    if passes := record.derived(_training_passes):
        return f"no pass over the training data was empty, in {count(passes, 'recorded epoch')}"
    return "the pipeline made steps with each iterator that it was given"


CHECK = Check(Stage.MODEL_QUALITY, find, {"empty_epoch": Scope((_passes,), _compared)})
