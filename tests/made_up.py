"""Small records of jobs that never ran, for testing what is made of a record."""

import itertools
from pathlib import Path

from launching import alarms
from msgspec.structs import replace

import distlog
from distlog.events import job, measured, sharding
from distlog.store import layout
from distlog.store.spool import Spool

START_US = 1_760_000_000_000_000
WHERE = {"call": 0, "module": "sparse"}
_numbers = itertools.count()


class MadeUp:
    """A torchrun job on one host. Each event comes a second after the one before."""

    def __init__(self, ranks=2, launcher="torchrun", format=layout.FORMAT):
        self.path, self.attempt = Path(f"made-up-{next(_numbers)}"), -1
        layout.create_run(self.path, replace(layout.Identity.new("made-up"), format=format))
        self.folder = self.path / layout.SPOOLS / layout.new_folder()
        self.us, self._launcher, self._spools = START_US, launcher, {}
        self.restart(ranks)

    def restart(self, ranks=2):
        self.attempt, self.ranks, self._exited = self.attempt + 1, range(ranks), set()
        about = {"command": ["train.py"], "cwd": ".", "versions": {}, "environment": {}}
        self.by_launcher(job.Start(launcher=self._launcher, world_size=ranks, **about))
        return self.add(job.Process(host="host-a", pid=1))

    def spool(self, rank):
        writer = layout.Writer(self.attempt, rank, 1, "abcdef")
        return self._spools.setdefault(writer, Spool(self.folder, writer, 1 << 30))

    def add(self, payload, step=None, ranks=None):
        self.us += 1_000_000
        for rank in self.ranks if ranks is None else ranks:
            self.spool(rank).emit(payload, step, self.us)
        return self

    def by_launcher(self, payload):
        return self.add(payload, ranks=[None])

    def exits(self, rank, code, state=None, **fields):
        self._exited.add(rank)
        return self.by_launcher(job.Exit(rank=rank, code=code, state=state, **fields))

    def raises(self, rank, message, step=3, type="ValueError", state=None):
        state = state or at(step)
        failure = job.Failure(
            origin="uncaught",
            type=type,
            message=message,
            traceback=f"{job.TRACEBACK}\n{type}: {message}\n",
            stack=[f"train.py:{len(message)} in main"],
            state=state,
        )
        return self.add(failure, step, [rank]).exits(rank, 1, state)

    def ends(self):
        """The ranks that have not exited do so with 0."""
        for rank in set(self.ranks) - self._exited:
            self.exits(rank, 0)
        return self

    def load(self):
        self.ends()
        for spool in self._spools.values():
            spool.close()
        return distlog.load(self.path)

    def alarms(self):
        return [(finding.code, finding.ranks) for finding in alarms(self.load())]


def at(step, waiting=False, enqueued=10, stack=("train.py:7 in main",), us=START_US + 10**9):
    counts = job.Collectives(enqueued=enqueued, completed=enqueued - waiting)
    seen = job.Snapshot(us=us, stack=list(stack), collectives=counts, waiting=waiting)
    return job.RankState(step=step, phase="forward", beats=step, snapshot=seen)


def table(name, rows=1000):
    kinds = {"module_type": "EmbeddingBagCollection", "sharder": "Sharder", "dtype": "FP32"}
    return sharding.TableConfig(
        name=name, module="sparse", rows=rows, dim=16, features=[name], **kinds
    )


def placement(name, rank, estimated_bytes=64_000):
    storage = sharding.Storage(ddr_bytes=estimated_bytes)
    estimate = sharding.Estimate(storage=storage, total_ms=1, terms_ms={})
    shard = sharding.Shards(rank=rank, offsets=[0, 0], sizes=[1000, 16], estimate=estimate)
    how = {"sharding_type": "table_wise", "compute_kernel": "fused"}
    return sharding.Placement(name=name, module="sparse", shards=[shard], **how)


def applied(**owners):
    """Whole tables, each on the rank that is given for its name."""
    return sharding.Sharding(
        **WHERE,
        route="DistributedModelParallel",
        group="0-1",
        device="cpu",
        sharder=sharding.Component(name="Sharder", module="torchrec"),
        tables=[table(name) for name in owners],
        plan=[placement(name, rank) for name, rank in owners.items()],
    )


def planned(plan, world_size=2, capacity_bytes=1 << 30, **fields):
    capacity = [sharding.Storage(ddr_bytes=capacity_bytes)]
    topology = sharding.Topology(
        world_size=world_size, local_world_size=2, compute_device="cpu", capacity=capacity
    )
    fields = {"batch_size": 8, "tables": plan.tables, "plan": plan.plan, **fields}
    return sharding.PlannerCall(planner="Planner", duration_ms=1, topology=topology, **fields)


def batch(**ids_per_sample):
    ids = {name: 8 * count for name, count in ids_per_sample.items()}
    return measured.Inputs(**WHERE, samples=8, ids=ids)
