"""hardware_fault: a GPU, link or port reported a fault, which may be what ended the job."""

import collections
import re
from collections.abc import Iterator

from distlog.analysis.failures import endings
from distlog.analysis.failures.endings import Outcome
from distlog.analysis.failures.rank_ending import Ending
from distlog.analysis.findings import facts
from distlog.analysis.findings.check import Check, Scope, Stage
from distlog.analysis.findings.failed import failure
from distlog.analysis.findings.failed.restarts import in_its_attempt, was_an_error
from distlog.analysis.findings.finding import ERROR, WARNING, Finding
from distlog.analysis.hardware.faults import Fault, error_texts, faults
from distlog.analysis.record import Record
from distlog.analysis.wording import at_step, count, listing
from distlog.events.collectives import Group, only_enqueues
from distlog.events.hardware import INTEGRATION_NAME, Gpu, GpusInUse
from distlog.events.ranks import name_ranks

CODE = "hardware_fault"
EXCLUDE = "Exclude"  # the advice begins with this where the host should be left out
_STEPS_AHEAD = 3  # a host may get this far past a GPU that has stopped
_OF_A_GPU = re.compile(r"CUDA|NCCL|CUBLAS|CUDNN|AcceleratorError", re.IGNORECASE)
_OF_THE_NETWORK = re.compile(r"nccl(Remote|System)Error|NET/IB|network error", re.IGNORECASE)
# A program causes these by itself, whatever else its GPU has reported.
_OF_THE_PROGRAM = re.compile(r"out of memory|device-side assert|invalid usage", re.IGNORECASE)
_NATIVE_DEATHS = (-6, -7, -11)  # SIGABRT, SIGBUS and SIGSEGV
_EFFECTS = ("crash", "killed", "hang", "collective_mismatch")
_SHOWN_DEVICES = 4


def find(record: Record) -> Iterator[Finding]:
    for outcome in record.derived(endings.by_attempt):
        by_effect = collections.defaultdict(list)
        for fault in faults(record, outcome):
            if is_fatal := _has_ended_job(record, outcome, fault):
                raised = [e.step for e in _users(outcome, fault) if _has_device_error(e, fault)]
                fault.step = raised[0] if raised else fault.step
            by_effect[is_fatal].append(fault)
        for is_fatal, alike in sorted(by_effect.items(), reverse=True):
            yield in_its_attempt(_finding(alike, is_fatal), record, outcome.attempt.number)


def _users(outcome: Outcome, fault: Fault) -> list[Ending]:
    return [outcome.ranks[rank] for rank in fault.ranks if rank in outcome.ranks]


def _has_ended_job(record: Record, outcome: Outcome, fault: Fault) -> bool:
    """The job failed right after the fault, and in a way that such a fault can cause."""
    users = _users(outcome, fault)
    if any((ending.step or 0) > (fault.step or 0) + _STEPS_AHEAD for ending in users):
        return False
    if fault.is_port and len(outcome.attempt.hosts) < 2:
        return False
    number = outcome.attempt.number
    verdicts = [f for f in record.derived(failure.verdicts) if f.attempt == number]
    if not any(was_an_error(finding) or finding.code == "hang" for finding in verdicts):
        return False
    if any(_has_device_error(ending, fault) for ending in users):
        return True
    if any(ending.failure and _failed_by_itself(ending) for ending in outcome.ranks.values()):
        return False
    has_hung = any(f.code == "hang" and was_an_error(f) for f in verdicts)
    is_stalled = any(ending.stall for ending in users)
    has_died = not fault.is_port and any(ending.code in _NATIVE_DEATHS for ending in users)
    return has_hung or is_stalled or has_died or any(ending.trouble for ending in users)


def _has_device_error(ending: Ending, fault: Fault) -> bool:
    text = "\n".join(error_texts(ending))
    pattern = _OF_THE_NETWORK if fault.is_port else _OF_A_GPU
    return bool(pattern.search(text)) and not (ending.trouble or _OF_THE_PROGRAM.search(text))


