"""Under 2D sharding, replicas of a table may differ until a `sync()` is overdue."""

import pytest
from made_up import MadeUp, applied
from msgspec.structs import replace

from distlog.analysis.findings import examine
from distlog.analysis.findings.learning import table_drift
from distlog.analysis.record import Record
from distlog.events.collectives import CallSite
from distlog.events.job import Integrations
from distlog.events.tables import ShardSum, Sync, TableSums, TwoDimensions


def replicas(batches, syncs=0, sum_of=lambda batch, rank: batch + rank):
    made = MadeUp()
    for rank in made.ranks:
        made.add(replace(applied(a=rank), group=str(rank), global_ranks=True), ranks=[rank])
    made.add(TwoDimensions(call=0, settings={}))
    if syncs:
        made.add(Sync(call=0, syncs=syncs, batches=batches[0] - 1), batches[0] - 2)
    for batch in batches:
        for rank in made.ranks:
            where = {"module": "sparse", "table": "a", "offsets": [0, 0], "values": 16_000}
            shard = ShardSum(**where, sum=sum_of(batch, rank), norm=1)
            made.add(TableSums(call=0, batches=batch, syncs=syncs, shards=[shard]), batch, [rank])
    return made


def drifts(made):
    return "replica_drift" in [code for code, _ in made.alarms()]


@pytest.mark.parametrize(
    ("batches", "syncs", "expected"),
    [
        ([1, 64], 0, True),
        ([1, 20], 0, False),  # a trial run
        ([112, 1024], 1, False),
        ([112, 4096], 100, True),  # the calls have stopped
        ([5120, 9728], 1, False),  # one for each epoch
    ],
)
def test_a_sync_is_overdue(batches, syncs, expected):
    assert drifts(replicas(batches, syncs)) == expected


def test_a_job_that_failed_early_may_not_have_reached_its_first_sync():
    assert not drifts(replicas([1, 64]).raises(0, "no", step=70))
    assert drifts(replicas([1, 4096]).raises(0, "no", step=5000))


def test_tables_that_meet_by_other_means_or_do_not_train_are_healthy():
    assert not drifts(replicas([1, 10, 64], sum_of=lambda batch, rank: batch + batch % 10 * rank))
    assert not drifts(replicas([1, 64], sum_of=lambda batch, rank: rank))


@pytest.mark.parametrize("name", ["torchrec.replication", "torchrec.inputs"])
def test_replicas_that_a_disabled_integration_left_uncompared_are_not_clear(name):
    made = replicas([]).add(Integrations(disabled=[name]))
    scope = table_drift.CHECK.codes["replica_drift"]
    [lack] = [fact(Record(made.load().path)) for fact in scope.needs]
    assert name in lack.reason and not lack.is_needless


def test_the_scripts_own_all_reduce_of_a_table_leaves_it_unknown():
    call = {"op": "all_reduce", "dtype": "float32", "first_values": 16_000, "site": "train.py:9"}
    made = replicas([1, 64]).add(CallSite(number=0, group=0, **call), 50)
    diagnosis = examine(Record(made.load().path))
    assert "replica_drift" not in [finding.code for finding in diagnosis.findings]
