"""Counts what a check compared, for the text that `doctor` prints when the check is clear."""

from distlog.analysis.collectives import reading
from distlog.analysis.record import Record
from distlog.analysis.training.metrics import trained_steps
from distlog.analysis.wording import count
from distlog.events.sharding import Sharding


def ranks(record: Record) -> str:
    return count(record.manifest.most_ranks, "rank")


def loss_steps(record: Record) -> str:
    """Counts the steps that have a loss, in all attempts."""
    return count(sum(trained_steps(record, one.number) for one in record.manifest.attempts), "step")


def tables(record: Record) -> str:
    named = {(e.data.module, t.name) for e in record.typed(Sharding) for t in e.data.tables}
    return count(len(named), "table")


def collectives(record: Record) -> str:
    """Counts the calls that ranks share. Only the latest ones were kept and compared."""
    ledgers = record.derived(reading.ledgers_of).values()
    shared = [group for ledger in ledgers for group in ledger.groups if len(group.issued) > 1]
    calls = sum(min(group.issued.values()) for group in shared if not group.is_creation)
    groups = sum(not group.is_creation for group in shared)
    return f"{count(calls, 'call')} in {count(groups, 'group')}"
