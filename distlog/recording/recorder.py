"""The process's one recorder."""

import collections
import os
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from distlog.events.codec import Payload
from distlog.events.job import RankState, Snapshot
from distlog.events.secrets import Secrets
from distlog.events.timing import TimeWindow
from distlog.interruptions import ignoring, pass_on
from distlog.keeping import never_free
from distlog.recording import place as places
from distlog.recording import threads
from distlog.recording.hot import lines
from distlog.recording.hot.compiled import new_core
from distlog.recording.metrics import Metrics
from distlog.recording.notices import say, say_once
from distlog.recording.place import RANK, Place
from distlog.recording.process_start import process_age
from distlog.recording.steps import StepCounter
from distlog.recording.timeline import Timeline
from distlog.recording.updates import Updates
from distlog.settings import Settings
from distlog.store import budget, disks, layout, progress, staging
from distlog.store.descriptors import Descriptor
from distlog.store.layout import Writer
from distlog.store.spool import Spool

_MAX_PENDING = 10_000


class Recorder:
    """Holds log lines back until the process shows that it belongs to a job, then spools."""

    def __init__(
        self,
        settings: Settings,
        locate: Callable[[Settings], Place],
        belongs_to_job: Callable[[], bool],
    ) -> None:
        self.settings = settings
        self.silenced = False
        self.on_open: list[Callable[[], None]] = []
        self.on_tick: list[Callable[[], None]] = []  # run by the watchdog thread
        self.on_finish: list[Callable[[], None]] = []
        self.on_group_made: list[Callable[[Any], None]] = []  # given torch's distributed_c10d
        self.on_group_destroyed: list[Callable[[], None]] = []
        self.on_failure: list[Callable[[BaseException], None]] = []
        self.on_fork: list[Callable[[], None]] = []  # run in the child
        self._locate, self._belongs_to_job = locate, belongs_to_job
        self._start()

    def reset(self) -> None:
        """Starts afresh in a forked child. This is the one place in which a step's state does."""
        if self.spool:
            self.spool.close()
        never_free(self.timeline)  # freeing its CUDA events would abort the child
        self._start()
        for callback in self.on_fork:
            callback()

    def _start(self) -> None:
        self.spool: Spool | None = None
        self.pid = os.getpid()
        self.place: Place | None = None
        self.progress: progress.ProgressFile | None = None
        self.snapshot: Snapshot | None = None
        self.core = new_core(threads.training().ident, process_age())
        self.write_line = lines.new_writer()
        self.metrics = Metrics(self.core, self.observe)
        self.timeline = Timeline(self.core, self._observe_time)
        self.steps = StepCounter(self.core, self.timeline, self.settings.watch_every)
        self.updates = Updates(self.steps)
        self._pending: collections.deque[tuple[Payload, int]] = collections.deque(
            maxlen=_MAX_PENDING
        )
        self._overflow = 0
        self._opening = threading.RLock()

    def _observe_time(self, window: TimeWindow, step: int | None) -> None:
        if not self.place or self.place.role == RANK:  # a child's time is not its rank's
            self.observe(window, step)

    def where(self) -> Place:
        """Returns where this process records, or else where it would."""
        return self.place or self._locate(self.settings)

    def emit(self, payload: Payload, us: int | None = None) -> None:
        """Records an event, opening the run if need be."""
        if not self.silenced:
            (self.spool or self.open()).emit(payload, self.core.step, us)

    def observe(self, payload: Payload, step: int | None = None) -> None:
        """Records an event that is not by itself a reason to open a run."""
        spool = self.spool or (self.open() if self._belongs_to_job() else None)
        if spool:
            spool.emit(payload, self.core.step if step is None else step)
        else:
            self._overflow += len(self._pending) == _MAX_PENDING
            self._pending.append((payload, time.time_ns() // 1000))

    def open(self, place: Place | None = None) -> Spool:
        with self._opening:
            if self.spool:
                return self.spool
            place = place or self.where()
            if self.spool:  # a signal handler got here first
                return self.spool
            self.place = place
            if place.looks_after_folder:
                claim_staging(place)
            spool = self.spool = open_spool(place, self._dropped)
            self._settle()
            spool.skip(self._overflow)
            while self._pending:
                payload, us = self._pending.popleft()
                spool.emit(payload, us=us)
        for callback in self.on_open:
            callback()
        return spool

    def move(self, place: Place) -> None:
        """Takes what is recorded so far along to the run and rank that the job agreed on."""
        if not self.spool:
            self.open(place)
            return
        before, self.place = self.place, place
        self.spool.share_bytes, self.spool.ranks = place.share_bytes, place.world_size
        writer = self.spool.writer._replace(rank=place.rank, attempt=place.attempt)
        try:
            self.spool.move(place.spools, writer)
        except OSError as error:
            pass_on(error)
            self._warn(error)
        self._settle()
        if before and before.spools != place.spools:
            with ignoring(OSError):  # others may still record there
                before.spools.rmdir()
            layout.remove_if_empty(before.run)
        if before and before.role != RANK and place.role == RANK:
            for callback in self.on_open:
                callback()

    def leave_staging(self) -> None:
        """Sends later events to the run itself, such as those of the job's exit handlers."""
        if self.place and self.spool:
            self.place = replace(self.place, staging=None)
            self.spool.close()
            self.spool.folder = self.place.spools

    def recover_lost_files(self) -> None:
        with ignoring(OSError):
            lost = self.spool.reopen_if_deleted() if self.spool else None
            if lost is not None and self.place:
                say_once(
                    "disk",
                    f"{self.place.run} was deleted, which dropped {lost} events of rank"
                    f" {self.place.rank} and those of its peers. Recording goes on there.",
                    self.place.scratch,
                )
                self.progress = None
                self._settle()
            elif self.progress and not self.progress.is_open():  # the script has closed it
                self.progress = None
                self._settle()

    def report_dropped(self) -> None:
        """Under torchrun the agent adds up its ranks' counts, so that they make one line."""
        if not (self.spool and self.spool.dropped and self.place):
            return
        if self.place.abilities.runs_node_process and self.place.scratch:
            with ignoring(OSError):  # a name needs no room on a full disk
                Path(self.place.scratch, f"dropped-{os.getpid()}-{self.spool.dropped}").touch()
                return
        say(f"rank {self.place.rank} dropped {self.spool.dropped} events.")

    def state(self) -> RankState:
        steps, phase = self.steps, progress.PHASES[self.steps.phase]
        return RankState(step=steps.number, phase=phase, beats=steps.beats, snapshot=self.snapshot)

    def _settle(self) -> None:
        assert self.place and self.spool
        self.place.publish()
        try:
            layout.create_run(self.place.run, self.place.identity)
            if self.place.role == RANK and not self.progress:
                budget.room_bytes(self.place.run)  # it raises on a disk that is nearly full
                path = self.spool.folder / (self.spool.writer.name + progress.SUFFIX)
                self.progress = progress.ProgressFile(path)
                self.core.move_to(self.progress.ring_buffer, self.progress.set_position)
                self.metrics.let_wait(self.progress.set_open_windows)
        except OSError as error:
            pass_on(error)
            self._warn(error)

    def _dropped(self, error: OSError, seq: int) -> None:
        if self.progress:
            self.progress.set_dropped(seq + 1)
        self._warn(error)

    def _warn(self, error: OSError) -> None:
        assert self.place
        warn_unwritable(self.place, error)


def warn_unwritable(place: Place, error: OSError) -> None:
    reason = error.strerror or error
    text = f"cannot write to {place.run} ({reason}). Training goes on; events are dropped."
    if isinstance(error, PermissionError):
        text += " Set DISTLOG_DIR to a directory of your own, or to one that your team has made."
    say_once("disk", text, place.scratch)


def claim_staging(place: Place) -> Descriptor | None:
    """Claims the staging folder, before anything is written there."""
    if place.staging:
        with ignoring(OSError):  # the spool reports a failing disk
            return staging.claim(place.staging, place.settings.dir, place.folder)
    return None


def new_scratch() -> str | None:
    for directory in disks.local_temporary_directories() or [None]:  # type: ignore[list-item]
        with ignoring(OSError):
            return tempfile.mkdtemp(prefix="distlog-", dir=directory)
    return None


def dropped_by_ranks(scratch: str) -> int:
    return sum(int(path.name.rpartition("-")[2]) for path in Path(scratch).glob("dropped-*"))


def open_spool(place: Place, on_drop: Callable[[OSError, int], None] | None = None) -> Spool:
    return Spool(
        place.spools,
        Writer.new(place.attempt, place.rank),
        place.share_bytes,
        Secrets.of_process(ignored_variable=places.VARIABLE),
        on_drop or (lambda error, seq: warn_unwritable(place, error)),
        place.world_size,
    )


current: Recorder | None = None


def active() -> Recorder:
    """Returns the recorder to a hook, which exists only once distlog is on."""
    assert current is not None
    return current


def switch_off() -> None:
    """Keeps a process whose hooks are in place from ever writing a run."""
    if current:
        current.silenced = True
