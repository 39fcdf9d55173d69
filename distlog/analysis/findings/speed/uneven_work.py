"""uneven_work: each step waits for whichever rank has most to do."""

from collections.abc import Iterator
from typing import NamedTuple

from distlog.analysis.findings import facts
from distlog.analysis.findings.check import Check, Scope, Stage
from distlog.analysis.findings.finding import WARNING, Finding
from distlog.analysis.findings.speed import busy_host
from distlog.analysis.record import Record
from distlog.analysis.timing import evening, lost_time
from distlog.analysis.timing.evening import CPU_WAIT, INPUTS, STAGE
from distlog.analysis.timing.lost_time import Cause, LostTime
from distlog.analysis.timing.wording import span
from distlog.analysis.wording import count, listing
from distlog.events.ranks import name_ranks
from distlog.events.timing import COLLECTING, PRUNING


class _Loss(NamedTuple):
    share: float  # of the step
    step_ms: float
    total_ms: float


# A loss of any of these sizes is worth a warning. A tiny model's short job loses too little.
_WORTH_A_WARNING = (
    _Loss(share=0.2, step_ms=15, total_ms=1000),
    _Loss(share=0.1, step_ms=15, total_ms=10_000),
    _Loss(share=0.1, step_ms=1, total_ms=120_000),
)
_WORTH_A_NOTE = _Loss(share=0.2, step_ms=1, total_ms=10_000)  # for waits for a CPU
_LEAST_STEPS = 6  # that were timed on all ranks, and that had a pause
# The other causes have findings of their own, or are unknown.
_ADVICE = {
    COLLECTING: "Make all ranks collect garbage in the same step: call gc.disable(), and"
    " gc.collect() every few hundred steps. gc.freeze() after the set-up makes each collection"
    " shorter.",
    INPUTS: "Give the ranks equal work in each step: batch samples of similar length together, or"
    " pack sequences so that the sum of their squared lengths is even.",
    STAGE: "Move layers from that stage to the lighter ones. The last stage also computes the"
    " output layer and the loss, so it needs fewer layers.",
    PRUNING: "Spread the pruned tables evenly over the ranks, or raise ITEP's pruning_interval.",
}


def find(record: Record) -> Iterator[Finding]:
    if not (lost := record.derived(lost_time.of_last_attempt)):
        return
    cpu_wait_ms = lost.lost_ms(CPU_WAIT)
    if len(lost.timed) >= _LEAST_STEPS:
        for cause in lost.causes:
            if cause.cause in _ADVICE and _is_worth_a_warning(lost, cause, cpu_wait_ms):
                yield _finding(record, lost, cause)
    if _reaches(_WORTH_A_NOTE, cpu_wait_ms, lost.step_ms, lost.steps):
        yield from busy_host.notes(record)


def _reaches(least: _Loss, lost_ms: float, step_ms: float, steps: int) -> bool:
    is_much = lost_ms >= max(least.step_ms, least.share * step_ms)
    return is_much and lost_ms * steps >= least.total_ms


def _is_worth_a_warning(lost: LostTime, cause: Cause, cpu_wait_ms: float) -> bool:
    """Only the waiting counts, so pauses that all ranks make at once do not."""
    uneven_ms, step_ms = cause.lost_ms, lost.step_ms - cpu_wait_ms
    if pauses := lost.pauses.get(cause.cause):
        if pauses.steps < _LEAST_STEPS:
            return False
        uneven_ms -= pauses.mean_ms
    return any(_reaches(least, uneven_ms, step_ms, lost.steps) for least in _WORTH_A_WARNING)


def _finding(record: Record, lost: LostTime, cause: Cause) -> Finding:
    attempt = record.manifest.attempts[-1].number
    is_in_turn = cause.cause != STAGE and len(cause.ranks) != 1
    who = "whichever rank" if is_in_turn else f"{name_ranks(cause.ranks)}, which"
    if cause.cause == STAGE:
        stages = evening.stages(record, attempt)
        heavier = listing(map(str, sorted({stages[rank] for rank in cause.ranks})))
        reason = f"stage {heavier} of the pipeline, on {name_ranks(cause.ranks)}, which is heavier"
    elif cause.cause == INPUTS:
        reason = f"{who} has the longest inputs"
    else:
        reason = f"{who} {'is collecting garbage' if cause.cause == COLLECTING else 'is pruning'}"
    others = [one for one in lost.causes if one is not cause][:3]
    evidence = [
        _evidence(lost, cause),
        f"The waits have cost {span(cause.lost_ms * lost.steps)} in {count(lost.steps, 'step')}.",
    ]
    if others:
        shares = (f"{lost_time.NAMES[one.cause]} {one.share_of_step:.0%}" for one in others)
        evidence.append(f"Other lost time: {'; '.join(shares)}.")
    return Finding(
        code="uneven_work",
        severity=WARNING,
        ranks=[] if is_in_turn else cause.ranks,
        attempt=attempt,
        summary=f"the steps wait for {reason}. This wait costs {cause.share_of_step:.0%} of the"
        f" {span(lost.step_ms)} step, which would take {span(cause.step_without_ms)} without it.",
        evidence=evidence,
        advice=_ADVICE[cause.cause],
    )


def _evidence(lost: LostTime, cause: Cause) -> str:
    first, steps = lost.timed[0], count(len(lost.timed), "timed step")
    if cause.cause == STAGE:
        return (
            f"In {steps}, that stage worked {span(cause.lost_ms)} a step longer than the average"
            " stage, not counting waits."
        )
    if cause.cause != INPUTS:
        return (
            f"On average a rank pauses for only {span(lost.pauses[cause.cause].mean_ms)} of a step,"
            " but it also waits while the other ranks pause."
        )
    if first.size_correlation is not None:
        return (
            f"In {steps}, a rank's work grew with the size of its inputs (correlation"
            f" {first.size_correlation:.2f})."
        )
    return (
        f"In {steps}, a rank's forward and backward passes grew together (correlation"
        f" {first.passes_correlation:.2f}), each time for a single step. So the work depends on"
        " what is in the batch, as with packed sequences of uneven length."
    )


def _work_of_all_ranks(record: Record) -> facts.Lack | None:
    needed = ("torch.ledger.calls", "torch.ledger.native", "torch.backward", "process.garbage")
    if lack := facts.attached(record, *needed):
        return lack
    lost = record.derived(lost_time.of_last_attempt)
    timed = lost.timed if lost else []
    return facts.require(
        len(timed) >= _LEAST_STEPS and any(one.longest_wait_ms for one in timed),
        f"the ranks' work and waits were not timed in {_LEAST_STEPS} common steps",
    )


def _compared(record: Record) -> str:
    lost = record.derived(lost_time.of_last_attempt)
    steps = count(len(lost.timed) if lost else 0, "timed step")
    return (
        "little time was lost to a heavier pipeline stage, longer inputs or ranks that pause in"
        f" turn, in {steps}"
    )


CHECK = Check(
    Stage.SPEED, find, {"uneven_work": Scope((facts.several_ranks, _work_of_all_ranks), _compared)}
)
