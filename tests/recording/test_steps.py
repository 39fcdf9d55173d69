"""What counts as a step, and the pipelines that are recorded."""

import pytest
import torch
from launching import JOBS, cli_json, forked
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel
from versions import FSDP2_ON_CPU, needs

import distlog
from distlog.testing import run_ranks


def steps_of(run):
    return [event.step for event in run.events("mark", rank=0)]


def fsdp2(model):
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh("cpu", (2,))
    for part in (*model, model):
        fully_shard(part, mesh=mesh)
    return model


def train(wrap, calls_per_update=1, before=lambda index: None):
    model = wrap(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    distlog.event("mark")
    for index in range(3):
        before(index)
        for _ in range(calls_per_update):
            model(torch.ones(2, 4)).sum().backward()
        optimizer.step()
        with torch.no_grad():
            model(torch.ones(2, 4))
        distlog.event("mark")


@pytest.mark.parametrize("wrap", [DistributedDataParallel, pytest.param(fsdp2, marks=FSDP2_ON_CPU)])
@pytest.mark.every_torch
def test_the_passes_of_an_update_are_one_step(wrap):
    run = run_ranks(lambda: train(wrap, calls_per_update=2), 2)
    assert steps_of(run) == [None, 0, 1, 2]
    assert [(e.ranks, e.data["name"][-10:]) for e in run.events("torch.model")] == [
        ([0, 1], "Sequential")
    ]


def test_with_no_root_model_optimizer_steps_count():
    run = run_ranks(lambda: train(lambda model: model, calls_per_update=2), 1)
    assert steps_of(run) == [None, 0, 1, 2]


def test_distlog_step_overrides_the_count():
    def job():
        train(DistributedDataParallel, before=lambda index: distlog.step(100 + 10 * index))

    assert steps_of(run_ranks(job, 1)) == [None, 100, 110, 120]


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(
            "TrainPipelineBase", marks=needs("torchrec", "1.3", "training on the last batch")
        ),
        "TrainPipelineSparseDist",
    ],
)
def test_a_pipeline_is_recorded_and_the_call_that_finds_no_data_is_no_step(name):
    run = forked(JOBS / "click_model.py", "--steps=5", f"--pipeline={name}")
    [event] = run.events("torchrec.pipeline")
    assert (event.ranks, event.data["name"]) == ([0, 1], name)
    assert event.data["arguments"]["device"] == "cpu"
    assert cli_json("show")["steps"] == 5


def test_a_subclass_of_the_user_is_recorded_once_with_its_own_arguments(monkeypatch):
    monkeypatch.syspath_prepend(JOBS)

    def job():
        import click_model
        from torchrec.distributed import TrainPipelineSparseDist

        class Clipping(TrainPipelineSparseDist):
            def __init__(self, model, optimizer, clip=0.5):
                super().__init__(model, optimizer, torch.device("cpu"))

            def progress(self, batches):
                return super().progress(batches)

        pipeline = Clipping(*click_model.build(torch.device("cpu")))
        batches = click_model.batches(3, 64, seed=0)
        for _ in range(3):
            pipeline.progress(batches)
            distlog.event("mark")

    run = run_ranks(job, 1)
    [event] = run.events("torchrec.pipeline")
    assert (event.data["name"], event.data["arguments"]["clip"]) == ("Clipping", 0.5)
    assert event.data["bases"][0] == "TrainPipelineSparseDist"
    assert steps_of(run) == [0, 1, 2]
