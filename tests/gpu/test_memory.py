"""Recording takes at most 16 MiB of a GPU, whatever the tensors, and never waits for it."""

import contextlib
import gc
import types
import weakref

import fake_gpu
import pytest
import torch
from on_gpus import gpu_case, on_gpus
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from distlog.integrations.torch import readback

MIB = 2**20
ALLOWED_BYTES = 16 * MIB
DEVICE = torch.device("cuda", 1)  # never the current one, so that a stray context shows
IDS = 6_000_000


def empty(*shape, dtype=torch.float32):
    return torch.empty(*shape, dtype=dtype, device=DEVICE)


@contextlib.contextmanager
def within_bounds():
    torch.cuda.reset_peak_memory_stats(DEVICE)
    held, calls = torch.cuda.memory_allocated(DEVICE), fake_gpu.counts(DEVICE)
    yield
    calls = fake_gpu.counts(DEVICE) - calls
    assert (calls["syncs"], calls["blocking_copies"]) == (0, 0)
    torch.cuda.synchronize(DEVICE)
    readback.drain()
    assert torch.cuda.max_memory_allocated(DEVICE) - held <= ALLOWED_BYTES
    assert fake_gpu.contexts() == [DEVICE.index]


def on_one_gpu(job, **settings):
    def main(rank):
        torch.distributed.init_process_group("gloo")
        job()

    return on_gpus(main, 1, backend=None, **settings).run


class Passing(nn.Module):
    """Its weight is on the host, so all that happens on the GPU is distlog's doing."""

    def __init__(self):
        super().__init__()
        self.weight, self.seen = nn.Parameter(torch.ones(())), nn.Identity()

    def forward(self, inputs):
        self.seen(inputs)
        return self.weight * 2


def test_an_expanded_mask_leaves_the_jobs_peak_as_it_was():
    on, off = (gpu_case("healthy_expanded_input", 1, recorded=is_on) for is_on in (True, False))
    assert on.results[0]["peak_bytes"] - off.results[0]["peak_bytes"] <= MIB
    assert on.alarms == [] and on.run.events("torch.batch")


def large_inputs():
    return {
        "expanded": empty(1, 1, 2048, 2048, dtype=torch.bfloat16).expand(1, 32, 2048, 2048),
        "sliced": empty(2048, 4096)[:, 1:],
        "transposed": empty(2048, 4096, dtype=torch.float64).t(),
        "channels_last": empty(64, 224, 224, 3).permute(0, 3, 1, 2),
        "long_rows": empty(2, 2**23, dtype=torch.int32)[:, ::2],
        "windows": empty(2**14).unfold(0, 1024, 1),
        "mask": empty(2**24, dtype=torch.bool),
        "float8": empty(4096, 4096, dtype=torch.float8_e4m3fn).t(),
    }


def many_inputs():
    return [[empty(2**14 + 1, 2)[:, 0] for _ in range(200)] for _ in range(2)]


@pytest.mark.parametrize(("inputs", "count"), [(large_inputs, 8), (many_inputs, 400)])
def test_fingerprints_and_summaries_are_bounded_and_hold_no_tensor(inputs, count):
    def job():
        model, batch = DistributedDataParallel(Passing()), inputs()
        fake_gpu.busy(1, DEVICE)  # so that nothing is read back meanwhile
        with within_bounds():
            model(batch).backward()
            del batch
            assert torch.cuda.memory_allocated(DEVICE) < MIB

    run = on_one_gpu(job, watch="seen")
    assert len(run.tensors()) == count and len(run.events("torch.batch")) == 1


def test_keeping_a_large_tensor_is_bounded():
    def job():
        model, batch = DistributedDataParallel(Passing()), empty(2048, 4096)[:, 1:]
        with within_bounds():
            model(batch).backward()

    [summary] = on_one_gpu(job, watch="seen", watch_keep="40MB").tensors()
    assert summary.load().shape == (2048, 4095)


