"""A script that calls `model.forward(batch)` is recorded like one that calls `model(batch)`."""

import pytest
import torch
from launching import cli, cli_json
from small_model import BATCH, CPU, KEYS, ROWS, Model, planned
from torch.utils.data import DataLoader
from torchrec import KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel

from distlog.testing import run_ranks


def loader(count):
    def batch(_):
        lengths = torch.ones(len(KEYS) * BATCH, dtype=torch.long)
        return KeyedJaggedTensor(KEYS, torch.randint(ROWS, lengths.shape), lengths=lengths)

    return DataLoader(range(count), collate_fn=batch)


@pytest.mark.slow
def test_its_forward_pass_and_its_evaluation_are_seen():
    def job():
        model = Model()
        model = DistributedModelParallel(model, device=CPU, plan=planned(model, world_size=1))
        held_out = iter(loader(4))
        for step, batch in enumerate(loader(12)):
            model.train().forward(batch).backward()
            if step % 3 == 0:
                with torch.no_grad():
                    model.eval().forward(next(held_out))

    run = run_ranks(job, 1)
    assert cli_json("show", run.path)["steps"] == 12
    assert cli_json("plan", run.path)["ranks"][0]["phases_ms"]["forward"] > 0
    assert "in 1 recorded epoch" in cli("doctor", run.path)
