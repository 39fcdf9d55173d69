"""Adds the warnings of NCCL and the GPU's driver to a failure that is no hardware fault."""

from distlog.analysis.findings.failed import hardware_fault
from distlog.analysis.findings.finding import ERROR, Finding
from distlog.analysis.record import Record
from distlog.events import hardware
from distlog.events.hardware import DeviceReport, GpusInUse
from distlog.events.ranks import name_ranks

_RECENT_STEPS = 2  # what was said earlier did not stop the job


def add_driver_notes(record: Record, findings: list[Finding]) -> None:
    error = next((finding for finding in findings if finding.severity == ERROR), None)
    if not error or GpusInUse.kind not in record.kinds:
        return
    since, notes = (error.step or 0) - _RECENT_STEPS, []
    xids = [
        event.data
        for event in record.typed(DeviceReport, error.attempt)
        if event.data.what == hardware.XID and (event.step or 0) >= since
    ]
    if xids and error.code != hardware_fault.CODE:
        notes.append(
            f"The GPU of {name_ranks(xids[0].ranks)} raised Xid {xids[0].number}, which does not"
            " show that the hardware is at fault."
        )
    where = f"contains(data, 'NCCL WARN') AND coalesce(step, 0) >= {since}"
    if warning := next(record.events(["log"], attempt=error.attempt, where=where), None):
        message = str(warning.data.get("message"))[:300]
        notes.append(
            f"NCCL's first warning near the failure, on {name_ranks(warning.ranks)}: {message}"
        )
    error.evidence = [*error.evidence, *notes]
