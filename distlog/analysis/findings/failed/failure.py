"""Picks the cause of each failed attempt, and folds its victims into one line."""

from collections.abc import Iterator

from distlog.analysis.collectives import reading
from distlog.analysis.failures import endings
from distlog.analysis.failures.endings import Outcome
from distlog.analysis.findings import facts
from distlog.analysis.findings.check import Check, Scope, Stage
from distlog.analysis.findings.failed import crash, hang, killed, launch, no_plan
from distlog.analysis.findings.failed.restarts import in_its_attempt
from distlog.analysis.findings.finding import ERROR, NOTE, Finding
from distlog.analysis.findings.setup import bad_lengths, feature_types, model_mismatch
from distlog.analysis.record import Record
from distlog.events.job import DEAD_THREAD_STEPS
from distlog.events.ranks import name_ranks


def find(record: Record) -> Iterator[Finding]:
    for outcome in record.derived(endings.by_attempt):
        at_fault = _found_by_comparing(record, outcome.attempt.number)
        for finding in _of_attempt(record, outcome):
            if at_fault is not None and finding.severity == ERROR:
                _make_an_effect(finding, at_fault)
            yield in_its_attempt(finding, record, outcome.attempt.number)


def verdicts(record: Record) -> list[Finding]:
    return list(find(record))


def _found_by_comparing(record: Record, attempt: int) -> list[int] | None:
    """Returns the ranks of a finding that stands before the failure and is its cause."""
    for by_attempt in (model_mismatch.by_attempt, feature_types.by_attempt, bad_lengths.by_attempt):
        if finding := record.derived(by_attempt).get(attempt):
            return finding.ranks
    difference = record.derived(reading.differences).get(attempt)
    return difference.ranks if difference else None


def _make_an_effect(finding: Finding, at_fault: list[int]) -> None:
    """Blames only the ranks at fault, since the rank that fails is often a victim."""
    if finding.code == "hang":
        finding.ranks = at_fault
    elif finding.ranks:
        finding.ranks = [rank for rank in finding.ranks if rank in at_fault]
        finding.advice = "Fix the finding above first, since it most likely caused this failure."


def _of_attempt(record: Record, outcome: Outcome) -> Iterator[Finding]:
    if outcome.launch_failure:
        yield launch.finding(outcome.launch_failure, outcome.attempt.launcher)
        return
    # They are ordered by step first, since the hosts' clocks may disagree.
    timed = [
        *crash.exceptions(record, outcome),
        *crash.exits(record, outcome),
        *killed.ranks(record, outcome),
    ]
    timed.sort(key=lambda pair: (-1 if pair[1].step is None else pair[1].step, pair[0]))
    causes = [no_plan.instead_of(record, outcome, finding) for _, finding in timed]
    hung = None if causes else hang.at_the_end(record, outcome)
    if not hung and (ran_out := hang.out_of_data(record, outcome)):
        causes.insert(0, ran_out)  # before the abort that it ended in
    threads = list(crash.in_threads(outcome))
    for thread in threads:
        steps_later = (causes[0].step or 0) - (thread.step or 0) if causes else 0
        failed_by_itself = outcome.failed and not outcome.stop_signal
        if (hung or failed_by_itself) and 0 <= steps_later <= DEAD_THREAD_STEPS:
            thread.severity = ERROR
    causes = [t for t in threads if t.severity == ERROR] + causes + ([hung] if hung else [])
    if not causes and not outcome.stop_signal:
        causes = list(crash.of_lost_peers(record, outcome))
        is_last = outcome is record.derived(endings.by_attempt)[-1]
        if not causes and is_last and not record.is_running:
            stopped = [killed.by_launcher(outcome)] if outcome.failed else []
            causes = stopped or list(killed.with_launcher(outcome))
    if causes and causes[0].code != "hang" and causes[0].ranks:
        blamed = {rank for cause in causes for rank in cause.ranks}
        causes[0].evidence += _victims(outcome, blamed)
    yield from causes
    if outcome.stop_signal:
        stacks = [] if causes else hang.last_stacks(outcome)
        yield killed.from_outside(outcome, NOTE if causes else ERROR, stacks)
    yield from (thread for thread in threads if thread.severity != ERROR)
    yield from no_plan.survived(record, outcome, causes)
    yield from hang.pauses(record, outcome, hung is not None or outcome.failed)


def _victims(outcome: Outcome, blamed: set[int]) -> list[str]:
    others = [ending for ending in outcome.ranks.values() if ending.rank not in blamed]
    fates = {
        "lost a peer": [e.rank for e in others if e.trouble == "lost"],
        "timed out waiting": [e.rank for e in others if e.trouble == "timeout"],
        "stopped by the launcher": [
            e.rank for e in others if e.stopped_by_launcher and not e.trouble
        ],
    }
    told = [f"{name_ranks(ranks)} ({fate})" for fate, ranks in fates.items() if ranks]
    return [f"Victims: {', '.join(told)}."] if told else []


CHECK = Check(
    Stage.FAILURE,
    find,
    {
        "crash": Scope(
            (facts.exceptions, facts.endings), "no rank raised an error or exited with one"
        ),
        "killed": Scope(
            (facts.endings,), "no rank was killed by a signal, unless the job had already failed"
        ),
        "hang": Scope((facts.stack_samples, facts.endings), "no rank stopped making progress"),
        "no_plan": Scope((facts.planner_calls,), "the planner found a plan"),
    },
)
