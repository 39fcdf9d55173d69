"""Tells which of an attempt's checkpoints were saved after the model had gone wrong."""

from distlog.analysis.findings.finding import ERROR, Finding
from distlog.analysis.findings.learning.replica_drift import last_equal_step
from distlog.analysis.record import Record
from distlog.analysis.training.resumes import State
from distlog.events.timing import SAVE


class Harm:
    def __init__(self, record: Record, attempt: int, findings: list[Finding]) -> None:
        self._record, self._attempt = record, attempt
        errors = (one for one in findings if (one.severity, one.attempt) == (ERROR, attempt))
        steps = {one.code: one.step for one in errors}
        self._bad_loss, self._diverged = steps.get("non_finite"), steps.get("replica_drift")
        self._equal = None if self._diverged is None else last_equal_step(record, attempt)
        self.is_known = self._bad_loss is not None or self._diverged is not None

    def to_save(self, step: int | None) -> str | None:
        """Says what is wrong with the weights that were saved after this step."""
        if step is None:
            return None
        if self._bad_loss is not None and step >= self._bad_loss:
            return f"was saved after the loss became non-finite at step {self._bad_loss}"
        # The update before the first bad loss may be what spoilt the weights.
        if not State(self._record, self._attempt, SAVE, step).is_finite:
            return "holds weights that are not finite"
        # Replicas are compared before a step's update, and a save comes after it.
        if self._diverged is None or self._equal is None or step < self._equal:
            return None
        is_sure = step + 1 >= self._diverged
        return f"{'was' if is_sure else 'may have been'} saved after the replicas diverged"
