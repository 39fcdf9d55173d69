"""One module per family of findings. Each has a `find(record)`."""

from distlog.analysis.findings import (
    constraints,
    evicting,
    failure,
    features,
    ids,
    incomplete,
    lookups,
    memory,
    non_finite,
    not_pipelined,
    plan_mismatch,
    straggler,
    topology,
)
from distlog.analysis.findings.finding import SEVERITIES, Finding
from distlog.analysis.record import Record

# Causes stand before their effects, and the order decides among findings of one severity.
_FAMILIES = (
    plan_mismatch,
    failure,
    features,
    ids,
    non_finite,
    evicting,
    constraints,
    topology,
    memory,
    lookups,
    not_pipelined,
    straggler,
    incomplete,
)


def diagnose(record: Record) -> list[Finding]:
    """The root cause first."""
    found = [finding for family in _FAMILIES for finding in family.find(record)]
    findings = [f for at, f in enumerate(found) if f not in found[:at]]  # two models, one mistake
    return sorted(findings, key=lambda finding: SEVERITIES.index(finding.severity))
