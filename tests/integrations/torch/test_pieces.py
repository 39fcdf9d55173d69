"""Tensors of any size, strides and kind are read in bounded memory, and read rightly."""

import inspect
import shutil
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from launching import python, script
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate
from torch.nn.parallel import DistributedDataParallel

import distlog
from distlog.integrations.torch.tensors import pieces
from distlog.testing import run_ranks


@st.composite
def views(draw):
    """A tensor of distinct values that is permuted, sliced and expanded."""
    shape = draw(st.lists(st.integers(0, 6), max_size=4))
    tensor = torch.arange(torch.Size(shape).numel()).view(shape)
    tensor = tensor.permute(draw(st.permutations(range(len(shape)))))
    steps = [slice(draw(st.integers(0, 1)), None, draw(st.integers(1, 2))) for _ in shape]
    tensor = tensor[tuple(steps)].unsqueeze(at := draw(st.integers(0, len(shape))))
    return tensor.expand(*tensor.shape[:at], draw(st.integers(0, 3)), *tensor.shape[at + 1 :])


@given(views(), st.integers(1, 30))
def test_the_pieces_are_small_views_that_have_all_values_in_order(tensor, max_values):
    found = list(pieces.split(tensor, max_values))
    assert max(piece.numel() for piece in found) <= max_values
    assert {piece.untyped_storage().data_ptr() for piece in found} == {
        tensor.untyped_storage().data_ptr()
    }
    assert torch.equal(torch.cat([piece.flatten() for piece in found]), tensor.flatten())


@given(views(), st.integers(1, 30))
def test_a_sample_is_small_and_the_same_whatever_the_strides(tensor, max_values):
    found = pieces.sample(tensor, max_values)
    assert found.is_contiguous() and min(tensor.numel(), 1) <= len(found) <= max_values
    assert torch.equal(found, pieces.sample(tensor.contiguous(), max_values))


@given(views())
def test_what_is_stored_has_the_same_values(tensor):
    stored, repeats = pieces.as_stored(tensor)
    assert sorted(stored.flatten().tolist() * repeats) == sorted(tensor.flatten().tolist())


def test_a_count_over_many_pieces_is_exact():
    numbers = torch.arange(3_000_000)
    assert pieces.count(
        lambda a, b: (a % 3 == 0) & (b < 2_000_000), numbers[::2], numbers[1::2]
    ) == (len(range(0, 2_000_000, 6)))


class Passing(nn.Module):
    """Hands its input to a module that can be watched."""

    def __init__(self):
        super().__init__()
        self.weight, self.seen = nn.Parameter(torch.ones(())), nn.Identity()

    def forward(self, inputs):
        self.seen(inputs)
        return self.weight * 2


def train_on(batches):
    model = DistributedDataParallel(Passing())
    for batch in batches:
        model(batch).backward()


def images():
    return torch.rand(8, 3, 160, 160, generator=torch.Generator().manual_seed(0))


def test_equal_batches_get_equal_fingerprints_whatever_their_strides():
    def job():
        batch, small = images(), torch.arange(6.0).view(2, 3)
        train_on(
            [
                [batch, small],
                [batch.contiguous(memory_format=torch.channels_last), small.t().contiguous().t()],
                [batch.repeat_interleave(2, 3)[..., ::2], small],
                [batch.flip(0), small],
                [batch, small + 1],
            ]
        )

    prints = [event.data["fingerprint"] for event in run_ranks(job, 1).events("torch.batch")]
    assert prints[0] == prints[1] == prints[2] and len(set(prints)) == 3


def test_a_tensor_of_many_pieces_is_kept_whole():
    strided = images().contiguous(memory_format=torch.channels_last)[:, :, 1:].bfloat16()
    kept = [strided, torch.tensor(True), torch.empty(0, 3), torch.arange(9)[4::5]]
    run = run_ranks(lambda: train_on([kept]), 1, watch="seen", watch_keep="10MB")
    for summary, tensor in zip(run.tensors(), kept, strict=True):
        assert summary.load().dtype == tensor.dtype and torch.equal(summary.load(), tensor)


