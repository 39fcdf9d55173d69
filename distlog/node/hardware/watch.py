"""Decides when devices are looked at, and records what they say. It never waits for one for long.

Nothing is loaded, and no thread runs, until a rank has named a GPU.
"""

import collections
import queue
import time

from msgspec.structs import replace

from distlog.events.codec import Payload
from distlog.events.hardware import INTEGRATION_NAME, XID, DeviceReport, GpuSamples
from distlog.events.job import Log, Unavailable
from distlog.node.hardware import nccl_log
from distlog.node.hardware.gpu import GpuReader
from distlog.node.hardware.ports import PortReader
from distlog.node.hardware.probe import Probe
from distlog.recording.guard import guarded
from distlog.recording.place import Place
from distlog.recording.recorder import open_spool
from distlog.settings import LEVELS
from distlog.store import gpu_notes, progress
from distlog.store.spool import Spool

_EARLY_LOOKS, _EARLY_SECONDS = 30, 1  # so that a short job has a series too
_LOOK_SECONDS = 5
_SILENT_SECONDS = 30  # a healthy driver may take some seconds to load
_LAST_LOOK_SECONDS = 0.5  # the end of a job waits no longer than this for its devices
_ALWAYS_KEPT = 4  # of a device's reports of one kind; later ones only at each power of two


class HardwareWatch:
    def __init__(self, place: Place, pids: dict[int, int], spool: Spool) -> None:
        self._place, self._ranks, self._spool = place, list(pids), spool
        self._told = queue.SimpleQueue[Payload]()  # by the probes' threads
        self._users: dict[str, list[int]] = {}  # by UUID
        self._gpus: dict[str, GpuReader] = {}
        self._probes = {"InfiniBand": Probe(PortReader(pids, self._told.put).look)}
        self._silent: set[str] = set()
        self._reports = collections.Counter[tuple[object, ...]]()
        self._looks, self._next_look = 0, 0.0
        self._asked_us = time.time_ns() // 1000
        self._step: int | None = None  # at the latest look
        self._rank_spools: dict[int, Spool] = {}
        self._logs: dict[int, nccl_log.NcclLog] = {}
        if place.scratch:
            for rank in pids:
                folder = gpu_notes.nccl_log(place.scratch, place.attempt, rank)
                self._logs[rank] = nccl_log.NcclLog(folder)

    @guarded
    def watch(self, ending: bool = False) -> None:
        self._find_gpus()
        if self._gpus or ending:
            self._read_nccl_logs()
        if self._gpus and ending:
            self._take_last_look()
        elif self._gpus:
            self._sample()
        while not self._told.empty():
            self._record(self._told.get())

    def _find_gpus(self) -> None:
        self._users = gpu_notes.read(self._place.spools, self._place.attempt, self._ranks)
        for uuid in self._gpus.keys() - self._users.keys():
            self._gpus.pop(uuid).is_wanted = False
            del self._probes[uuid]
        for uuid in self._users.keys() - self._gpus.keys():
            self._gpus[uuid] = GpuReader(uuid, self._told.put)
            self._probes[uuid] = Probe(self._gpus[uuid].look)
            self._next_look = 0

    def _sample(self) -> None:
        is_due = time.monotonic() >= self._next_look
        if is_due or not any(probe.busy_seconds for probe in self._probes.values()):
            self._record_samples()
        if not is_due:
            return
        self._looks += 1
        self._asked_us, self._step = time.time_ns() // 1000, self._step_of(self._ranks)
        seconds = _EARLY_SECONDS if self._looks < _EARLY_LOOKS else _LOOK_SECONDS
        self._next_look = time.monotonic() + seconds
        for name, probe in self._probes.items():
            if probe.busy_seconds > _SILENT_SECONDS:
                self._note_silence(name)
            probe.ask()

    def _take_last_look(self) -> None:
        """It is for errors alone, since the figures of a GPU whose rank has ended say nothing."""
        self._record_samples()
        until = time.monotonic() + _LAST_LOOK_SECONDS
        for probe in self._probes.values():
            probe.ask()
        for name, probe in self._probes.items():
            probe.wait(until)
            # A healthy driver may be slow while it frees what the ranks held.
            if probe.busy_seconds > _LOOK_SECONDS or not probe.has_answered:
                self._note_silence(name)
        for gpu in self._gpus.values():
            gpu.is_wanted, gpu.sample = False, None

    def _note_silence(self, name: str) -> None:
        if name not in self._silent:
            self._silent.add(name)
            reason = "a call to its driver did not return in time"
            self._record(Unavailable(hook=name, reason=reason, integration=INTEGRATION_NAME))

    def _record_samples(self) -> None:
        samples = []
        for uuid, gpu in self._gpus.items():
            sample, gpu.sample = gpu.sample, None
            if sample:
                samples += [sample._replace(rank=rank) for rank in self._users[uuid]]
        if samples:
            event = GpuSamples(us=self._asked_us, samples=samples)
            self._spool.emit(event, self._step)

    def _record(self, event: Payload) -> None:
        if not isinstance(event, DeviceReport):
            self._spool.emit(event)
            return
        key = (event.device, event.what, event.number if event.what == XID else None)
        self._reports[key] += 1
        times = self._reports[key]
        ranks = event.ranks or self._users.get(event.device)
        if ranks and (times <= _ALWAYS_KEPT or times.bit_count() == 1):
            self._spool.emit(replace(event, ranks=ranks), self._step_of(ranks))

    def _read_nccl_logs(self) -> None:
        for rank, log in self._logs.items():
            warnings = log.new_warnings()
            for warning in warnings:
                if report := nccl_log.report_in(warning, rank):
                    self._record(report)
            if warnings and self._place.settings.level <= LEVELS["WARNING"]:
                self._record_lines(rank, warnings)

    def _record_lines(self, rank: int, warnings: list[str]) -> None:
        if rank not in self._rank_spools:
            self._rank_spools[rank] = open_spool(replace(self._place, rank=rank))
        step = self._step_of([rank])
        for warning in warnings:
            line = Log(level="WARNING", message=warning, source="native", logger="nccl")
            self._rank_spools[rank].emit(line, step)

    def _step_of(self, ranks: list[int]) -> int | None:
        """Returns the last step that any of these ranks has begun."""
        pattern = f"a{self._place.attempt}-" + (f"r{ranks[0]}-*" if len(ranks) == 1 else "*")
        states = progress.read_states(self._place.spools, pattern)
        steps = [state.step for writer, state in states.items() if writer.rank in ranks]
        return max((step for step in steps if step is not None), default=None)
