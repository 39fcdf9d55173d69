"""Tells which devices had a fault, from their own reports and from the errors that CUDA raised."""

import collections
import re
from collections.abc import Iterator
from dataclasses import dataclass

from distlog.analysis.failures.endings import Outcome
from distlog.analysis.failures.rank_ending import Ending
from distlog.analysis.record import Record
from distlog.analysis.wording import count
from distlog.events import hardware
from distlog.events.hardware import DeviceReport, Gpu, GpusInUse
from distlog.merge.rows import Typed

# A program cannot raise these. Any other Xid may be its own doing, as 13, 31 and 43 usually are.
_XIDS = {
    48: "had an uncorrectable ECC error",
    62: "halted its microcontroller",
    64: "could not remap a bad row of its memory",
    74: "had an NVLink error",
    79: "fell off the bus",
    94: "had a contained ECC error",
    95: "had an uncontained ECC error",
    119: "got no answer from its firmware",
    120: "had an error in its firmware",
    140: "had an ECC error that it could not recover from",
    149: "had an NVLink error",
}
_CONTAINED_XID = 94  # it ends the program that met the error, and the GPU stays usable
_FAULTS = {
    hardware.LOST: "is lost to its driver",
    hardware.ECC: "had an uncorrectable ECC error",
    hardware.REMAP_FAILED: "could not remap a bad row of its memory",
    hardware.NVLINK_DOWN: "lost an NVLink",
    hardware.PORT_DOWN: "went down",
    hardware.ADAPTER_FAILED: "had a fatal error",
}
_OF_PORTS = (hardware.PORT_DOWN, hardware.PORT_ERRORS, hardware.ADAPTER_FAILED)
_CUDA_SAYS_ECC = re.compile(r"CUDA.*uncorrectable ECC error encountered", re.IGNORECASE)


@dataclass
class Fault:
    device: str  # as a user would look for it: GPU 3, or port mlx5_0:1
    host: str
    ranks: list[int]  # that use the device
    step: int | None  # when it was noticed, which may be some seconds late
    what: str  # it completes a sentence whose subject is the device
    evidence: list[str]
    is_port: bool = False
    is_contained: bool = False


def faults(record: Record, outcome: Outcome) -> list[Fault]:
    """Returns one fault for each device that had any, in the order in which they were noticed."""
    number = outcome.attempt.number
    by_device = collections.defaultdict(list)
    for event in record.typed(DeviceReport, number):
        if users := [outcome.ranks[rank] for rank in event.data.ranks if rank in outcome.ranks]:
            by_device[users[0].host, event.data.device].append(event)
    found = [
        fault
        for (host, device), events in by_device.items()
        if (fault := _from_reports(record, number, host, device, events))
    ]
    explained = {rank for fault in found if not fault.is_port for rank in fault.ranks}
    return found + list(_from_cuda_errors(record, outcome, explained))


def error_texts(ending: Ending) -> list[str]:
    """Returns the messages with which a rank ended, its exception's causes among them."""
    failure = ending.failure.data if ending.failure else None
    texts = [f"{failure.type}: {failure.message}", *failure.causes] if failure else []
    return [*texts, ending.abort_message] if ending.abort_message else texts


def _fault_in(report: DeviceReport) -> str | None:
    if report.what == hardware.XID and report.number in _XIDS:
        return f"{_XIDS[report.number]} (Xid {report.number})"
    return _FAULTS.get(report.what)


def _from_reports(
    record: Record, attempt: int, host: str, device: str, events: list[Typed[DeviceReport]]
) -> Fault | None:
    if not (faulty := [event for event in events if _fault_in(event.data)]):
        return None
    # The last fault is the one that can have ended the job, and an Xid says most about it.
    latest = [event.data for event in faulty if event.step == faulty[-1].step]
    telling = next((report for report in latest if report.what == hardware.XID), latest[0])
    xids = {event.data.number for event in faulty if event.data.what == hardware.XID}
    is_only_ecc = all(event.data.what in (hardware.XID, hardware.ECC) for event in faulty)
    is_port = telling.what in _OF_PORTS
    name, identity = (f"port {device}", []) if is_port else _name_gpu(record, attempt, device)
    reports = dict.fromkeys(_describe(event.data) for event in events)
    return Fault(
        device=name,
        host=host,
        ranks=sorted({rank for event in events for rank in event.data.ranks}),
        step=faulty[-1].step,
        what=_fault_in(telling) or "",
        evidence=[f"The device reported: {'; '.join(reports)}.", *identity],
        is_port=is_port,
        is_contained=is_only_ecc and xids == {_CONTAINED_XID},
    )


def _from_cuda_errors(record: Record, outcome: Outcome, explained: set[int]) -> Iterator[Fault]:
    """CUDA itself names an ECC error, so that one is known even where nothing was sampled."""
    number = outcome.attempt.number
    for ending in outcome.ranks.values():
        if ending.rank in explained or not any(map(_CUDA_SAYS_ECC.search, error_texts(ending))):
            continue
        used = [e.data.uuids for e in record.typed(GpusInUse, number) if ending.rank in e.ranks]
        name, identity = "a GPU", list[str]()
        if used and len(used[-1]) == 1:
            name, identity = _name_gpu(record, number, used[-1][0])
        yield Fault(
            device=name,
            host=ending.host,
            ranks=[ending.rank],
            step=ending.step,
            what=_FAULTS[hardware.ECC],
            evidence=[f"CUDA reported the error on rank {ending.rank}.", *identity],
        )


def _name_gpu(record: Record, attempt: int, uuid: str) -> tuple[str, list[str]]:
    """Returns a short name, and a line with what the host's owner needs to find the GPU."""
    for event in record.typed(Gpu, attempt):
        if (gpu := event.data).uuid == uuid:
            known = filter(None, (gpu.name, uuid, gpu.bus_id and f"PCI {gpu.bus_id}"))
            return f"GPU {gpu.index}", [f"The device: {', '.join(known)}."]
    return uuid, []


def _describe(report: DeviceReport) -> str:
    number = report.number or 0
    texts = {
        hardware.XID: f"Xid {number}",
        hardware.ECC: count(number, "new uncorrectable ECC error"),
        hardware.CORRECTED_ECC: count(number, "corrected ECC error"),
        hardware.ROWS_REMAPPED: count(number, "remapped row"),
        hardware.REMAP_FAILED: "a failed remapping",
        hardware.LOST: "NVML can no longer reach it",
        hardware.NVLINK_DOWN: f"NVLink {number} down",
        hardware.PORT_DOWN: "its link down",
        hardware.PORT_ERRORS: f"{report.text} up by {number:,}",
    }
    return texts.get(report.what, report.text or report.what)
