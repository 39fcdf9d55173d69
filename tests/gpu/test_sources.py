"""What torchmetrics computes on a GPU is recorded with no sync and no kernel."""

import fake_gpu
import torch
from launching import cli_json
from on_gpus import on_gpus


def test_a_computed_value_costs_only_a_copy():
    def job(rank):
        import torchmetrics

        class Given(torchmetrics.Metric):
            def update(self, value):
                self.value = value

            def compute(self):
                return self.value

        metric = Given(sync_on_compute=False)
        metric.update(torch.tensor(0.75).to(rank))
        before = fake_gpu.counts()
        metric.compute()
        return sorted(fake_gpu.counts() - before)

    outcome = on_gpus(job, 1)
    [series] = cli_json("metrics", outcome.run.path)["series"]
    assert (series["name"], series["points"]) == ("Given", [[0, 0.75]])
    assert "copies" in outcome.results[0]
    assert not {"launches", "syncs", "blocking_copies"}.intersection(outcome.results[0])
