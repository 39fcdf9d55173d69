"""Unusual weights, losses and graphs cause no error, no warning and no finding."""

import contextlib
import gc
import warnings

import pytest
import torch
from ddp_job import DDP, Net, batches, train
from launching import cli_json
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.nn.utils.stateless import _reparametrize_module
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from versions import FSDP2_ON_CPU

import distlog
from distlog.integrations.torch import checksums, root_model
from distlog.testing import run_ranks

pytestmark = pytest.mark.every_torch


def points(run):
    series = cli_json("metrics", run.path, "--rank=0")["series"]
    return {one["name"]: one["points"] for one in series}


def test_a_deep_graph_is_freed_and_none_of_its_nodes_got_an_object():
    def job():
        rate, level = nn.Parameter(torch.ones(1)), torch.ones(1)
        for _ in range(40_000):
            level = level - 0 * rate * level
        level.sum().backward()
        assert not [item for item in gc.get_objects() if type(item).__name__ == "SubBackward0"]
        del level

    assert points(run_ranks(job, 1)) == {"loss": [[0, 1]]}


@pytest.mark.parametrize("detached", [False, True])
def test_weights_that_are_swapped_for_computed_ones_are_not_taken_for_the_models(detached):
    def job(rank):
        model = DDP(Net())

        def inner_pass(step):
            fast = {name: w * (2 + rank) for name, w in model.module.named_parameters()}
            if detached:
                fast = {name: weight.detach().requires_grad_() for name, weight in fast.items()}
            with _reparametrize_module(model.module, fast):
                (model.module(torch.ones(1, 8)).sum() * 0).backward()

        with warnings.catch_warnings(record=True) as seen:
            warnings.simplefilter("always")
            train(model, batches(12), after_step=inner_pass)
        assert seen == []

    run = run_ranks(job, 2)
    assert not [finding for finding in run.findings if finding.code == "replica_drift"]
    assert {event.data["updates"] for event in run.events("torch.checksums")} == set(range(12))


def test_a_weight_that_ddp_held_can_still_be_swapped():
    def job():
        net = Net()
        train(DDP(net), batches(2))
        gc.collect()
        torch.utils.swap_tensors(net.head.bias, nn.Parameter(torch.zeros(1)))

    assert run_ranks(job, 1).findings == []


