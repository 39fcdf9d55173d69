"""These are the facts that checks need. Each is a function that says why the record lacks it."""

from collections.abc import Callable
from typing import NamedTuple

from distlog.analysis.collectives import reading
from distlog.analysis.integrations import ATTACHED, UNUSED, integrations
from distlog.analysis.record import Record
from distlog.analysis.timing import stretches
from distlog.analysis.timing.times import TIMES
from distlog.analysis.training.evictions import evictions
from distlog.analysis.training.ids import table_ids
from distlog.analysis.training.metrics import losses, trained_steps
from distlog.analysis.wording import count, listing
from distlog.events.learning import Batch
from distlog.events.measured import Allocation, Inputs, Pipelining
from distlog.events.ranks import name_ranks
from distlog.events.setup import Replica
from distlog.events.sharding import PlannerCall, Sharding
from distlog.events.tensors import Features
from distlog.events.timing import MemorySeries
from distlog.events.training import Remapping


class Lack(NamedTuple):
    """Says why a check has nothing, or not enough, to compare."""

    reason: str  # it completes the sentence "This was not checked, since ..."
    is_needless: bool = False  # the job has no such thing, so it cannot have the fault either


Fact = Callable[[Record], Lack | None]


def require(found: object, reason: str) -> Lack | None:
    return None if found else Lack(reason)


def applies(record: Record, found: object, reason: str) -> Lack | None:
    """An empty `found` means that the check does not apply, if some rank's record is whole."""
    if found:
        return None
    whole = (w for w in record.manifest.writers if not (w.lost or w.damaged_lines))
    if any(writer.rank is not None for writer in whole):
        return Lack(reason, is_needless=True)
    return whole_record(record) or Lack("no rank recorded anything")


def attached(record: Record, *names: str) -> Lack | None:
    """None of these integrations was disabled or unavailable."""
    off = [
        f"{known.name} is {known.state}"
        for known in record.derived(integrations)
        if known.name in names and known.state not in (ATTACHED, UNUSED)
    ]
    return Lack(listing(off)) if off else None


def is_attached(record: Record, name: str) -> bool:
    """A run from before the integration existed does not list it."""
    return any((one.name, one.state) == (name, ATTACHED) for one in record.derived(integrations))


def whole_record(record: Record) -> Lack | None:
    """Every rank's events arrived and can be read. Every check needs this, without naming it.

    The byte budget is no lack, since it drops log lines and leaves every series whole.
    """
    if missing := record.manifest.attempts[-1].missing_ranks:
        return Lack(f"nothing arrived from {name_ranks(missing)}")
    writers = [w for w in record.manifest.writers if w.lost or w.damaged_lines]
    ranks = {writer.rank for writer in writers if writer.rank is not None}
    ranks |= {rank for event in record.unreadable() for rank in event.ranks}
    return Lack(f"events of {name_ranks(ranks)} were lost") if ranks else None


def several_ranks(record: Record) -> Lack | None:
    if record.manifest.most_ranks > 1:
        return None
    return Lack("the job has one rank", is_needless=True)


def endings(record: Record) -> Lack | None:
    """The record shows how each rank ended, or that the job still runs."""
    partial = record.manifest.attempts[-1].partial_ranks
    if partial and not record.is_running:
        return Lack(f"the end of {name_ranks(partial)} is missing")
    return None


def exceptions(record: Record) -> Lack | None:
    return attached(record, "process.exceptions")


def stack_samples(record: Record) -> Lack | None:
    return attached(record, "process.watchdog")


def collectives(record: Record) -> Lack | None:
    ledgers = record.derived(reading.ledgers_of).values()
    comparable = any(len(group.issued) > 1 for ledger in ledgers for group in ledger.groups)
    return attached(record, "torch.ledger.calls") or require(
        comparable, "no two ranks' collectives were recorded"
    )


def replicas(record: Record) -> Lack | None:
    return attached(record, "torch.replicas") or require(
        record.typed(Replica), "no DDP or FSDP model was recorded"
    )


def loss(record: Record) -> Lack | None:
    found = any(losses(record, attempt.number) for attempt in record.manifest.attempts)
    return attached(record, "metrics.loss", "torch.backward") or require(
        found, "no loss was recorded"
    )


def trained_for(least_steps: int) -> Fact:
    """Some attempt has a loss for so many steps."""

    def fact(record: Record) -> Lack | None:
        steps = max(trained_steps(record, one.number) for one in record.manifest.attempts)
        reason = f"the job trained for only {count(steps, 'step')}"
        return loss(record) or require(steps >= least_steps, reason)

    return fact


def batches(record: Record) -> Lack | None:
    return attached(record, "torch.root_model", "torch.batches") or require(
        Batch.kind in record.kinds, "no training batch was recorded"
    )


def step_times(record: Record) -> Lack | None:
    """The last attempt has steady steps, and their time is divided into parts."""
    attempt = record.manifest.attempts[-1].number
    query = f"SELECT true FROM times WHERE attempt = {attempt} AND is_steady LIMIT 1"
    is_timed = stretches.is_divided(record) and list(record.select(TIMES, query))
    return require(is_timed, "no steps were timed")


def data_waits(record: Record) -> Lack | None:
    return attached(record, "torch.loaders", "process.watchdog") or record.derived(step_times)


def memory_series(record: Record) -> Lack | None:
    return attached(record, "process.memory", "process.watchdog") or require(
        MemorySeries.kind in record.kinds, "no memory samples were recorded"
    )


def planner_calls(record: Record) -> Lack | None:
    return attached(record, "torchrec.planner") or applies(
        record, record.typed(PlannerCall), "the job called no TorchRec planner"
    )


def sharded_tables(record: Record) -> Lack | None:
    return attached(record, "torchrec.sharding") or applies(
        record, record.typed(Sharding), "the job sharded no table"
    )


def table_inputs(record: Record) -> Lack | None:
    return (
        attached(record, "torchrec.inputs")
        or sharded_tables(record)
        or require(record.typed(Inputs), "no batch of a sharded module was sampled")
    )


def feature_keys(record: Record) -> Lack | None:
    return (
        attached(record, "torchrec.inputs")
        or sharded_tables(record)
        or require(record.typed(Features), "no batch of a sharded module was sampled")
    )


def table_memory(record: Record) -> Lack | None:
    return (
        attached(record, "torchrec.allocation")
        or sharded_tables(record)
        or require(record.typed(Allocation), "the memory of the tables was not measured")
    )


def id_profiles(record: Record) -> Lack | None:
    return (
        attached(record, "torchrec.ids", "torchrec.inputs")
        or sharded_tables(record)
        or require(record.derived(table_ids), "ids are profiled only with DISTLOG_IDS=1")
    )


def traced_pipeline(record: Record) -> Lack | None:
    return attached(record, "torchrec.pipeline", "torchrec.pipelining") or applies(
        record, record.typed(Pipelining), "no TorchRec pipeline traced the model"
    )


def zch_slots(record: Record) -> Lack | None:
    return attached(record, "torchrec.zch", "torchrec.hash_zch") or _passes(record)


def eviction_passes(record: Record) -> Lack | None:
    return attached(record, "torchrec.itep", "torchrec.zch") or _passes(record)


def _passes(record: Record) -> Lack | None:
    tables = record.derived(evictions)
    is_used = tables or record.typed(Remapping)
    return applies(record, is_used, "the job has no ITEP or ZCH table") or require(
        any(table.passes for table in tables), "no table has had an eviction pass"
    )
