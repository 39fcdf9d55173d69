"""What updates do to each weight, and jobs whose updates do too little."""

import json
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from ddp_job import DDP, WIDTH, Net, batches, train
from launching import alarms, cli, cli_json, told
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.functional import mse_loss
from torch.optim.lr_scheduler import CosineAnnealingWarmRestarts, LambdaLR
from versions import FSDP2_ON_CPU

from distlog.testing import run_ranks


def whole(tensor):
    return (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).detach().clone()


def wide():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(WIDTH, 300), nn.Tanh(), nn.Linear(300, 1), nn.Flatten(0))


@pytest.mark.every_torch
@pytest.mark.parametrize(
    "how", ["fused scaler", "closure", pytest.param("fsdp", marks=FSDP2_ON_CPU)]
)
def test_the_norms_are_those_of_whole_weights_and_unscaled_gradients(how):
    def job(rank):
        net = wide()
        if how == "fsdp":
            model = dist.fsdp.fully_shard(net, mesh=init_device_mesh("cpu", (2,)))
        else:
            model = DDP(net)
        optimizer = torch.optim.Adam(net.parameters(), lr=0.01, fused=how == "fused scaler" or None)
        scaler, data = torch.amp.GradScaler("cpu", enabled=how == "fused scaler"), batches(10)
        weights, expected = dict(net.named_parameters()), {}

        def passes():
            optimizer.zero_grad()
            for _ in range(2):
                x, y = next(data)
                scaler.scale(mse_loss(model(x), y)).backward()
            for name, weight in weights.items():
                expected[name] = [whole(weight.grad).norm().item() / scaler.get_scale()]

        for _ in range(3):
            before = {name: whole(weight) for name, weight in weights.items()}
            if how == "closure":
                optimizer.step(passes)
            else:
                passes()
                scaler.step(optimizer)
                scaler.update()
        for name, old in before.items():
            expected[name].append(((whole(weights[name]) - old).norm() / old.norm()).item())
        Path(f"{rank}.json").write_text(json.dumps(expected))

    measured = cli_json("metrics", run_ranks(job, 2).path)["weights"]
    expected = json.loads(Path("0.json").read_text())
    assert [one["name"] for one in measured] == list(expected)
    for one, (gradient, update) in zip(measured, expected.values(), strict=True):
        error = 0.1 if one["name"] == "0.weight" else 0.002  # it has more values than are sampled
        assert one["gradient_norm"][-1] == [2, pytest.approx(gradient, rel=0.002)]
        assert one["update"][-1] == [2, pytest.approx(update, rel=error)]


def test_a_model_of_many_weights_is_shown_briefly_and_with_whole_names():
    long = "a_block_with_a_name_that_goes_on_" * 3

    def job():
        net = Net()
        net.add_module(long, nn.ParameterList(torch.ones(2) for _ in range(1100)))
        train(net, batches(3))

    run = run_ranks(job, 1)
    assert 256 < len(cli_json("metrics", run.path)["weights"]) <= 1024
    lines = cli("metrics", run.path).splitlines()
    assert len(lines) < 35 and f"{long}.1" in {line[: len(long) + 2] for line in lines}
    assert "body.0.weight, relative update" in cli("metrics", run.path, "--name=body.0.weight")
    assert "update/body.0.weight,0,,2," in cli("metrics", run.path, "--name=body.*", "--csv")


def scaled(optimizer=torch.optim.SGD, unscale=False, limit=lambda scaler: 1.0):
    model, scaler = DDP(Net()), torch.amp.GradScaler("cpu")
    optimizer = optimizer(model.parameters(), lr=0.02)
    for x, y in batches(30):
        optimizer.zero_grad()
        scaler.scale(mse_loss(model(x), y)).backward()
        if unscale:
            scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), limit(scaler))
        scaler.step(optimizer)
        scaler.update()


def scheduled(factor, steps=100):
    model = DDP(Net())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02)
    schedule = LambdaLR(optimizer, factor) if factor else CosineAnnealingWarmRestarts(optimizer, 9)
    train(model, batches(steps), optimizer, after_step=lambda step: schedule.step())


def in_bfloat16(optimizer, lr):
    net = Net()
    net.body[1] = nn.LayerNorm(16)
    model = DDP(net.bfloat16())
    data = ((x.bfloat16(), y.bfloat16()) for x, y in batches(30))
    train(model, data, optimizer(model.parameters(), lr=lr))


def two_optimizers(second_from, steps=60):
    model = DDP(Net())
    first, second = (torch.optim.Adam(part.parameters()) for part in model.module.children())
    for step, (x, y) in enumerate(batches(steps)):
        model.zero_grad()
        mse_loss(model(x), y).backward()
        first.step()
        if step >= second_from:
            second.step()


