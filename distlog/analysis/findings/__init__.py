"""Each folder answers one question of the user's. A module's `CHECK` is found without a list."""

import collections
import functools
import importlib
import pkgutil
from collections.abc import Iterable
from pathlib import Path

import msgspec

from distlog.analysis.findings.check import CannotTell, Check, Scope, Stage
from distlog.analysis.findings.facts import whole_record
from distlog.analysis.findings.failed import hardware_fault, restart_advice
from distlog.analysis.findings.failed.driver_notes import add_driver_notes
from distlog.analysis.findings.failed.effects import spare_victims
from distlog.analysis.findings.failed.resuming import add_checkpoints
from distlog.analysis.findings.failed.short_evaluation import add_batch_counts
from distlog.analysis.findings.finding import ERROR, SEVERITIES, WARNING, Finding
from distlog.analysis.findings.learning import rise_effects
from distlog.analysis.findings.planning.checkpoint_advice import mind_checkpoints
from distlog.analysis.record import Record
from distlog.analysis.timing.checkpoints import origins
from distlog.analysis.wording import listing
from distlog.merge.excerpt import Extent
from distlog.merge.merged import takes_long
from distlog.merge.spools import Spools
from distlog.store import layout
from distlog.store.layout import RunError

FOUND, CLEAR, UNKNOWN = "found", "clear", "unknown"
_INSIDE = "Inside distlog,"
_NOT_MERGED = "the long log is not merged yet; `distlog merge` does that"


class Checked(msgspec.Struct):
    code: str
    outcome: str
    reason: str = ""  # why it is unknown, or why there was nothing to look at
    compared: str = ""  # what a clear check looked at


class Diagnosis(msgspec.Struct):
    findings: list[Finding]  # the root cause first
    checked: list[Checked]
    restart: restart_advice.Restart | None = None  # only where the run has failed


@functools.cache
def all_checks() -> list[Check]:
    names = [found.name for found in pkgutil.walk_packages(__path__, f"{__name__}.")]
    modules = map(importlib.import_module, sorted(names, key=lambda name: name.split(".")[-1]))
    return sorted((m.CHECK for m in modules if hasattr(m, "CHECK")), key=lambda check: check.stage)


def unchecked_text(checked: list[Checked]) -> str:
    """Completes "No findings", which alone would promise too much if a check could not be made."""
    codes = [check.code for check in checked if check.outcome == UNKNOWN]
    return f", but {listing(codes)} could not be checked" if codes else ""


def diagnose(record: Record) -> list[Finding]:
    return record.derived(examine).findings


def quick_diagnosis(spools: Spools) -> Diagnosis | None:
    """Says why a job failed, without waiting for its long log to be merged.

    It returns None where the merge is quick or done, and where no error shows without it.
    """
    if not takes_long(spools):
        return None
    diagnosis = examine(Record(spools, Extent.ENDS), last_stage=Stage.FAILURE)
    return diagnosis if any(finding.severity == ERROR for finding in diagnosis.findings) else None


def examine(record: Record, last_stage: Stage = Stage.RECORD) -> Diagnosis:
    if last_stage == Stage.RECORD and record.kept.is_kept and not record.is_running:
        diagnosis = _kept_checks(record)
    else:
        diagnosis = _run_checks(record, last_stage)
    # What follows looks at checkpoints and at other runs, so it is never kept.
    findings = diagnosis.findings
    for subject, add in (
        ("NCCL's warnings", add_driver_notes),
        ("its evaluations", add_batch_counts),
        ("its checkpoints", add_checkpoints),
        ("whether its checkpoints load under the advice", mind_checkpoints),
    ):
        try:
            add(record, findings)
        except Exception as error:
            findings.append(_not_checked([subject], _failure_text(error)))
    try:
        diagnosis.restart = restart_advice.advise(record, findings, _failures_of)
    except Exception as error:
        findings.append(_not_checked(["whether a restart helps"], _failure_text(error)))
    return diagnosis


