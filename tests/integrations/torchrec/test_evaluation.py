"""Evaluation and second models shift neither the steps nor what is measured of training."""

import importlib

import pytest
import torch
from launching import JOBS, alarms, cli_json
from torchrec.distributed import TrainPipelineBase, TrainPipelineSparseDist

import distlog
from distlog.testing import run_ranks

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def jobs(monkeypatch):
    monkeypatch.syspath_prepend(JOBS)
    monkeypatch.setattr("sys.argv", ["faults.py"])


def start():
    """faults.py reads its rank when it is imported."""
    faults = importlib.import_module("faults")
    torch.manual_seed(0)
    model = faults.shard()
    return faults, model, torch.optim.SGD(model.module.top.parameters(), lr=0.1)


def evaluate(faults, model, optimizer, batches):
    """With more ids than in training."""
    # One more, since older versions of TorchRec drop the last batch.
    data = (faults.make_batch(step, (9, 9, 9, 9)) for step in range(batches + 1))
    pipeline = TrainPipelineBase(model.eval(), optimizer, CPU)
    for _ in range(batches):
        pipeline.progress(data)
    model.train()


def test_a_loop_goes_on_counting_after_a_pipeline_evaluated():
    def job():
        faults, model, optimizer = start()

        def before_step(step):
            if step in (0, 3):
                evaluate(faults, model, optimizer, 12)
            if step == 14:
                raise ValueError("late")

        faults.train(model, steps=20, before_step=before_step)

    assert [(f.code, f.step) for f in alarms(run_ranks(job, 1, check=False))] == [("crash", 14)]
    assert {table["ids_per_sample"]["user"] for table in tables("t_user")} == {1}


def tables(name):
    return [table for table in cli_json("plan")["tables"] if table["name"] == name]


def test_a_job_that_only_evaluates_has_steps_and_measurements():
    run_ranks(lambda: evaluate(*start(), 5), 1)
    assert cli_json("show")["steps"] == 5
    assert {table["ids_per_sample"]["user"] for table in tables("t_user")} == {9}


@pytest.mark.parametrize("first_step", [None, 1000])
@pytest.mark.parametrize("kind", [TrainPipelineBase, TrainPipelineSparseDist])
def test_a_bad_id_is_named_at_the_step_that_trains_on_it(kind, first_step):
    def job():
        faults, model, optimizer = start()
        evaluate(faults, model, optimizer, 4)
        batches = [faults.make_batch(step) for step in range(9)]
        batches[5].sparse_features.values()[0] = faults.ROWS
        pipeline, data = kind(model, optimizer, CPU), iter(batches)
        for step in range(8):
            if first_step:
                distlog.step(first_step + step)
            pipeline.progress(data)

    [finding] = alarms(run_ranks(job, 1))
    assert (finding.code, finding.step) == ("id_out_of_range", (first_step or 0) + 5)


def test_a_model_is_still_checked_after_a_second_one_is_sharded():
    def job():
        faults, student, _ = start()
        teacher = faults.shard()
        with torch.no_grad():
            teacher(faults.make_batch(0))
        faults.train(student, lambda step: faults.make_batch(step, (60, 1, 60, 1)))

    assert [finding.code for finding in run_ranks(job, 2).findings] == ["pooling_mismatch"]
