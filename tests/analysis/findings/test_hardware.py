"""A device is blamed for what it reported, and a program for what it did to the device."""

import pytest
from made_up import MadeUp, at

from distlog.analysis.findings import examine
from distlog.analysis.record import Record
from distlog.events import hardware, job
from distlog.events.collectives import CREATION, Group
from distlog.events.hardware import DeviceReport, Gpu, GpusInUse

LAUNCH_FAILURE = "CUDA error: unspecified launch failure"
TIMEOUT = "NCCL watchdog caught collective operation timeout"


def with_gpus(hosts=1):
    made = MadeUp(ranks=2)
    for rank in made.ranks:
        made.add(GpusInUse(uuids=[f"GPU-{rank}"]), ranks=[rank])
        made.by_launcher(Gpu(uuid=f"GPU-{rank}", index=4 + rank, hears_xids=True))
    if hosts > 1:
        made.add(job.Process(host="host-b", pid=1), ranks=[1])
    return made


def reports(made, what, number=None, step=3, device="GPU-1"):
    report = DeviceReport(device=device, what=what, number=number, ranks=[1])
    return made.add(report, step, ranks=[None])


def diagnosis(made):
    return examine(Record(made.load().path))


def alarms(found):
    return [(f.severity, f.code, f.ranks) for f in found.findings if f.severity != "note"]


@pytest.mark.parametrize(
    ("what", "number"),
    [("xid", 48), ("xid", 79), ("ecc", 1), ("lost", None), ("nvlink_down", 2), ("remap_failed", 1)],
)
def test_a_fault_stands_before_its_crash_and_names_host_device_and_rank(what, number):
    found = diagnosis(reports(with_gpus(), what, number).raises(1, LAUNCH_FAILURE))
    assert alarms(found) == [("error", "hardware_fault", [1]), ("error", "crash", [1])]
    assert found.findings[0].summary.startswith("GPU 5 on host-a, used by rank 1,")
    assert (found.restart.helps, found.restart.exclude_hosts) == ("yes", ["host-a"])


@pytest.mark.parametrize(
    ("what", "number"),
    [*(("xid", xid) for xid in (13, 31, 43, 45, 63, 68, 109, 999)), ("corrected_ecc", 40)],
)
def test_a_programs_xid_and_corrected_errors_are_no_faults(what, number):
    made = reports(with_gpus(), what, number).raises(1, "CUDA error: an illegal memory access")
    found = diagnosis(made)
    assert alarms(found) == [("error", "crash", [1])] and found.restart.helps == "unknown"
    assert (f"raised Xid {number}" in str(found.findings[0].evidence)) == (what == "xid")


def test_nccls_first_recent_warning_is_evidence():
    made = with_gpus()
    for step, text in ((1, "long ago"), (9, "Got completion with status=12"), (9, "later")):
        made.add(job.Log(level="WARNING", message=f"NCCL WARN {text}", source="native"), step, [0])
    evidence = diagnosis(made.raises(1, "x", 9)).findings[0].evidence
    assert [item[-9:] for item in evidence if "NCCL WARN" in item] == ["status=12"]


def test_a_peer_that_met_the_fault_first_is_not_blamed():
    made = reports(with_gpus(), "xid", 79).raises(0, LAUNCH_FAILURE)
    made.raises(1, "NCCL: broken pipe", type="RuntimeError")
    assert alarms(diagnosis(made)) == [("error", "hardware_fault", [1]), ("error", "crash", [])]


def test_a_fault_that_the_job_survived_is_a_warning():
    found = diagnosis(reports(with_gpus(), "nvlink_down", 2))
    assert alarms(found) == [("warning", "hardware_fault", [1])] and found.restart is None


@pytest.mark.parametrize(
    ("message", "step"), [("bad label", 3), ("CUDA error: device-side assert", 3), (TIMEOUT, 900)]
)
def test_a_fault_does_not_explain_a_later_or_unrelated_failure(message, step):
    made = reports(with_gpus(), "nvlink_down", 2).raises(1, message, step, type="RuntimeError")
    assert alarms(diagnosis(made))[-1] == ("warning", "hardware_fault", [1])


def test_a_contained_error_excludes_no_host():
    made = reports(reports(with_gpus(), "xid", 94), "ecc", 1).raises(1, LAUNCH_FAILURE)
    found = diagnosis(made)
    assert (found.restart.helps, found.restart.exclude_hosts) == ("yes", [])
    assert "need not be excluded" in found.findings[0].advice


def test_cudas_own_word_is_enough_where_nothing_was_sampled():
    made = MadeUp().raises(1, "CUDA error: uncorrectable ECC error encountered")
    assert made.alarms() == [("hardware_fault", [1]), ("crash", [1])]


@pytest.mark.parametrize(("hosts", "severity"), [(1, "warning"), (2, "error")])
def test_a_port_can_end_only_a_job_of_several_hosts(hosts, severity):
    made = reports(with_gpus(hosts), hardware.PORT_DOWN, device="mlx5_0:1")
    for rank in made.ranks:
        made.raises(rank, TIMEOUT, type="DistBackendError", state=at(3, waiting=True))
    [fault] = [f for f in diagnosis(made).findings if f.code == "hardware_fault"]
    assert fault.severity == severity and fault.summary.startswith("port mlx5_0:1 on host-")


def test_a_job_on_gloo_has_no_gpus_to_sample():
    made = MadeUp().add(Group(number=0, name="0", ranks="0-1", backend="", holds=CREATION))
    made.add(Group(number=1, name="0", ranks="0-1", backend="gloo"))
    [check] = [check for check in diagnosis(made).checked if check.code == "hardware_fault"]
    assert (check.outcome, check.reason) == ("clear", "no rank was seen to use an NVIDIA GPU")


def test_the_check_is_clear_only_if_each_gpu_was_sampled():
    def outcome(made):
        return next(c.outcome for c in diagnosis(made).checked if c.code == "hardware_fault")

    assert outcome(with_gpus()) == "clear"
    assert outcome(with_gpus().add(GpusInUse(uuids=["GPU-7"]), ranks=[1])) == "unknown"
    assert outcome(with_gpus().by_launcher(Gpu(uuid="GPU-1", index=5))) == "unknown"
