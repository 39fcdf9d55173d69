"""Links a diverging loss with its spikes and its overflow, and puts the cause first."""

from distlog.analysis.findings.finding import NOTE, OF_CAUSE, WARNING, Finding
from distlog.analysis.findings.learning.diverging import Divergence, divergences
from distlog.analysis.findings.learning.rise_causes import range_test, rate_jumps
from distlog.analysis.record import Record
from distlog.analysis.training.loss_rise import LEAST_STEPS
from distlog.analysis.training.metrics import losses
from distlog.events.tensors import Finiteness

_EFFECTS = ("loss_spike", "non_finite")


def mark_effects(record: Record, findings: list[Finding]) -> None:
    _add_rate_jumps(record, findings)
    _follow_divergences(record, findings)


def _add_rate_jumps(record: Record, findings: list[Finding]) -> None:
    """The loss may jump or overflow at once, with no lasting rise that `diverging` could see."""
    for finding in findings:
        if finding.code in _EFFECTS and finding.step and not _has_bad_inputs(record, finding):
            steps = finding.step - LEAST_STEPS, finding.step - 1
            for loss in losses(record, finding.attempt)[:1]:
                for jump in rate_jumps(record, loss, *steps):
                    finding.evidence.insert(0, f"Just before, {jump.clause}. {jump.evidence}")
                    finding.ranks, finding.advice = [], jump.advice
                if search := range_test(record, loss, finding.step):
                    finding.evidence.insert(0, search.evidence)
                    finding.ranks, finding.advice = [], search.advice
                    if finding.code == "loss_spike":
                        finding.severity = NOTE


def _follow_divergences(record: Record, findings: list[Finding]) -> None:
    """The rank on which a diverging loss jumps or overflows first is not at fault."""
    for cause in [f for f in findings if (f.code, f.severity) == ("diverging", WARNING)]:
        divergence = next(
            one
            for one in record.derived(divergences)
            if (one.loss.attempt, one.rise.step) == (cause.attempt, cause.step)
        )
        for finding in [f for f in findings if f.attempt == cause.attempt]:
            if finding.code == "loss_spike" and _is_its_start(finding, divergence):
                cause.evidence[-1] = f"The rise began with the loss_spike at step {finding.step}."
                findings.remove(finding)
                findings.insert(findings.index(cause), finding)
            elif _is_effect(record, finding, divergence):
                told = cause.summary.removeprefix(f"In attempt {cause.attempt}, ")
                finding.evidence = [f"{OF_CAUSE} {told}"]
                finding.ranks, finding.advice = cause.ranks, cause.advice


def _is_its_start(spike: Finding, divergence: Divergence) -> bool:
    """Says whether one rank's spike began the rise, as a single bad batch can."""
    is_at_start = abs((spike.step or 0) - divergence.rise.step) <= 1
    return is_at_start and bool(spike.ranks) and not divergence.causes


def _is_effect(record: Record, finding: Finding, divergence: Divergence) -> bool:
    is_later = finding.step is not None and finding.step >= divergence.rise.step
    return finding.code in _EFFECTS and is_later and not _has_bad_inputs(record, finding)


def _has_bad_inputs(record: Record, finding: Finding) -> bool:
    events = record.typed(Finiteness, finding.attempt)
    return any(event.data.inputs and event.step == finding.step for event in events)