def test_kept_tensors_take_less_than_a_tenth_of_a_small_disk():
    free_bytes = 30_000_000

    def job():
        with mock.patch.object(shutil, "disk_usage", return_value=mock.Mock(free=free_bytes)):
            train_on([torch.ones(100_000)] * 10)

    run = run_ranks(job, 1, watch="seen", watch_keep="1GB")
    kept_bytes = sum(summary.load().nbytes for summary in run.tensors() if summary.kept)
    assert 0 < kept_bytes < free_bytes / 10 and len(run.events("torch.keep_limit")) == 1


LARGE_VIEWS = f"""
import pathlib, re, shutil, torch
from torch import nn
from unittest import mock

def peak_kib():
    return int(re.search(r"VmHWM:\\s+(\\d+)", pathlib.Path("/proc/self/status").read_text())[1])

{inspect.getsource(Passing)}
def growth_kib(width):
    stored = torch.ones(width, width, dtype=torch.int32)
    before = peak_kib()
    torch.nn.parallel.DistributedDataParallel(Passing())([stored[:, 1:], stored.t()]).backward()
    return peak_kib() - before

shutil.disk_usage = lambda path: mock.Mock(free=10**12)
store = torch.distributed.HashStore()
torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
growth_kib(64)  # for the imports, and the code of the kernels
print(growth_kib(4096))
"""


@pytest.mark.slow
def test_large_views_take_little_of_the_hosts_memory():
    # A forked rank's memory would depend on the heap that earlier tests have left.
    watching = {"DISTLOG_WATCH": "seen", "DISTLOG_WATCH_KEEP": "200MB"}
    job = python(script(LARGE_VIEWS), MALLOC_MMAP_THRESHOLD_=128 * 1024, **watching).wait()
    assert int(job.stdout) < 16 * 1024  # a copy would take 64 MiB
    kept = [summary for summary in distlog.load().tensors() if summary.kept]
    assert [(summary.mean, summary.load().shape[0]) for summary in kept[2:]] == [(1, 4096)] * 2


def odd_tensors():
    plain = torch.ones(2, 2)
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    names = ["float8_e8m0fnu", "float8_e4m3fnuz", "float4_e2m1fn_x2", "bits8", "uint4"]
    dtypes = [getattr(torch, name) for name in names if hasattr(torch, name)]
    return [
        plain.to_sparse(),
        plain.to_sparse_csr(),
        torch.nested.nested_tensor([plain, plain[:1]]),
        torch.nested.nested_tensor([plain, plain[:1]], layout=torch.jagged),
        plain.cfloat(),
        plain.cfloat().conj().imag,
        plain.to("meta"),
        plain[:0],
        plain[0, 0],
        plain.to(torch.uint16).t(),
        plain.to(torch.float8_e4m3fn).expand(20_000, 2, 2),
        DTensor.from_local(plain, mesh, [Replicate()]),
        nn.UninitializedParameter(),
        *(torch.ones(2, 2, dtype=torch.uint8).view(dtype) for dtype in dtypes),
    ]


@pytest.mark.every_torch
def test_odd_inputs_cause_no_error_and_the_readable_ones_are_summarised():
    def job():
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            batches = [[tensor] for tensor in odd_tensors()]
        train_on(batches)

    run = run_ranks(job, 1, watch="seen", watch_every=1, watch_keep="1MB")
    means = {summary.dtype: summary.mean for summary in run.tensors()}
    assert means["float32"] == means["uint16"] == means["float8_e4m3fn"] == 1


def test_a_watched_module_inside_vmap_is_left_alone():
    class Mapping(Passing):
        def forward(self, inputs):
            return (torch.vmap(self.seen)(inputs) * self.weight).sum()

    def job():
        DistributedDataParallel(Mapping())(torch.ones(3, 2)).backward()

    assert run_ranks(job, 1, watch="seen").tensors() == []


def test_a_mode_of_the_jobs_sees_no_fingerprint_or_summary():
    class Noting(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if any(arg is batch for arg in args):
                seen.append(function)
            return function(*args, **(kwargs or {}))

    batch, seen = torch.ones(3), []

    def job():
        with Noting():
            train_on([batch])
        assert seen == []

    run = run_ranks(job, 1, watch="seen")
    assert run.tensors() and run.events("torch.batch")
