"""Plays the record of a real job of two ranks again, as that of thousands with 2,000 tables.

Rank 1's part goes to ODD_RANK, and rank 0's to all others. What the two real ranks recorded alike
stays equal. The rest gets other numbers on each rank, so that it does not fold.
"""

import collections
import random
import re
import shutil
import time
from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from distlog.events import job, measured
from distlog.events.codec import Line, Payload, encode, encode_lines
from distlog.events.kinds import built_in_kinds
from distlog.events.sharding import PlannerCall, Sharding
from distlog.events.tensors import Features
from distlog.settings import Settings
from distlog.store import layout, progress, ring, shared
from distlog.store.reader import Follower
from distlog.store.spool import Spool
from tests import synthetic

RANKS_A_NODE, TABLES, ROW_WISE, ODD_RANK = 8, 2000, 10, 11
_VARIANTS = 61
_KINDS = {kind.kind: kind for kind in built_in_kinds()}
_DECIMAL = re.compile(rb"(?<=[:,\[ ])\d+\.\d+(?![\de])")
_OWN_NUMBER = re.compile(_DECIMAL.pattern + rb'|"(fingerprint|first_values|limit_bytes)":[1-9]\d*')


class Cue(NamedTuple):
    seconds: float
    step: int | None
    kind: str
    real: Payload | None  # by which the spool chooses a lane, unless its kind is essential
    variants: list[bytes]  # of its data; a null byte stands for the rank's digits
    is_own: bool


