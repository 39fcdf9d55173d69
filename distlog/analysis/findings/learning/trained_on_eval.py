"""trained_on_eval: a pipeline trained on batches that it had fetched for an evaluation."""

from collections.abc import Iterator

from distlog.analysis.findings import facts
from distlog.analysis.findings.check import Check, Scope, Stage
from distlog.analysis.findings.finding import WARNING, Finding
from distlog.analysis.record import Record
from distlog.analysis.wording import at_step, count
from distlog.events.passes import Handover
from distlog.events.ranks import name_ranks
from distlog.events.training import Pipeline


def find(record: Record) -> Iterator[Finding]:
    if not (leaks := [turn for turn in record.typed(Handover) if turn.data.leaked]):
        return
    attempt = max(turn.attempt for turn in leaks)
    leaks = [turn for turn in leaks if turn.attempt == attempt]
    first = min(leaks, key=lambda turn: turn.data.turns)
    last = max(leaks, key=lambda turn: (turn.data.turns, turn.data.leaked))
    ranks = sorted({rank for turn in leaks for rank in turn.ranks})
    batches = count(last.data.leaked, "batch")
    where = f" ({first.data.site})" if first.data.site else ""
    yield Finding(
        code="trained_on_eval",
        severity=WARNING,
        ranks=ranks,
        step=first.step,
        summary=f"{name_ranks(ranks)} trained on batches that were fetched for an evaluation, first"
        f" {at_step(first.step)}.",
        evidence=[
            "When training went on, the pipeline still held the batches that it had fetched ahead"
            f" for the evaluation{where}.",
            f"Each rank trained on {batches} of that kind, after"
            f" {count(last.data.turns, 'evaluation')}. Later evaluations on that data look better"
            " than they should.",
        ],
        advice="Shorten the evaluation's iterator, as with `itertools.islice`, and call"
        " `progress()` until it raises StopIteration. Or evaluate with a pipeline of its own.",
    ).of_attempt(attempt, len(record.manifest.attempts))


def _turns(record: Record) -> facts.Lack | None:
    needed = ("torchrec.pipeline", "torchrec.feeding")
    if lack := facts.attached(record, *needed) or facts.applies(
        record, record.typed(Pipeline), "the job has no TorchRec pipeline, which fetches ahead"
    ):
        return lack
    if not record.typed(Handover) and not facts.is_attached(record, "torchrec.feeding"):
        return facts.Lack("the batches that the pipeline held were not recorded")
    return facts.applies(
        record, record.typed(Handover), "no pipeline went from evaluation to training"
    ) or facts.require(
        not any(turn.data.untraced for turn in record.typed(Handover)),
        "a pipeline trained on batches that it fetched while evaluating, and no DataLoader shows"
        " which data they were",
    )


def _compared(record: Record) -> str:
    turns = max(turn.data.turns for turn in record.typed(Handover))
    return f"the pipeline held no evaluation batch after {count(turns, 'evaluation')}"


CHECK = Check(Stage.MODEL_QUALITY, find, {"trained_on_eval": Scope((_turns,), _compared)})
