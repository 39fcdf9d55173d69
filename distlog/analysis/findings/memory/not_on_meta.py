"""not_on_meta: tables were allocated whole, only to be replaced by their shards."""

import collections
from collections.abc import Iterator

from distlog.analysis.findings import facts
from distlog.analysis.findings.check import Check, Scope, Stage
from distlog.analysis.findings.finding import WARNING, Finding
from distlog.analysis.record import Record
from distlog.analysis.wording import listing, size
from distlog.events.ranks import name_ranks
from distlog.events.sharding import DATA_PARALLEL, Sharding

_MATTERS_BYTES = 512 << 20  # on one rank; less than this hardly delays the start


def find(record: Record) -> Iterator[Finding]:
    if not (events := record.typed(Sharding)):
        return
    sizes: dict[tuple[str, str], int] = {}
    by_rank: collections.Counter[int] = collections.Counter()
    for event in record.typed(Sharding, events[-1].attempt):
        whole = event.data.whole_bytes
        # Each rank holds all of a data-parallel table anyway.
        sharded = [p.name for p in event.data.plan if p.sharding_type != DATA_PARALLEL]
        allocated = {(event.data.module, name): whole[name] for name in sharded if name in whole}
        sizes |= allocated
        by_rank.update(dict.fromkeys(event.ranks, sum(allocated.values())))
    if not (ranks := sorted(rank for rank, held in by_rank.items() if held >= _MATTERS_BYTES)):
        return
    largest = sorted(sizes, key=sizes.__getitem__, reverse=True)
    names = [name for _, name in largest]
    yield Finding(
        code="not_on_meta",
        severity=WARNING,
        ranks=ranks,
        tables=names,
        attempt=events[-1].attempt,
        summary=f"{name_ranks(ranks)} {'each ' if ranks[1:] else ''}allocated all"
        f" {size(max(by_rank.values()))} of {listing(names)} before sharding.",
        evidence=[
            "Sharding allocates new weights, so the whole tables only waste memory and start-up"
            " time.",
            *(f"{key[1]}: {size(sizes[key])}." for key in largest[:4]),
        ],
        advice='Build the collection with device=torch.device("meta").',
    )


def _compared(record: Record) -> str:
    return f"no rank allocated {size(_MATTERS_BYTES)} of whole tables before sharding them"


CHECK = Check(
    Stage.PLANNER_INPUTS, find, {"not_on_meta": Scope((facts.sharded_tables,), _compared)}
)
