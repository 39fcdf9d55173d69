"""A pipeline that runs dry gets one verdict, however much of the run is read."""

import importlib

import pytest
import torch
import torch.distributed as dist
from backends import on_backend
from launching import JOBS
from torchrec.distributed import TrainPipelineSparseDist

from distlog.analysis.findings import diagnose
from distlog.analysis.record import Record
from distlog.merge.excerpt import Extent


@pytest.mark.slow
@pytest.mark.parametrize(("batches", "verdict"), [((9, 5), [("hang", [1])]), ((5, 5), [])])
def test_the_live_console_sees_who_ran_out_of_batches(monkeypatch, batches, verdict):
    monkeypatch.syspath_prepend(JOBS)
    monkeypatch.setattr("sys.argv", ["faults.py"])

    def job(rank):
        faults = importlib.import_module("faults")
        model = faults.shard()
        optimizer = torch.optim.SGD(model.module.top.parameters(), lr=0.1)
        pipeline = TrainPipelineSparseDist(model, optimizer, torch.device("cpu"))
        data = (faults.make_batch(step) for step in range(batches[rank]))
        with pytest.raises(StopIteration):
            while True:
                pipeline.progress(data)
        dist.barrier()

    run = on_backend("gloo", job, ranks=2, timeout=10)
    for extent in (Extent.WHOLE, Extent.ESSENTIAL):
        errors = [
            found for found in diagnose(Record(run.path, extent)) if found.severity == "error"
        ]
        assert [(found.code, found.ranks) for found in errors[:1]] == verdict