def _failed_by_itself(ending: Ending) -> bool:
    """A GPU that fails also gives errors to the peers that read its memory."""
    text = "\n".join(error_texts(ending))
    may_be_victim = ending.trouble or (_OF_A_GPU.search(text) and not _OF_THE_PROGRAM.search(text))
    return not (may_be_victim or ending.interrupted)


def _finding(found: list[Fault], is_fatal: bool) -> Finding:
    first, *others = found
    ranks = sorted({rank for fault in found for rank in fault.ranks})
    summary = (
        f"{first.device} on {first.host}, used by {name_ranks(first.ranks)}, {first.what}"
        f" {at_step(first.step)}."
    )
    if others:
        summary += f" {count(len(others), 'more device')} had a fault too."
    evidence = list(first.evidence)
    for fault in others[:_SHOWN_DEVICES]:
        evidence.append(f"Then {fault.device} on {fault.host} {fault.what} {at_step(fault.step)}.")
    if not is_fatal:
        evidence.append("Nothing in the record shows that this fault stopped the job.")
    return Finding(
        code=CODE,
        severity=ERROR if is_fatal else WARNING,
        ranks=ranks,
        step=first.step,
        summary=summary,
        evidence=evidence,
        advice=_advice(found, is_fatal),
    )


def _advice(found: list[Fault], is_fatal: bool) -> str:
    hosts = list(dict.fromkeys(fault.host for fault in found if not fault.is_contained))
    are_ports = all(fault.is_port for fault in found)
    if not hosts:
        return "The host need not be excluded: the GPU contained the error, and stays usable."
    if are_ports and len(hosts) > 1:
        return (
            "Ports of several hosts failed, so have the switch checked before you exclude a host."
        )
    if are_ports and not is_fatal:
        return f"Have that port's cable checked, and exclude {hosts[0]} if it happens again."
    until = "its port has been checked" if are_ports else "it has been reset and tested"
    return f"{EXCLUDE} {listing(hosts, most=8)} from the next run, until {until}."


def mark_effects(findings: list[Finding]) -> None:
    """Marks the failures that follow a hardware fault as its effects."""
    causes = {f.attempt: f for f in findings if f.code == CODE and was_an_error(f)}
    for finding in findings:
        cause = causes.get(finding.attempt)
        is_failure = was_an_error(finding) or finding.code == "hang"
        if cause and is_failure and finding.code in _EFFECTS:
            finding.ranks = [rank for rank in finding.ranks if rank in cause.ranks]
            if finding.code == "hang":  # the hosts may have run on past the GPU's step
                summary = finding.summary.replace(at_step(finding.step), at_step(cause.step), 1)
                finding.summary, finding.step, finding.ranks = summary, cause.step, cause.ranks
            finding.advice = f"The {CODE} above caused this failure, so the script is not at fault."


def _sampled_gpus(record: Record) -> facts.Lack | None:
    """Every GPU of the last attempt was sampled, and NVML could report its Xids."""
    attempt = record.manifest.attempts[-1].number
    latest = {rank: e.data.uuids for e in record.typed(GpusInUse, attempt) for rank in e.ranks}
    used = {uuid for uuids in latest.values() for uuid in uuids}
    backends = {event.data.backend for event in record.typed(Group, attempt)}
    has_gpu_group = any(map(only_enqueues, backends - {""}))  # a group's creation has no backend
    gpus = {event.data.uuid: event.data for event in record.typed(Gpu, attempt)}
    return (
        facts.attached(record, INTEGRATION_NAME)
        or facts.applies(record, used or has_gpu_group, "no rank was seen to use an NVIDIA GPU")
        or facts.require(used and used <= gpus.keys(), "not all of the job's GPUs were sampled")
        or facts.require(all(gpus[uuid].hears_xids for uuid in used), "NVML gave no Xid events")
    )


def _compared(record: Record) -> str:
    gpus = count(len({event.data.uuid for event in record.typed(Gpu)}), "GPU")
    return f"no fault was reported by {gpus}, or by a link or port"


CHECK = Check(Stage.HARDWARE, find, {CODE: Scope((_sampled_gpus,), _compared)})
