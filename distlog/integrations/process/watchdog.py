"""A rank's one thread. It mostly sleeps, and notes where the main thread is."""

import _thread
import atexit
import resource
import signal
import threading
import time

from distlog.events.job import Collectives, Overdue, Resumed, Snapshot, Stall
from distlog.integrations.process import activity, memory, stacks
from distlog.integrations.torch import collectives
from distlog.integrations.torch.gpu_memory import GpuMemory
from distlog.interruptions import ignoring
from distlog.recording.guard import guarded, survive
from distlog.recording.integration import Integration
from distlog.recording.notices import say
from distlog.recording.place import RANK
from distlog.recording.recorder import active
from distlog.recording.stalls import StallWatch

_TICK_SECONDS, _STEADY_SECONDS = 0.25, 0.6  # the second while steps go by: each look holds the GIL
_EARLY_SECONDS, _EARLY_SAMPLES = 0.04, 80  # faster at first, so that a short job has samples too
_NAME_AFTER_SECONDS = 1.5
_LOOK_SECONDS = 1  # the longest that the job waits for one, as it ends
# A timeout runs from the call, and a standstill only from the look after the host has blocked.
_OVERDUE_SHARE, _OVERDUE_LEAD_SECONDS = 0.9, 1.5
_GOLDEN = 0.6180339887  # spreads the samples over a step of any length, with no random draw

_running: list["_Watchdog"] = []  # one in a rank, and else none


def _attach(module: object) -> None:
    active().on_open.append(start)
    active().on_finish.append(flush)
    active().on_fork.append(_running.clear)
    # A daemon thread inside torch's C++ at interpreter exit aborts the process.
    atexit.register(stop)


@guarded
def start() -> None:
    place = active().place
    if not _running and place and place.role == RANK:
        _running.append(_Watchdog())
        # `threading` must not know it, since scripts join every thread that it lists.
        _thread.start_new_thread(_running[0].run, ())


def stop() -> None:
    for watchdog in _running:
        watchdog.stopping.set()
        watchdog.stopped.wait(2)


@guarded
def flush() -> None:
    """This waits for a look that is under way, whose event the process's end would cut off."""
    if _running and _running[0].looking.acquire(timeout=_LOOK_SECONDS):
        try:
            _running[0].memory.flush()
        finally:
            _running[0].looking.release()


class _Watchdog:
    def __init__(self) -> None:
        self.stopping, self.stopped = threading.Event(), threading.Event()
        self.looking = threading.RLock()
        self._gpu_memory = GpuMemory()
        self.memory = memory.MemorySampler(self._gpu_memory)
        self._looked = time.monotonic()
        self._looks_at_steps = 0
        self._collectives = collectives.Watch()
        self._stalls = StallWatch(active().settings.stall_seconds)
        self._position: object = None
        self._moved = time.monotonic()
        self._ticked = self._written = 0.0
        self._last_name: str | None = None
        self._named = self._is_overdue = False

    def run(self) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # they are the job's
        spread = 0.0
        while True:
            # That error is a GPU fault, which the job will meet itself.
            with self.looking, ignoring(RuntimeError):
                self._look()
            spread = (spread + _GOLDEN) % 1
            if self.stopping.wait(self._interval() * (0.5 + spread)):
                self.stopped.set()
                return

    def _interval(self) -> float:
        paused = time.monotonic() - self._moved if active().steps.count else 1
        longest = _STEADY_SECONDS if paused < _EARLY_SECONDS else _TICK_SECONDS
        later_looks = max(self._looks_at_steps - _EARLY_SAMPLES, 0)
        return min(_EARLY_SECONDS * (1 + later_looks / 10), longest) if paused < 1 else longest

    @guarded
    def _look(self) -> None:
        recorder, now = active(), time.monotonic()
        self._looks_at_steps += recorder.steps.count > 1 and now - self._moved < 1
        counts = self._collectives.count()
        position = (recorder.steps.beats, counts and (counts.enqueued, counts.completed))
        if position != self._position:
            if now - self._moved > 1:  # the last snapshot shows a pause that is over
                self._written = 0.0
            self._position, self._moved = position, now
            self._last_name, self._named = None, False
            self._end_overdue()
        frame = stacks.main_frame()
        waiting = self._collectives.is_waiting(frame)
        # A host that only enqueues blocks at any line, so its waits say nothing of its time.
        activity.look(
            recorder.timeline, now - self._looked, waiting and not recorder.timeline.device
        )
        self._looked = now
        paused = now - self._moved
        is_due = now - self._written > (0.4 if paused else 0.7)
        stack = stacks.of_frame(frame) if is_due else None
        del frame  # it holds the job's tensors
        if stack is not None:
            self._written = now
            self._write(stack, counts, waiting, paused)
        if now - self._ticked > _TICK_SECONDS / 2:
            self._ticked = now
            if not memory.INTEGRATION.is_disabled:
                self.memory.sample()
            for callback in recorder.on_tick:
                try:
                    callback()
                except Exception as error:
                    survive(error, f"{callback.__module__}.{callback.__qualname__}")

    def _write(
        self, stack: list[str], counts: Collectives | None, waiting: bool, paused: float
    ) -> None:
        recorder = active()
        if counts and waiting:
            if paused > _NAME_AFTER_SECONDS and not self._named:
                self._last_name, self._named = collectives.look_up_entries(), True
            counts.last = self._last_name
        snapshot = Snapshot(
            us=time.time_ns() // 1000,
            paused_seconds=round(paused, 1),
            stack=stack,
            collectives=counts,
            positions=collectives.positions(),
            waiting=waiting,
            peak_rss_bytes=resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024,
        )
        self._gpu_memory.add_to(snapshot)
        recorder.snapshot = snapshot
        recorder.recover_lost_files()
        if recorder.progress:
            recorder.progress.set_snapshot(snapshot)
        place = recorder.place
        if place and place.rank is not None and counts:
            self._report_overdue(place.rank, snapshot.paused_seconds)
            if not place.is_watched:
                self._report_stall(place.rank, snapshot)

    def _report_overdue(self, rank: int, paused: float) -> None:
        """Keeps where the rank stands, since it may go on between a timeout and the abort."""
        if self._is_overdue or paused < _OVERDUE_LEAD_SECONDS:
            return
        timeout = collectives.shortest_timeout()
        if timeout and paused >= timeout * _OVERDUE_SHARE - _OVERDUE_LEAD_SECONDS:
            self._is_overdue, state = True, active().state()
            active().observe(Overdue(rank=rank, idle_seconds=paused, responsive=True, state=state))

    def _end_overdue(self) -> None:
        place = active().place
        if self._is_overdue and place and place.rank is not None:
            self._is_overdue = False
            active().observe(Resumed(rank=place.rank, after="overdue"))

    def _report_stall(self, rank: int, snapshot: Snapshot) -> None:
        """A node process or a watcher does this where there is one."""
        for event in self._stalls.check({rank: active().state()}):
            active().observe(event)
            if isinstance(event, Stall) and snapshot.stack:
                say(
                    f"rank {rank} has made no progress for {event.idle_seconds:.0f} s, at"
                    f" {snapshot.stack[-1]}. `distlog doctor` compares the ranks."
                )


INTEGRATION = Integration("process.watchdog", {"threading": _attach})