class Hollow(torch.Tensor):
    """Has a shape and no memory, like a quantized weight that keeps its bits elsewhere."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls):
        return torch.Tensor._make_wrapper_subclass(cls, (64, 64))

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        assert function is torch.ops.aten.detach.default
        return Hollow()


class Tagged(nn.Parameter):
    pass


def test_each_kind_of_weight_is_checked_or_left_out():
    ones = torch.ones(2, 3)
    checked = {
        "float8": ones.to(torch.float8_e4m3fn),
        "integer": ones.long(),
        "boolean": ones.bool(),
        "scalar": torch.tensor(1.0),
        "empty": torch.ones(0, 3),
    }
    left_out = {
        "meta": ones.to("meta"),
        "sparse": ones.to_sparse(),
        "complex": ones.cfloat(),
        "hollow": Hollow(),
    }

    def job():
        model = DDP(net := Net())
        for name, tensor in (checked | left_out).items():
            net.register_parameter(name, nn.Parameter(tensor, requires_grad=False))
        net.tagged, net.lazy = Tagged(ones, requires_grad=False), nn.LazyLinear(2)
        with torch.inference_mode():
            net.inferred = nn.Parameter(torch.ones(2), requires_grad=False)
        train(model, batches(3))

    run = run_ranks(job, 1)
    names = {weight[0] for weight in run.events("torch.checked_weights")[0].data["weights"]}
    assert names == {*checked, "tagged", "inferred", *dict(Net().named_parameters())}
    assert run.findings == [] and len(run.events("torch.checksums")) == 3


def complex_loss(model, x):
    (model(x).sum() * 1j).backward(torch.tensor(1j))


def many_values(model, x):
    model(x).backward(torch.ones(len(x)))


def two_losses(model, x):
    output = model(x)
    torch.autograd.backward([output.sum(), output.mean()])


def no_loss(model, x):
    torch.autograd.backward([])


def sparse_gradient(model, x):
    table = nn.Embedding(4, 8, sparse=True)
    optimizer = torch.optim.SparseAdam(table.parameters())
    model(table(torch.arange(4))).sum().backward()
    optimizer.step()


def sparse_loss(model, x):
    loss = model(x).sum().to_sparse()
    loss.backward(torch.ones(()).to_sparse())


def transformed(model, x):
    torch.func.vmap(torch.func.grad(lambda row: model.module(row[None]).sum()))(x)


def on_meta(model, x):
    nn.Linear(8, 1, device="meta")(x.to("meta")).sum().backward()


def on_fake_tensors(model, x):
    with FakeTensorMode():
        net = nn.Linear(8, 1)
        optimizer = torch.optim.SGD(net.parameters())
        net(torch.ones(8)).sum().backward()
        optimizer.step()


def in_inference_mode(model, x):
    loss = model(x).sum()
    with torch.inference_mode():
        loss.backward()


def second_order(model, x):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model.module(x).square().sum().backward(create_graph=True)


def with_meta_as_default(model, x):
    with torch.device("meta"):
        model(x).sum().backward()


def stepped_by_a_lazy_model(model, x):
    lazy = nn.Sequential(nn.LazyLinear(1))
    lazy.spare = nn.Identity()
    lazy.spare.unused = nn.LazyLinear(1)
    optimizer = torch.optim.SGD(lazy.parameters())
    root_model.adopt(lazy, lazy, "none")
    lazy(x).sum().backward()
    optimizer.step()


@pytest.mark.parametrize(
    "one_pass",
    [
        complex_loss,
        many_values,
        two_losses,
        no_loss,
        sparse_gradient,
        sparse_loss,
        transformed,
        on_meta,
        on_fake_tensors,
        in_inference_mode,
        second_order,
        with_meta_as_default,
        stepped_by_a_lazy_model,
    ],
)
def test_an_unusual_backward_pass_is_no_error_of_distlogs(one_pass, capfd):
    def job():
        model = DDP(Net())
        for x, _ in batches(3):
            one_pass(model, x)

    assert run_ranks(job, 1).findings == []
    assert "distlog:" not in capfd.readouterr().err


@pytest.mark.parametrize("base", [TorchFunctionMode, TorchDispatchMode])
def test_a_mode_of_the_jobs_sees_none_of_distlogs_operations(base):
    class Counting(base):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function.__name__ not in ("_set_grad_enabled", "__get__"):  # they compute nothing
                seen.append(function.__name__)
            return function(*args, **kwargs or {})

        __torch_dispatch__ = __torch_function__

    def operations(wrap):
        seen.clear()
        net = Net()
        wrap(net)
        optimizer, data = torch.optim.SGD(net.parameters()), list(batches(4, part=0))
        with Counting():
            for x, _ in data:
                net(x).sum().backward()
                distlog.metric("norm", nn.utils.clip_grad_norm_(net.parameters(), 1))
                optimizer.step()
        return list(seen)

    def job():
        assert operations(lambda net: root_model.adopt(net, net, "none")) == plain

    seen = []
    plain = operations(lambda net: None)
    assert run_ranks(job, 1).events("torch.checksums")


@pytest.mark.parametrize("set_to_none", [False, True])
def test_a_gans_two_losses_are_told_apart_by_the_gradients_that_they_change(set_to_none):
    def job():
        maker, judge = nn.Linear(2, 2), nn.Linear(2, 1)
        optimizers = [torch.optim.SGD(net.parameters()) for net in (judge, maker)]
        for step in range(4):
            distlog.step(step)
            for number, optimizer in enumerate(optimizers):
                optimizer.zero_grad(set_to_none=set_to_none)
                for _ in range(2):
                    with contextlib.nullcontext() if number else torch.no_grad():
                        made = maker(torch.ones(2))
                    (judge(made).sum() * 0 + number).backward()
                optimizer.step()

    found = points(run_ranks(job, 1))
    assert found.keys() == {"loss", "loss_2", "lr", "lr_2"}
    # A step's loss is the sum of its two passes.
    assert [found["loss"], found["loss_2"]] == [[[step, n] for step in range(4)] for n in (0, 2)]


@FSDP2_ON_CPU
def test_passes_that_leave_no_gradient_to_see_keep_their_models_series():
    def job():
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        model = Net()
        fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
        optimizer = torch.optim.SGD(model.parameters())
        for number, (x, _) in enumerate(batches(9)):
            model.set_requires_gradient_sync(number % 3 == 2)
            model(x).square().mean().backward()
            if number % 3 == 2:
                optimizer.step()
                optimizer.zero_grad()

    found = points(run_ranks(job, 2))
    assert found.keys() == {"loss", "lr"} and len(found["loss"]) == 3  # one for each update


def test_checksums_are_each_weights_sum_and_norm_whatever_its_layout():
    whole = torch.arange(120.0).view(2, 3, 4, 5)
    weights = [whole, whole.permute(0, 3, 1, 2), whole[:, 1:, ::2], whole[:1].expand(7, 3, 4, 5)]
    weights += [torch.tensor(-3.0), torch.ones(0), whole.half(), torch.ones(500, 500)]
    weights += [torch.full((100, 100), float(number)) for number in range(30)]  # over one pack
    found = []
    checksums.take(weights, lambda *figures: found.extend(figures))
    assert found[0] == [weight.double().sum().item() for weight in weights]
    assert found[1] == pytest.approx([weight.double().norm().item() for weight in weights])


def test_a_nan_spoils_only_its_own_weights_checksum():
    found = []
    checksums.take(
        [torch.tensor([torch.nan]), torch.ones(4)], lambda *figures: found.extend(figures)
    )
    assert str(found) == "[[nan, 4.0], [nan, 2.0]]"


@pytest.mark.parametrize("columns", [3000, 2000])
def test_a_large_weights_sample_is_evenly_spaced(columns):
    def checksum():
        found = []
        checksums.take([weight], lambda sums, norms: found.extend(sums))
        return found[0]

    weight = torch.ones(2048, 3000)[:, :columns]
    before = checksum()
    assert 2**18 < before <= 2**20
    weight[-100:] = 2
    assert checksum() == pytest.approx(before * (1 + 100 / 2048), rel=0.01)