def two_models():
    torch.manual_seed(0)
    first, second = DDP(nn.Linear(WIDTH, WIDTH)), DDP(Net())
    optimizers = [torch.optim.SGD(model.parameters(), lr=0.01) for model in (first, second)]
    train(lambda x: second(first(x)), batches(60), optimizers[0])


def with_rate(optimizer, lr):
    model = DDP(Net())
    train(model, batches(30), optimizer(model.parameters(), lr=lr))


def no_step_at_all():
    model = DDP(Net())
    optimizer = torch.optim.Adam(model.parameters())
    for x, y in batches(70):
        optimizer.zero_grad()
        mse_loss(model(x), y).backward()


FAULTS = {
    "clipped before `unscale_`, so updates are up to 65,536 times": scaled,
    "stepped once for each process": lambda: scheduled(lambda step: max(0, 1 - step / 50)),
    "from step 0 to step 29. In all, 30 of": lambda: scheduled(lambda step: step // 30 / 3),
    "from step 66 to step 99": lambda: scheduled(lambda step: 0.1 ** (step // 6 * 2 // 3)),
    "updates of body.1.weight round away": lambda: in_bfloat16(torch.optim.AdamW, 1e-3),
    "optimizer of head.weight and head.bias is never stepped": lambda: two_optimizers(99),
    "optimizer of model_2/body.0.weight, ": two_models,
    "and head.bias is never stepped": no_step_at_all,
    "highest learning rate is 1e-08": lambda: with_rate(torch.optim.Adam, 1e-8),
}


@pytest.mark.parametrize("words", FAULTS)
def test_the_cause_is_named(words):
    [found] = alarms(run_ranks(FAULTS[words], 2 if "each process" in words else 1))
    assert found.code == "not_learning" and words in told(found)


def test_clipping_while_scaled_is_a_note_where_adam_makes_up_for_it():
    [found] = run_ranks(lambda: scaled(torch.optim.Adam), 1).findings
    assert found.severity == "note" and "before `unscale_`" in found.summary


class WithFloat32Copies(torch.optim.SGD):
    """Its updates add up out of sight, and reach a weight only now and then."""

    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            copy = self.state[weight].setdefault("copy", weight.float())
            weight.copy_(copy.sub_(weight.grad, alpha=self.defaults["lr"]))


def low_rank_adapter():
    net = Net().requires_grad_(False)
    net.adapter = nn.Sequential(nn.Linear(WIDTH, 2, bias=False), nn.Linear(2, 16, bias=False))
    nn.init.zeros_(net.adapter[1].weight)
    net.body.register_forward_hook(lambda _, args, output: output + net.adapter(args[0]))
    train(DDP(net), batches(30), torch.optim.AdamW(net.parameters(), lr=1e-4))


def converged():
    model = nn.Sequential(nn.Linear(WIDTH, 1), nn.Flatten(0))
    nn.init.ones_(model[0].weight)
    nn.init.constant_(model[0].bias, 1e-6)
    train(DDP(model), batches(30))


def an_optimizer_that_is_replaced():
    model = DDP(Net())
    unused = torch.optim.SGD(model.parameters(), lr=0.1)
    train(model, batches(60), torch.optim.Adam(unused.param_groups[0]["params"]))


def sparse_embeddings():
    torch.manual_seed(0)
    model = DDP(nn.Sequential(nn.EmbeddingBag(50_000, 1, sparse=True), nn.Flatten(0)))
    # With random targets, the loss of this model would be noise that may happen to rise.
    data = (((x.abs() * 1000).long(), torch.full_like(y, 3)) for x, y in batches(30))
    train(model, data, torch.optim.SparseAdam(list(model.parameters())))


HEALTHY = {
    "unscaled first": lambda: scaled(unscale=True),
    "a limit times the scale": lambda: scaled(limit=lambda scaler: scaler.get_scale()),
    "warm restarts": lambda: scheduled(None),
    "a cool-down to 0": lambda: scheduled(lambda step: min(1, max(0, (95 - step) / 20))),
    "a long warm-up": lambda: scheduled(lambda step: step / 1e7, 30),
    "fine-tuning": lambda: with_rate(torch.optim.SGD, 1e-6),
    "bfloat16 at a high rate": lambda: in_bfloat16(torch.optim.AdamW, 1e-2),
    "bfloat16 with copies": lambda: in_bfloat16(WithFloat32Copies, 1e-3),
    "an optimizer that starts late": lambda: two_optimizers(55),
    "LoRA": low_rank_adapter,
    "converged": converged,
    "replaced": an_optimizer_that_is_replaced,
    "sparse": sparse_embeddings,
}


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_look_alike(name):
    assert run_ranks(HEALTHY[name], 1).findings == []
