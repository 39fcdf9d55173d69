"""The live verdict on a mismatch among 131,072 made-up ranks, on a mesh of three axes.

It begins with the spools as the collector stores them. BENCH_NODES sets another number of nodes,
from 48 up in steps of 16.
"""

import collections
import os
import sys
import time
from pathlib import Path

from msgspec.structs import replace

from benchmarks.measuring import LIVE_VERDICT, report_cpu
from distlog.events import job
from distlog.events.codec import Line, encode_lines
from distlog.events.collectives import COLLECTIVES, CREATION, PAIR, CallSite, Group, Patterns
from distlog.events.layout import DATA, PIPELINE, TENSOR, RankLayout
from distlog.events.ranks import encode_ranks, format_ranks
from distlog.store import layout, ring

NODES = int(os.environ.get("BENCH_NODES", 16_384))
NODE_RANKS, STAGES, STEPS, ODD_RANK = 8, 16, 200, 11
RANKS = NODES * NODE_RANKS
STAGE_RANKS = RANKS // STAGES
NOW_US = time.time_ns() // 1000
STACK = [f"/site-packages/trainer/engine/module_{n}.py:{n}00 in forward" for n in range(12)]
# A rank's groups are numbered: the world, three axes, and four directions along the pipeline.
STEP = [("recv", 4), ("all_reduce", 1), ("send", 5), ("recv", 6), ("all_reduce", 1), ("send", 7)]
STEP += [("all_reduce", 2)]
SITES = [
    CallSite(number=n, group=group, op=op, dtype="float32", site=f"train.py:{n}", stack=STACK[:3])
    for n, (op, group) in enumerate([*STEP, ("barrier", 2)])
]
PATTERNS = Patterns(serial=0, changes=[(0, 0)], new={"0": [(n, 1) for n in range(len(STEP))]})
# A real rank has about so much more in its essential lane, which this verdict does not compare.
OTHERS = [job.Model(name=f"{n:0300}", wrapper="DDP") for n in range(20)]


def state_of(is_odd):
    """All ranks have issued their last step's calls, of which the odd rank's last is a barrier."""
    made = [(step, site) for step in range(STEPS) for site in SITES[: len(STEP)]]
    if is_odd:
        made[-1] = (STEPS - 1, SITES[-1])
    entries, positions = [], collections.Counter()
    for step, site in made:
        positions[str(site.group)] += 1
        call = site.number, positions[str(site.group)], 1, step, NOW_US, ring.RETURNED
        entries.append(job.LedgerEntry(*call, 4096, -1, [4096]))
    ledger = job.Ledger(entries=entries[-ring.calls_to_read(RANKS) :], is_whole=False)
    ledger.pattern_events = 1
    seen = job.Snapshot(us=NOW_US, stack=STACK, positions=positions, waiting=True)
    return job.RankState(step=STEPS - 1, phase="backward", beats=1, snapshot=seen, ledger=ledger)


def axes_by_first_rank(firsts, stride, size):
    return {first: encode_ranks(range(first, first + stride * size, stride)) for first in firsts}


class Mesh:
    def __init__(self):
        stages = range(0, RANKS, STAGE_RANKS)
        firsts = [stage + place for stage in stages for place in range(NODE_RANKS)]
        self._data = axes_by_first_rank(firsts, NODE_RANKS, STAGE_RANKS // NODE_RANKS)
        self._pipelines = axes_by_first_rank(range(STAGE_RANKS), STAGE_RANKS, STAGES)
        self._states = [state_of(False), state_of(True)]

    def rank_events(self, rank):
        node, place = divmod(rank, NODE_RANKS)
        stage, in_stage = divmod(rank, STAGE_RANKS)
        axes = {
            TENSOR: f"{rank - place}-{rank - place + NODE_RANKS - 1}",
            DATA: self._data[rank - in_stage + place],
            PIPELINE: self._pipelines[in_stage],
        }
        named = [("0", f"0-{RANKS - 1}"), *((f"{axis} {axes[axis]}", axes[axis]) for axis in axes)]
        groups = [(*group, COLLECTIVES, None) for group in named]
        before, after = (rank - STAGE_RANKS) % RANKS, (rank + STAGE_RANKS) % RANKS
        for sender, peer in ((before, before), (rank, after), (after, after), (rank, before)):
            groups.append((named[-1][0], format_ranks([rank, peer]), PAIR, sender))
        groups += [(*group, CREATION, None) for group in named]
        yield job.Process(host=f"gpu{node}", pid=rank)
        yield job.ProcessGroup(backend="nccl", world_size=RANKS)
        for n, (name, ranks, holds, sender) in enumerate(groups):
            yield Group(
                number=n, name=name, ranks=ranks, backend="nccl", holds=holds, sender=sender
            )
        yield RankLayout(groups=axes, stages=[stage])
        yield from (*SITES[: len(STEP) + (rank == ODD_RANK)], PATTERNS, *OTHERS)

    def node_events(self, node, ranks):
        about = {"command": ["train.py"], "cwd": ".", "versions": {}, "environment": {}}
        yield job.Start(launcher="torchrun", world_size=RANKS, **about)
        yield job.Node(node=node, nodes=NODES, host=f"gpu{node}", ranks=ranks)
        stored = set()
        for rank in ranks:  # as `StoredLedgers` does, which would take too long here
            state, digest = self._states[rank == ODD_RANK], f"{node} {rank == ODD_RANK}"
            ledger = job.Ledger(is_whole=False) if digest in stored else state.ledger
            stored.add(digest)
            state = replace(state, ledger=replace(ledger, digest=digest))
            yield job.Stall(rank=rank, idle_seconds=120, responsive=True, state=state)


def write(run):
    def spool(folder, rank, events):
        lines = [Line(seq, NOW_US + seq, event.kind, event) for seq, event in enumerate(events)]
        name = layout.Writer.new(0, rank).segment_name(layout.ESSENTIAL, 0)
        (folder / name).write_bytes(encode_lines(lines))

    layout.create_run(run, layout.Identity.new("mesh"))
    mesh = Mesh()
    for node in range(NODES):
        (folder := run / layout.SPOOLS / f"{node:08x}").mkdir(parents=True)
        ranks = list(range(node * NODE_RANKS, (node + 1) * NODE_RANKS))
        spool(folder, None, mesh.node_events(node, ranks))
        for rank in ranks:
            spool(folder, rank, mesh.rank_events(rank))


if __name__ == "__main__":
    write(run := Path("mesh").absolute())
    what = f"{RANKS:,} ranks: the live verdict"
    said = report_cpu(what, 30, sys.executable, "-c", LIVE_VERDICT, run)
    if f"rank {ODD_RANK} called barrier" not in " ".join(said.replace("distlog:", "").split()):
        raise RuntimeError(f"the verdict is wrong: {said}")
