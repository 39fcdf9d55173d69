"""Lowers an error to a warning if the job was restarted and then went on."""

from msgspec.structs import replace

from distlog.analysis.failures import endings
from distlog.analysis.findings.finding import ERROR, WARNING, Finding
from distlog.analysis.record import Record

_WENT_ON = "restarted the job, and it went on."


def in_its_attempt(finding: Finding, record: Record, number: int) -> Finding:
    """Names the finding's attempt, and makes it a warning if a restart recovered from it."""
    attempts = {attempt.number: attempt for attempt in record.manifest.attempts}
    has_recovered = endings.status(record) in ("succeeded", "running") and number != max(attempts)
    if has_recovered and finding.severity == ERROR:
        who = _who_restarted(record, number)
        evidence = [*finding.evidence, f"{who} {_WENT_ON}"]
        finding = replace(finding, severity=WARNING, evidence=evidence)
    return finding.of_attempt(number, len(attempts))


def was_an_error(finding: Finding) -> bool:
    """Says whether the finding is an error, or was one until a restart got over it."""
    return finding.severity == ERROR or any(item.endswith(_WENT_ON) for item in finding.evidence)


def _who_restarted(record: Record, number: int) -> str:
    outcomes = record.derived(endings.by_attempt)
    ended, following = [outcome for outcome in outcomes if outcome.attempt.number >= number][:2]
    if ended.slurm and following.slurm and following.slurm.restarts > ended.slurm.restarts:
        return "Slurm"
    attempt = ended.attempt
    return attempt.launcher if attempt.launcher_abilities.restarts_ranks else "The script"
