"""Real ranks that compile."""

import time

import pytest
import torch
from ddp_job import DDP, Net, samples, train
from launching import alarms, cli_json, told
from torch._dynamo.utils import counters

from distlog.integrations.torch.compiling import guard_text
from distlog.testing import run_ranks

pytestmark = pytest.mark.every_torch
FORWARD = f"ddp_job.py:{Net.forward.__code__.co_firstlineno} in forward"


def test_a_rank_that_compiles_alone_until_torch_gives_up():
    def slow_backend(graph, inputs):
        time.sleep(0.2)
        return graph

    def job(rank):
        torch.compiler.reset()  # it removes Dynamo's own callbacks
        torch._dynamo.config.cache_size_limit = 3
        model = DDP(torch.compile(Net(), backend=slow_backend, dynamic=False))
        train(model, (samples(4 + step * rank, step * 2 + rank) for step in range(6)))
        assert counters["stats"]["unique_graphs"] == (3 if rank else 1)

    run = run_ranks(job, 2)
    [finding] = [one for one in run.findings if one.code == "recompiling"]
    assert (finding.severity, finding.ranks) == ("warning", [1])
    for words in ("rank 1 alone", f"{FORWARD} 3 times", "gave up", "ranks waited", "actual 7"):
        assert words in told(finding)
    found = cli_json("perf", run.path)
    assert found["ranks"][1]["spent_ms"]["compile"] >= 3 * 200
    [cause] = [one for one in found["lost_time"]["causes"] if one["cause"] == "compile"]
    assert cause["ranks"] == [1] and cause["lost_ms"] >= 2 * 200 / 5


def test_evaluation_a_short_batch_and_a_changed_text_are_no_fault_and_the_text_is_not_stored():
    class Prompted(Net):
        prompt = "a patient's name"

        def forward(self, x):
            return super().forward(x) * (2 if self.prompt == "" else 1)

    def job():
        net = Prompted()
        model = torch.compile(net, backend="eager")

        def after_step(step):
            if step == 3:
                with torch.no_grad():
                    model(samples(16, 99)[0])
            if step == 6:
                net.prompt = "another"

        sizes = [16, 16, 16, 16, 16, 5, 16, 16, 16]
        train(DDP(model), map(samples, sizes, range(9)), after_step=after_step)

    run = run_ranks(job, 1)
    guards = [event.data.get("guard", "") for event in run.events("torch.compile")]
    assert alarms(run) == [] and len(guards) == 4 and guards[0] == ""
    assert "prompt" in guards[3] and "patient" not in str(guards)


@pytest.mark.parametrize(
    ("reason", "kept"),
    [
        ("0/7: tensor 'x' size mismatch at index 1. expected 11, actual 12", None),
        ("4/7: self.step == 7    # return x * self.step  # a.py:9 in forward", "self.step == 7"),
        ("1/0: n == 7 (HINT: use a tensor)\nUser stack trace:\n  key = 'a'", "n == 7"),
        ("0/0: batch['user'] == 'Ann # Lee'  # if batch", "batch['user'] == <redacted>"),
        ("0/0: names == ('a', \"b's\")", "names == <redacted>"),
        ("0/0: self.password == 123456", "self.password == <redacted>"),
        ("0/0: not self.warm  # if key == 'abc':", "not self.warm"),
    ],
)
def test_a_guard_keeps_no_text_of_the_job(reason, kept):
    assert guard_text(reason) == (kept or reason.removeprefix("0/7: "))
