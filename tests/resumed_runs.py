"""Runs the check of a resume alone, which is much quicker than all of `doctor`."""

from launching import told

from distlog.analysis.findings.resumed.bad_resume import CHECK
from distlog.analysis.record import Record


def audit(run):
    """Returns the warnings' texts, or else the outcome and its words."""
    record, scope = Record(run.path), CHECK.codes["bad_resume"]
    if found := list(CHECK.find(record)):
        return " ".join(f"found: {told(finding)}" for finding in found)
    if lack := next(filter(None, (fact(record) for fact in scope.needs)), None):
        return f"{'needless' if lack.is_needless else 'unknown'}: {lack.reason}"
    return f"clear: {scope.compared(record)}"