def _kept_checks(record: Record) -> Diagnosis:
    """A check that failed may have lacked memory or disk, so it is tried again next time."""

    def is_sound(diagnosis: Diagnosis) -> bool:
        evidence = (text for finding in diagnosis.findings for text in finding.evidence)
        return not any(text.startswith(_INSIDE) for text in evidence)

    check = functools.partial(_run_checks, record, Stage.RECORD)
    try:
        runs = _runs_that_saved(record), _older_runs(record)
        also_from = record.other_files(), record.derived(origins), runs
    except Exception:  # the checks that need the origins report it
        return check()
    return record.kept.value("diagnosis", Diagnosis, check, also_from, is_sound)


def _runs_that_saved(record: Record) -> list[tuple[str, bool]]:
    """A resume is compared with such a run, which may have grown or been merged since."""
    paths = {Path(one.run_path) for one in record.derived(origins).values() if one.run_path}
    others = map(Spools, sorted(paths - {record.path}))
    return [(spools.fingerprint, takes_long(spools)) for spools in others]


def _older_runs(record: Record) -> list[str]:
    """The run that saved may have resumed one of these, which may have come or gone since."""
    names = layout.run_ids_in(record.path.absolute().parent) if record.derived(origins) else []
    return sorted(name for name in names if name < record.path.name)


def _failures_of(record: Record) -> list[Finding]:
    return _run_checks(record, Stage.FAILURE).findings


def _run_checks(record: Record, last_stage: Stage) -> Diagnosis:
    findings: list[Finding] = []
    by_code = collections.defaultdict(list)  # several checks may look for one code
    for check in all_checks():
        for checked in _run_check(record, check, last_stage, findings):
            by_code[checked.code].append(checked)
    if last_stage >= Stage.MODEL_QUALITY:
        try:
            rise_effects.mark_effects(record, findings)
        except Exception as error:
            findings.append(_not_checked(["what made the loss rise"], _failure_text(error)))
    spare_victims(findings)
    hardware_fault.mark_effects(findings)
    findings.sort(key=lambda f: (SEVERITIES.index(f.severity), f.code == "incomplete"))
    found = {finding.code for finding in findings}
    outcomes = [Checked(c, FOUND) if c in found else _joined(by_code[c]) for c in by_code]
    return Diagnosis(findings, outcomes)


def _run_check(
    record: Record, check: Check, last_stage: Stage, findings: list[Finding]
) -> list[Checked]:
    """Adds to `findings`, and says for each code what it would mean that none was found."""
    reason = _NOT_MERGED
    try:
        if check.stage <= last_stage:
            for finding in check.find(record):
                if finding not in findings:  # two models may share one mistake
                    findings.append(finding)
        if last_stage == Stage.RECORD:  # an excerpt can show a fault, but cannot rule one out
            return [_unless_found(record, code, scope) for code, scope in check.codes.items()]
    except CannotTell as error:
        reason = str(error)
    except RunError:  # the run itself cannot be read
        raise
    except Exception as error:  # odd or damaged data must not cost the other findings
        reason = _failure_text(error)
        findings.append(_not_checked(check.codes, reason))
    return [Checked(code, UNKNOWN, reason) for code in check.codes]


def _unless_found(record: Record, code: str, scope: Scope) -> Checked:
    for fact in (*scope.needs, whole_record):
        if lack := record.derived(fact):
            return Checked(code, CLEAR if lack.is_needless else UNKNOWN, lack.reason)
    compared = scope.compared if isinstance(scope.compared, str) else scope.compared(record)
    return Checked(code, CLEAR, compared=compared)


def _joined(outcomes: list[Checked]) -> Checked:
    """A code is clear only if none of its checks is unknown, and names all that they compared."""
    if unknown := [checked for checked in outcomes if checked.outcome == UNKNOWN]:
        return unknown[0]
    if compared := dict.fromkeys(checked.compared for checked in outcomes if checked.compared):
        return Checked(outcomes[0].code, CLEAR, compared="; ".join(compared))
    return outcomes[0]


def _failure_text(error: Exception) -> str:
    return f"the check failed with {type(error).__name__}: {error}"


def _not_checked(codes: Iterable[str], failure: str) -> Finding:
    return Finding(
        code="incomplete",
        severity=WARNING,
        summary=f"the run was not checked for {listing(codes)}.",
        evidence=[f"{_INSIDE} {failure}"],
        advice="The other checks were made. Please report this with the run's versions.",
    )
