"""Writes a rank's calls into its ring. `enter` runs for every collective of the job.

The core in C has twins of `enter`, `enter_wait` and `catch_up`.
"""

import weakref
from threading import get_ident
from types import MethodType
from typing import Any

from distlog.events.codec import Payload
from distlog.events.collectives import UNKNOWN_OP
from distlog.integrations.torch import device_time, module_calls
from distlog.integrations.torch.ledger.groups import Groups, Series
from distlog.integrations.torch.ledger.patterns import PatternLog
from distlog.integrations.torch.ledger.sites import Sites
from distlog.recording.guard import guarded
from distlog.recording.hot import compiled
from distlog.recording.place import CHILD
from distlog.recording.recorder import active
from distlog.store.ring import CALLING, MAX_DIMENSIONS, RETURNED, SLOTS

_MAX_REPEATS = 1 << 15  # of one entry's site in a step's pattern, which is cut well before that


class Book:
    # The core in C reads these.
    __slots__ = ("__dict__", "core", "forget", "groups", "handles", "patterns", "sites", "timeline")

    def __init__(self) -> None:
        recorder = active()
        self.core, self.timeline = recorder.core, recorder.timeline
        self.groups, self.sites = Groups(_emit), Sites(_emit, self.core)
        self.patterns = PatternLog(self.core, _emit)
        # The calls that may yet be waited for, by their handle's id, with series and serial. Each
        # goes when its handle is freed, since another handle may get the id.
        self.handles: dict[int, tuple[Series, int, weakref.ref[Any]]] = {}
        self.forget = self.handles.pop
        if compiled.extension:
            self.catch_up = MethodType(compiled.extension.catch_up, self)  # type: ignore[method-assign]
        recorder.steps.before_step.append(self._end_step)

    def series_of(self, group: Any) -> list[Series]:
        found = self.groups.by_id.get(id(group))
        return self.groups.find(group) if found is None else found

    def counted(self, group: Any, tensor: Any) -> Series | None:
        """Returns the series of a call from C++, unless its backend is in Python and is wrapped."""
        of_group = self.series_of(group)
        if not of_group:
            return None
        series = of_group[0] if tensor.is_cpu else of_group[-1]
        return series if series.sequence else None

    def enter(
        self,
        series: Series,
        site: int,
        shape: Any = (),
        values: int = -1,
        received: int = -1,
    ) -> int:
        """Notes a call that is about to be made. Returns its serial number."""
        if sequence := series.sequence:
            issued = sequence() - series.offset
            if issued > series.position:
                self.catch_up(series)
            series.position = issued
        series.position += 1
        self.patterns.of_step.append(site)
        if len(shape) > MAX_DIMENSIONS:
            shape = (shape.numel(),)
        serial = self.core.issue(site, series.position, shape, values, received)
        if serial % SLOTS == 0:  # once in each round of the ring
            self.patterns.limit()
        return serial

    def enter_wait(self, series: Series) -> int | None:
        """Charges the time from now on to a wait for the series. Returns what `leave` needs."""
        number, may_be_beside = series.event.number, series.enqueues and self.timeline.is_timed
        if may_be_beside and device_time.is_on_side_stream(series.device, number):
            return None
        core = self.core
        return core.enter_wait(number, get_ident() != core.thread and module_calls.in_backward())

    def catch_up(self, series: Series, state: int = RETURNED) -> None:
        """Notes the calls that C++ has issued since the last one that is known."""
        sequence = series.sequence
        if sequence and (issued := sequence() - series.offset) > series.position:
            first, calls, series.position = series.position + 1, issued - series.position, issued
            site = self.issuer_of(series)
            self.patterns.of_step += [site] * min(calls, _MAX_REPEATS)
            if self.core.issue(site, first, (), -1, -1, calls, state) % SLOTS == 0:
                self.patterns.limit()

    def issuer_of(self, series: Series) -> int:
        if series.issuer is not None:
            return series.issuer
        if series.unknown_site is None:
            series.unknown_site = self.sites.with_no_line(series, UNKNOWN_OP)
        return series.unknown_site

    def enter_native_code(self, series: Series, site: int, least_calls: int) -> None:
        self.catch_up(series)
        series.issuer = site
        self.core.enter_native_code(site, series.position + 1, least_calls)

    def leave_native_code(self, series: Series, has_returned: bool) -> None:
        try:
            self.catch_up(series, RETURNED if has_returned else CALLING)
        finally:
            series.issuer = None
        if has_returned:
            self.core.leave_native_code()

    @guarded
    def _end_step(self) -> None:
        for of_group in list(self.groups.by_id.values()):
            for series in of_group:
                self.catch_up(series)
        self.patterns.end_step(self.core.step)

    def finish(self) -> None:
        for series in self.groups.all():
            self.catch_up(series)
        self.patterns.flush()


def _emit(payload: Payload) -> None:
    """A child's groups, such as that of a checkpoint's own process, are not the rank's."""
    recorder = active()
    if not recorder.place or recorder.place.role != CHILD:
        recorder.observe(payload)


class _Process:
    __slots__ = ("__dict__", "book")  # for the core in C

    def __init__(self) -> None:
        self.book: Book | None = None  # from its first group on


process = _Process()
waiting_threads: set[int] = set()  # those in a wait whose wrapper is in C, and so has no frame


def opened() -> Book:
    process.book = process.book or Book()
    return process.book


def install() -> None:
    active().on_finish.append(_finish)
    active().on_fork += [process.__init__, waiting_threads.clear]  # type: ignore[misc]


@guarded
def _finish() -> None:
    if process.book:
        process.book.finish()
