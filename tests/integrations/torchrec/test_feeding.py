"""What TorchRec's pipelines do with their data between epochs and evaluations."""

import contextlib
import dataclasses
import itertools

import pytest
import torch
from ddp_job import Net, samples
from launching import alarms, told
from torch.utils.data import DataLoader, Dataset
from torchrec.distributed import TrainPipelineBase, TrainPipelineSparseDist
from torchrec.streamable import Pipelineable

from distlog.analysis.findings import examine
from distlog.analysis.record import Record
from distlog.testing import run_ranks


@dataclasses.dataclass
class Batch(Pipelineable):
    x: torch.Tensor
    y: torch.Tensor
    is_held_out: torch.Tensor

    def to(self, device, non_blocking=False):
        return self

    def record_stream(self, stream):
        pass


class Batches(Dataset):
    def __init__(self, count, is_held_out):
        self.count, self.is_held_out = count, is_held_out

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return Batch(*samples(16, 2 * index + self.is_held_out), torch.tensor(self.is_held_out))


class Model(Net):
    def forward(self, batch):
        loss = (self.head(self.body(batch.x)).squeeze(1) - batch.y).square().mean()
        return loss, batch.is_held_out


def loader(count, is_held_out=False, **options):
    return DataLoader(Batches(count, is_held_out), None, **options)


def start(kind=TrainPipelineSparseDist):
    model = Model()
    return model, kind(model, torch.optim.SGD(model.parameters(), lr=0.01), torch.device("cpu"))


def drain(pipeline, batches, most=None):
    """Returns whether each batch was held out."""
    flags = []
    with contextlib.suppress(StopIteration):
        while len(flags) != most:
            flags.append(bool(pipeline.progress(batches)))
    return flags


def cut_short(pipeline, held_out, data):
    drain(pipeline, iter(held_out), most=3)


def cut_short_list(pipeline, held_out, data):
    drain(pipeline, iter(list(held_out)), most=3)


def emptied(pipeline, held_out, data):
    drain(pipeline, itertools.islice(held_out, 3))


def on_training_data(pipeline, held_out, data):
    drain(pipeline, iter(data), most=3)


def fetching_ahead(pipeline, held_out, data):
    drain(pipeline, itertools.chain(held_out, itertools.islice(data, 2)), most=len(held_out))


def fetching_ahead_from_a_list(pipeline, held_out, data):
    drain(pipeline, iter([*held_out, *list(data)[:2]]), most=len(held_out))


def cleared(pipeline, held_out, data):
    cut_short(pipeline, held_out, data)
    pipeline.batches.clear()
    pipeline.contexts.clear()


@pytest.mark.parametrize(
    ("evaluations", "leaked", "outcome"),
    [
        ([cut_short, cut_short_list], 4, "found"),
        ([emptied, on_training_data, fetching_ahead, cleared], 0, "clear"),
        ([fetching_ahead_from_a_list], 0, "unknown"),
    ],
    ids=["leaks", "healthy", "untraced"],
)
def test_batches_that_an_evaluation_leaves_in_the_pipeline(evaluations, leaked, outcome):
    def job():
        (model, pipeline), data, held_out = start(), loader(6), loader(8, True)
        trained = drain(pipeline, iter(data))
        for evaluate in evaluations:
            model.eval()
            evaluate(pipeline, held_out, data)
            model.train()
            trained += drain(pipeline, iter(data))
        assert sum(trained) == leaked

    diagnosis = examine(Record(run_ranks(job, 1).path))
    found = [finding for finding in diagnosis.findings if finding.severity != "note"]
    assert {one.code: one.outcome for one in diagnosis.checked}["trained_on_eval"] == outcome
    assert [(f.code, f.step) for f in found] == ([("trained_on_eval", 6)] if leaked else [])
    assert all(f"{leaked} batches" in told(finding) for finding in found)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (TrainPipelineBase, {}),
        (TrainPipelineSparseDist, {"num_workers": 1, "persistent_workers": True}),
    ],
    ids=["base", "persistent"],
)
def test_a_pipeline_that_remembers_the_end_of_its_data(kind, options):
    def job():
        (_, pipeline), data = start(kind), loader(6, **options)
        assert [len(drain(pipeline, iter(data))) for _ in range(2)] == [6, 0]

    [found] = alarms(run_ranks(job, 1))
    assert (found.code, found.step) == ("empty_epoch", 6) and "reset()" in found.advice


def test_a_model_that_stays_in_evaluation_mode():
    def job():
        (model, pipeline), data = start(), loader(6)
        for _ in range(3):
            drain(pipeline, iter(data))
            model.eval()
            drain(pipeline, iter(loader(2, True)))

    [found] = alarms(run_ranks(job, 1))
    assert (found.code, found.step) == ("empty_epoch", 6) and "model.train()" in found.advice


def test_chunks_until_one_is_empty_and_a_wait_for_new_data_are_healthy():
    def job():
        (_, pipeline), data = start(), iter(loader(6))
        for count in (3, 0, 0, 3):
            drain(pipeline, iter(list(loader(count))))
        while drain(pipeline, itertools.islice(data, 3)):
            pass

    assert not alarms(run_ranks(job, 1))
