"""Clears the ranks of findings that a collective_mismatch caused, since they are only victims."""

from distlog.analysis.findings.finding import Finding

# Calls that do not belong together mix their values, which can spoil any rank's gradients.
_OF_MIXED_VALUES = ("replica_drift", "loss_spike", "non_finite")


def spare_victims(findings: list[Finding]) -> None:
    mismatches = {f.attempt: f.step or 0 for f in findings if f.code == "collective_mismatch"}
    for finding in findings:
        since = mismatches.get(finding.attempt)
        if finding.code in _OF_MIXED_VALUES and since is not None and (finding.step or 0) > since:
            finding.ranks = []
            finding.advice = "Fix the collective_mismatch first, since it came before this finding."
