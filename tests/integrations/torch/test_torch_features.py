"""torch's own features run as they do without distlog."""

import pytest
from launching import JOBS, alarms, cli_json, torchrun
from versions import FSDP2_ON_CPU

import distlog

pytestmark = pytest.mark.slow


@FSDP2_ON_CPU
def test_fsdp2_compile_and_data_loader_workers_are_unharmed():
    on = torchrun(JOBS / "torch_features.py").wait().stdout.splitlines()
    off = torchrun(JOBS / "torch_features.py", DISTLOG=None).wait().stdout.splitlines()
    assert sorted(on) == sorted(off)
    assert len([line for line in on if line.startswith("loss")]) == 3 * 2 * 6
    assert not [line for line in on if line.startswith("graphs compiled-ddp 0 0")]
    run = distlog.load()
    workers = [e.ranks for e in run.events("log") if e.data["message"].startswith("a worker read")]
    assert sorted(rank for ranks in workers for rank in ranks) == [0, 0, 0, 1, 1, 1]
    assert cli_json("show")["steps"] == 3 * 6
    assert not alarms(run)
