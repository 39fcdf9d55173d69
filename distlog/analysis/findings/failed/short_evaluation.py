"""Adds the ranks' batch counts to a failure that came when some finished an evaluation early."""

from distlog.analysis.findings.failed.collective_mismatch import BOTH_ARE_NAMED
from distlog.analysis.findings.finding import ERROR, Finding
from distlog.analysis.record import Record
from distlog.analysis.training.passes import ShortEvaluation, short_evaluation
from distlog.analysis.wording import count
from distlog.events.ranks import name_ranks

_NEAR_STEPS = 2  # the ranks that left may have begun the next step
_ADVICE = (
    "Give every rank the same number of evaluation batches, as DistributedSampler does, or do not"
    " call a collective for each batch."
)


def add_batch_counts(record: Record, findings: list[Finding]) -> None:
    causes = {finding.attempt: finding for finding in findings[::-1] if finding.severity == ERROR}
    exit_codes = {one.number: one.exit_codes for one in record.manifest.attempts}
    for attempt, cause in causes.items():
        has_left = {exit_codes[attempt].get(rank) for rank in cause.ranks} == {0}
        is_of_calls = cause.code in ("collective_mismatch", "hang") or has_left
        if is_of_calls and (short := short_evaluation(record, attempt)):
            _explain(cause, short, [finding for finding in findings if finding.attempt == attempt])


def _explain(cause: Finding, short: ShortEvaluation, findings: list[Finding]) -> None:
    is_elsewhere = abs((cause.step or 0) - short.step) > _NEAR_STEPS
    # A rank that is stuck in its evaluation by itself has not finished it either.
    is_stuck_alone = cause.code != "collective_mismatch" and not set(cause.ranks) <= set(
        short.ranks
    )
    if is_elsewhere or is_stuck_alone:
        return
    theirs = "had not finished"
    if short.others_length:
        theirs = f"had {short.others_length:,}"
    elif short.others_fetched:
        theirs = f"had {short.others_fetched:,} or more"
    batches = count(short.batches, "batch")
    cause.evidence.insert(
        0,
        f"The evaluation of {name_ranks(short.ranks)} ended after {batches}, while"
        f" {name_ranks(short.others)} {theirs}" + (f" ({short.site})." if short.site else "."),
    )
    if not (short.others_length or short.others_fetched):
        cause.advice = f"{_ADVICE} If the ranks already have equal numbers: {cause.advice}"
        return
    cause.evidence = [line for line in cause.evidence if line != BOTH_ARE_NAMED]
    cause.ranks, cause.advice = short.ranks, _ADVICE
    for effect in findings:
        if effect is not cause and effect.code == "hang" and effect.severity == ERROR:
            effect.ranks = short.ranks
        elif effect is not cause and effect.code in ("crash", "killed"):
            effect.ranks = [rank for rank in effect.ranks if rank in short.ranks]