class Template:
    def __init__(self, run, ranks, scratch):
        self.ranks, self._scratch, self._shared = ranks, Path(scratch), {}
        self.planner, self.plan = synthetic.plan_events(ranks, TABLES, ROW_WISE)
        self._features = [table.features[0] for table in self.plan.tables]
        self._row_wise = self.plan.plan[:ROW_WISE]
        self._whole = collections.defaultdict(list)
        for placement in self.plan.plan[ROW_WISE:]:
            self._whole[placement.shards[0].rank].append(placement)
        lines = collections.defaultdict(list)
        for writer, line in Follower(run).poll():
            lines[writer.rank].append(line)
        [self.start] = [line.data for line in lines[None] if line.kind == job.Start.kind]
        self.began_us = min(line.us for line in lines[0] if line.kind == Sharding.kind) - 10**6
        stalled_us = max(line.us for line in lines[None] if line.kind == job.Stall.kind)
        self.seconds = (stalled_us - self.began_us) / 1e6
        alike = set.intersection(*({_identity(line) for line in lines[rank]} for rank in (0, 1)))
        self.cues = [
            [self._cue(line, _identity(line) in alike) for line in sorted(real, key=_seq)]
            for real in (lines[0], lines[1])
        ]
        states = progress.in_folders(layout.folders(run), ring.calls_to_read(ranks))
        self._states = {writer.rank: state for writer, state in states.items()}
        for state in self._states.values():  # or all ranks would expect more than they send
            entries = state.ledger.entries
            entries[:] = [
                e._replace(values=1, received=1) if e.received >= 0 else e for e in entries
            ]

    def _cue(self, line, is_alike):
        seconds, wide = max(line.us - self.began_us, 0) / 1e6, {"keys": self._features}
        data = encode(line.data).replace(b'"0-1"', b'"0-%d"' % (self.ranks - 1))
        data = data.replace(b'"world_size":2', b'"world_size":%d' % self.ranks)
        large = {
            Sharding.kind: self.plan,
            PlannerCall.kind: self.planner,
            Features.kind: line.data | wide | synthetic.WHERE,
        }
        if line.kind in large:
            text = encode_lines([Line(0, 0, line.kind, large[line.kind])])
            stubbed, self._shared[line.kind] = shared.keep(self._scratch, text)
            data = encode(msgspec.json.decode(stubbed)["data"])
        kind = _KINDS[line.kind]
        real = None if kind.essential else msgspec.convert(line.data, kind, strict=False)
        if line.kind in large or is_alike:
            return Cue(seconds, line.step, line.kind, real, [data], False)
        variants = [_varied(data, random.Random(seed)) for seed in range(_VARIANTS)]
        return Cue(seconds, line.step, line.kind, real, variants, True)

    def data(self, cue, rank, turn):
        """None where this rank does not record it."""
        if cue.kind == PlannerCall.kind and rank:
            return None
        if cue.kind == job.Process.kind:
            return encode(job.Process(host=f"gpu{rank // RANKS_A_NODE}", pid=rank))
        if cue.kind == measured.Allocation.kind:
            return encode(synthetic.allocation([*self._row_wise, *self._whole[rank]], rank))
        if cue.kind == measured.Inputs.kind:
            if turn % measured.turns_of(self.ranks):
                return None
            ids = dict(zip(self._features, random.choices(range(480, 540), k=TABLES), strict=True))
            return encode(measured.Inputs(**synthetic.WHERE, samples=512, ids=ids))
        data = cue.variants[rank % len(cue.variants)]
        return data.replace(b"\0", b"%05d" % rank) if cue.is_own else data

    def state(self, rank):
        state = self._states[int(rank == ODD_RANK)]
        return replace(state, snapshot=replace(state.snapshot, us=time.time_ns() // 1000))

    def share_with(self, folder, is_first):
        """As its ranks would, which here have no time to encode the plan one by one."""
        folder.mkdir(parents=True)
        for kind, name in self._shared.items():
            if is_first or kind != PlannerCall.kind:
                shutil.copy(self._scratch / name, folder)


def _seq(line):
    return line.seq


def _identity(line):
    return line.kind, line.step, encode(line.data)


def _varied(data, draw):
    varied = _DECIMAL.sub(lambda m: b"%.3f" % (float(m[0]) * draw.uniform(0.97, 1.03)), data)
    return _OWN_NUMBER.sub(b"\\g<0>\0", varied, count=1)


def _lane(spool, payload):
    if payload is None or spool._fits_essential_lane(payload):
        return spool._essential
    return spool._bulk if isinstance(payload, job.Log) else spool._series


class Node:
    """Writes what a node's ranks, agent and node process would."""

    def __init__(self, template, number, folder):
        self._template, self.events = template, 0
        self._ranks = range(number * RANKS_A_NODE, (number + 1) * RANKS_A_NODE)
        share_bytes = Settings().max_bytes // template.ranks
        self._spools = {
            rank: Spool(folder, layout.Writer.new(0, rank), share_bytes)
            for rank in (None, *self._ranks)
        }
        self._played = dict.fromkeys(self._ranks, 0)
        self._turns = {rank: rank for rank in self._ranks}
        template.share_with(folder, is_first=number == 0)
        start = msgspec.convert(template.start | {"world_size": template.ranks}, job.Start)
        nodes, ranks = template.ranks // RANKS_A_NODE, list(self._ranks)
        self._tell(start, job.Node(node=number, nodes=nodes, host=f"gpu{number}", ranks=ranks))

    def _tell(self, *payloads):
        for payload in payloads:
            self._spools[None].emit(payload)
        self.events += len(payloads)

    def play_until(self, seconds, began_us):
        for rank in self._ranks:
            spool, cues = self._spools[rank], self._template.cues[rank == ODD_RANK]
            while (place := self._played[rank]) < len(cues) and cues[place].seconds <= seconds:
                cue, self._played[rank] = cues[place], place + 1
                data = self._template.data(cue, rank, self._turns[rank])
                self._turns[rank] += cue.kind == measured.Inputs.kind
                if data:
                    lane = _lane(spool, cue.real)
                    us = began_us + round(cue.seconds * 1e6) + rank
                    spool.write(cue.kind, msgspec.Raw(data), cue.step, True, lane, us)
                    self.events += 1

    def _states(self, event):
        """Yields each rank's state, with a ledger stored once for the node as `StoredLedgers` does.

        That class would take too long here, where one core does the work of all nodes.
        """
        stored = set()
        for rank in self._ranks:
            state, digest = self._template.state(rank), f"{event} {self._ranks} {rank == ODD_RANK}"
            ledger = job.Ledger(is_whole=False) if digest in stored else state.ledger
            stored.add(digest)
            yield rank, replace(state, ledger=replace(ledger, digest=digest))

    def stall(self):
        for rank, state in self._states("stall"):
            state = replace(state, metrics=[], open_windows=[])
            self._tell(job.Stall(rank=rank, idle_seconds=120, responsive=True, state=state))

    def close_ranks(self):
        """A process that has run out of descriptors would record nothing of the later ranks."""
        for rank in self._ranks:
            self._spools[rank].close()

    def end(self):
        self._tell(job.Stopped(signal="SIGTERM", first_rank=self._ranks[0]))
        for rank, state in self._states("exit"):
            self._tell(job.Exit(rank=rank, code=-15, stopped_by_launcher=True, state=state))
