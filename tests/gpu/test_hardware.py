"""The node process and the watchers sample the fake NVML."""

import tempfile
from pathlib import Path

import pytest
from launching import alarms, cli_json, python, script, told
from on_gpus import torchrun_case

import distlog
from distlog.analysis.findings import examine
from distlog.analysis.record import Record

# A fault from before the first look at a GPU is not the job's.
AWAIT_LOOKS = """
import pathlib, time
def await_looks(gpus):
    for _ in range(600):
        if sum(p.read_bytes().count(b'"job.gpu"') for p in pathlib.Path().rglob("*.jsonl")) >= gpus:
            return
        time.sleep(0.1)
"""

LOOK_ALIKES = """
import ctypes, json, os, sys, time, fake_gpu, nvidia.nccl, torch, torch.distributed as dist
rank = int(os.environ["RANK"])
fake_gpu.add_ecc_errors(rank, uncorrected=3)  # from before this job
fake_gpu.remap_rows(rank, failed=True)
fake_gpu.set_nvlink(rank, 1, False)
dist.init_process_group("nccl")
model = torch.nn.Linear(4, 4).to(rank)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(30):
    model(torch.ones(4, device=rank)).sum().backward()
    optimizer.step()
    time.sleep(0.1)
    if step == 10:
        await_looks(dist.get_world_size())
    if step == 20:
        fake_gpu.raise_xid(rank, 13)
        fake_gpu.add_ecc_errors(rank, corrected=5)
        fake_gpu.throttle(rank, 1.1, fake_gpu.POWER_CAP, 70)
        fake_gpu.raise_xid(2, 79)  # another job's GPU
if sys.argv[1] == "own_setting":
    os.environ["NCCL_DEBUG"] = "WARN"
# The real library warns of this call, with no need for a GPU.
ctypes.CDLL(f"{nvidia.nccl.__path__[0]}/lib/libnccl.so.2").ncclCommCount(None, None)
result = {"rank": rank, "contexts": fake_gpu.contexts(), "level": os.environ.get("NCCL_DEBUG")}
sys.stdout.write(f"RESULT {json.dumps(result)}\\n")
dist.destroy_process_group()
"""


SPAWNED = """
import fake_gpu, torch, torch.distributed as dist

def main(rank):
    torch.cuda.set_device(rank)
    dist.init_process_group("nccl", "file://" + __file__ + ".store", rank=rank, world_size=2)
    await_looks(2)
    fake_gpu.set_nvlink(1, 3, False)
    dist.destroy_process_group()

if __name__ == "__main__":
    torch.multiprocessing.spawn(main, nprocs=2)
"""


def job(source):
    return script(AWAIT_LOOKS + source)


def nccl_lines(run):
    return [event for event in run.events("log") if event.data.get("logger") == "nccl"]


@pytest.mark.parametrize(
    ("case", "effect", "rank", "xid"), [("ecc_error", "crash", 1, 48), ("hung_gpu", "hang", 2, 79)]
)
def test_a_fault_stands_before_its_effect(case, effect, rank, xid):
    outcome = torchrun_case(case, check=False, CUDA_VISIBLE_DEVICES="4,5,6")
    found = [(finding.code, finding.ranks, finding.step) for finding in outcome.alarms]
    assert found == [("hardware_fault", [rank], 7), (effect, [rank], 7)]
    assert f"GPU {4 + rank} on" in told(outcome.alarms[0]) and f"Xid {xid}" in told(
        outcome.alarms[0]
    )


def test_what_only_looks_like_a_fault_is_none_and_nccls_warnings_are_kept():
    outcome = torchrun_case("", ranks=2, job=job(LOOK_ALIKES), CUDA_VISIBLE_DEVICES="3,6,7")
    assert outcome.alarms == []
    assert [(r["contexts"], r["level"]) for r in outcome.results] == [([0], None), ([1], None)]
    checked = {check.code: check.outcome for check in examine(Record(outcome.run.path)).checked}
    assert checked["hardware_fault"] == "clear"
    assert sorted(event.data["index"] for event in outcome.run.events("job.gpu")) == [3, 6]
    reports = {(e.data["what"], e.data["number"]) for e in outcome.run.events("job.device_report")}
    assert reports == {("xid", 13), ("corrected_ecc", 5)}
    assert {rank for line in nccl_lines(outcome.run) for rank in line.ranks} == {0, 1}


def test_a_scripts_own_setting_sends_nccls_warnings_where_it_expects_them():
    outcome = torchrun_case("own_setting", ranks=1, job=job(LOOK_ALIKES))
    assert nccl_lines(outcome.run) == []


def test_a_slow_gpu_gets_its_cause():
    outcome = torchrun_case("slow_gpu")
    [found] = outcome.alarms
    assert (found.code, found.ranks) == ("straggler", [2])
    assert "90 C" in found.summary and "990 MHz" in told(found) and "heat" in told(found)
    causes = cli_json("perf", outcome.run.path)["lost_time"]["causes"]
    assert [one["ranks"] for one in causes if one["cause"] == "throttled_gpu"] == [[2]]


def test_a_rank_with_no_agent_is_sampled_by_its_watcher():
    python(job(SPAWNED), FAKE_GPU_STATE=tempfile.mkdtemp(dir=Path.cwd())).wait()
    [found] = alarms(distlog.load())
    assert (found.severity, found.ranks) == ("warning", [1]) and "NVLink 3 down" in told(found)