def test_a_small_batch_is_fingerprinted_with_no_kernel():
    def job():
        model = DistributedDataParallel(Passing())
        batches = [torch.full((16, 8), value).to(DEVICE) for value in (1, 2, 1)]
        before = fake_gpu.counts(DEVICE)
        for batch in batches:
            model(batch).backward()
        assert (fake_gpu.counts(DEVICE) - before)["launches"] == 0

    first, second, third = (e.data["fingerprint"] for e in on_one_gpu(job).events("torch.batch"))
    assert first == third != second


def test_torchrec_batches_and_tables_are_read_within_the_bounds():
    """One job for all the checks, since importing TorchRec takes seconds."""

    def job():
        with torch.cuda.device(DEVICE):
            import torchrec  # noqa: F401
        for check in (check_ids, count_ids, count_ids_of_many_tables, count_rows):
            check()

    run = on_one_gpu(job)
    methods = [event.data["method"] for event in run.events("torchrec.remapping")]
    assert methods == ["hash_zch", "zch", "itep"]


def huge_batches():
    from torchrec import KeyedJaggedTensor

    keys, lengths = ["a", "b"], empty(IDS, dtype=torch.int32)
    strided = empty(IDS, 2, dtype=torch.int32)[:, 0]
    uneven = [[IDS - 5], [5]]
    return [
        KeyedJaggedTensor(keys, empty(IDS, dtype=torch.int64), lengths=lengths),
        KeyedJaggedTensor(keys, strided, offsets=empty(IDS + 1, dtype=torch.int32)),
        KeyedJaggedTensor(keys, strided, lengths=lengths, stride_per_key_per_rank=uneven),
    ]


def check_ids():
    from distlog.integrations.torchrec import id_checks, jagged

    table = types.SimpleNamespace(name="t", features=["a", "b"], rows=100, remapped_by=None)
    checks = id_checks.IdChecks(types.SimpleNamespace(module="bags", tables=[table]))
    for features in huge_batches():
        with within_bounds():
            checks.check_range(features, jagged.key_ends(features), 0)


def counter_of(tables):
    from distlog.integrations.torchrec.id_counting import CountedShard, Counter

    return Counter([CountedShard(f"t{number}", 0, 0, None, False) for number in range(tables)])


def count_ids():
    counter, batches, found = counter_of(2), huge_batches(), []
    values = weakref.ref(batches[0].values())
    with within_bounds():
        fake_gpu.busy(1, DEVICE)
        while batches:
            counter.add(batches.pop())
        gc.collect(0)
        assert values() is None and torch.cuda.memory_allocated(DEVICE) < MIB
        before = fake_gpu.counts(DEVICE)
        counter.summarise(found.extend)
        assert (fake_gpu.counts(DEVICE) - before)["launches"] == 0  # as the exit needs it
    assert [shard.table for shard in found] == ["t0", "t1"]


def count_ids_of_many_tables():
    from torchrec import KeyedJaggedTensor

    keys, ids = [f"f{number}" for number in range(250)], empty(500_000, dtype=torch.int32)
    counters = [counter_of(len(keys)) for _ in range(8)]
    with within_bounds():
        for counter in counters:
            counter.add(KeyedJaggedTensor(keys, ids, lengths=ids))


def count_rows():
    """The modules' own kernels need results, so these stand-ins only have their large tensors."""
    from torchrec import JaggedTensor, KeyedJaggedTensor

    from distlog.integrations.torchrec import hash_zch, itep, zch

    rows, uses = empty(IDS, 2, dtype=torch.int64), empty(IDS)
    module = nn.Module()
    vars(module).update(_name="t", _zch_size=IDS, _start_bucket=0, _output_global_offset=0)
    vars(module).update(_current_iter=0, idx_to_table_name={0: "t"}, feature_table_map={"f": 0})
    features = KeyedJaggedTensor(
        ["f"], rows[:, 0], lengths=rows[:1, 1], length_per_key=[IDS], offset_per_key=[0, IDS]
    )
    with within_bounds():
        hash_zch._record(module, hash_zch._Seen(), rows)
        zch._count_overflow(module, {"f": JaggedTensor(rows[:, 0], lengths=rows[:1, 1])})
        itep._count_unmapped(module, features, 0)
        itep._rows_in_use(rows[:, 0], uses)
