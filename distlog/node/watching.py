"""Watches one attempt's workers from outside: their output, devices, memory and progress."""

import contextlib
import time

from distlog.events.job import Stall
from distlog.node.handle import Assignment
from distlog.node.hardware.watch import HardwareWatch
from distlog.node.memory import MemoryWatch
from distlog.node.native_output import NativeOutput
from distlog.recording.guard import guarded
from distlog.recording.recorder import open_spool
from distlog.recording.stalls import StallWatch
from distlog.store import memory_samples, progress, ring
from distlog.store.ledger_copies import StoredLedgers


class AttemptWatch:
    def __init__(self, assignment: Assignment) -> None:
        self.place, self.ranks = assignment.place, list(assignment.pids)
        self.spool = open_spool(assignment.place)
        self._memory = MemoryWatch(assignment.pids)
        self._stalls = StallWatch(
            self.place.settings.stall_seconds, report_pauses=assignment.node > 0
        )
        self._outputs = [NativeOutput(self.place, *item) for item in assignment.outputs.items()]
        self._ledgers = StoredLedgers()
        self._hardware = HardwareWatch(self.place, assignment.pids, self.spool)
        self._sampled = 0.0

    @guarded
    def watch(self, ending: bool = False) -> bool:
        """Returns whether a rank has just stalled."""
        for output in self._outputs:
            output.read(ending)
        self._hardware.watch(ending)
        if not ending and time.monotonic() - self._sampled < 0.45:
            return False
        self._sampled = time.monotonic()
        with contextlib.suppress(OSError):
            if self.spool.reopen_if_deleted() is not None:
                self._ledgers = StoredLedgers()  # no later stall may refer to one that is gone
        for last_samples in self._memory.sample(ending):
            self.spool.emit(last_samples)
        with contextlib.suppress(OSError):  # the spool reports a failing disk
            memory_samples.write(self.place.spools, self.spool.writer, self._memory.latest())
        states = progress.read_states(self.place.spools, f"a{self.place.attempt}-*")
        writers = progress.latest_by_rank(states, self.place.attempt)
        alive = {rank: states[writer] for rank, writer in writers.items() if rank in self._memory}
        events = self._stalls.check(alive)
        for event in events:
            if isinstance(event, Stall):
                path = self.place.spools / (writers[event.rank].name + progress.SUFFIX)
                calls = ring.calls_to_read(self.place.world_size)
                event.state = progress.read_state(path, calls) or event.state
                # Its exit or a later batch has its metrics.
                event.state.metrics, event.state.open_windows = [], []
                event = self._ledgers.fold(event)
            self.spool.emit(event)
        return any(type(event) is Stall for event in events)
