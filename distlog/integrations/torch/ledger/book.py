"""Writes a rank's calls into its ring. `enter` runs for every collective of the job."""

import functools
import os
import weakref
from time import time_ns
from typing import Any

from distlog.events.codec import Payload
from distlog.events.collectives import UNKNOWN_OP
from distlog.integrations.torch import device_time, module_calls
from distlog.integrations.torch.ledger.groups import Groups, Series
from distlog.integrations.torch.ledger.patterns import PatternLog
from distlog.integrations.torch.ledger.sites import Sites
from distlog.recording.guard import guarded
from distlog.recording.place import CHILD
from distlog.recording.recorder import active
from distlog.store.ring import (
    CALLING,
    INSIDE_AT,
    MAX_DIMENSIONS,
    PACKERS,
    RETURNED,
    SLOT_BYTES,
    SLOTS,
    STATE_AT,
)

_NO_SHAPE = ()


class Book:
    def __init__(self) -> None:
        recorder = active()
        self.ring, self._steps = recorder.ring, recorder.steps
        self.core, self.timeline = recorder.core, recorder.timeline
        self.groups, self.sites = Groups(_emit), Sites(_emit, recorder.timeline)
        self.patterns = PatternLog(self.ring, _emit)
        # The calls that may yet be waited for, by their handle's id, with series and serial.
        self.handles: dict[int, tuple[Series, int, weakref.ref[Any]]] = {}
        self._serials = [0] * SLOTS  # which call each slot holds now
        self._steps.before_step.append(self._end_step)

    def series_of(self, group: Any) -> list[Series]:
        found = self.groups.by_id.get(id(group))
        return self.groups.find(group) if found is None else found

    def enter(
        self,
        series: Series,
        site: int,
        shape: Any = _NO_SHAPE,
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
        self.patterns.sites.append(site)
        if len(shape) > MAX_DIMENSIONS:
            shape = (shape.numel(),)
        return self._write(site, 1, series.position, CALLING, shape, values, received)

    def mark(self, serial: int, state: int) -> None:
        """Sets a call's state, unless a later call has taken its slot."""
        slot = serial % SLOTS
        if self._serials[slot] == serial:
            self.ring.buffer[slot * SLOT_BYTES + STATE_AT] = state

    def enter_wait(self, series: Series) -> int | None:
        """Charges the time from now on to a wait for the series. Returns what `leave` needs."""
        number, may_be_beside = series.event.number, series.enqueues and self.timeline.is_timed
        if may_be_beside and device_time.is_on_side_stream(series.device, number):
            return None
        return self.core.enter_wait(number, module_calls.in_backward())

    def remember(self, work: Any, series: Series, serial: int) -> None:
        """Keeps a call by its handle until the handle is freed, since another may get its id."""
        forget = functools.partial(self.handles.pop, id(work))
        self.handles[id(work)] = series, serial, weakref.ref(work, forget)

    def catch_up(self, series: Series, state: int = RETURNED) -> None:
        """Notes the calls that C++ has issued since the last one that is known."""
        issued = series.issued()
        if issued > series.position:
            first, calls, series.position = series.position + 1, issued - series.position, issued
            site = series.issuer
            if site is None:
                if series.unknown_site is None:
                    series.unknown_site = self.sites.with_no_line(series, UNKNOWN_OP)
                site = series.unknown_site
            self.patterns.sites += [site] * min(calls, 1 << 15)
            self._write(site, calls, first, state, _NO_SHAPE, -1, -1)

    def enter_native_code(self, series: Series, site: int, least_calls: int) -> None:
        """An abort may come before Python runs again, so this is noted beforehand."""
        self.catch_up(series)
        series.issuer, step = site, self._steps.number
        fields = (series.position + 1, -1 if step is None else step, time_ns() // 1000, -1, -1, 1)
        PACKERS[0](self.ring.buffer, INSIDE_AT, CALLING, 0, site, least_calls, *fields)

    def leave_native_code(self, series: Series, has_returned: bool) -> None:
        try:
            self.catch_up(series, RETURNED if has_returned else CALLING)
        finally:
            series.issuer = None
        if has_returned:
            self.ring.leave_native_code()

    def _write(
        self, site: int, calls: int, position: int, state: int, shape: Any, values: int, got: int
    ) -> int:
        ring, step, size = self.ring, self._steps.number, len(shape)
        ring.written = serial = ring.next_serial()
        slot = serial % SLOTS
        self._serials[slot] = serial
        step = -1 if step is None else step
        PACKERS[size](
            ring.buffer, slot * SLOT_BYTES, *shape,
            state, size, site, calls, position, step, time_ns() // 1000, values, got, serial,
        )  # fmt: skip
        if slot == 0:  # once in each round of the ring
            self.patterns.limit()
        return serial

    @guarded
    def _end_step(self) -> None:
        steps = self._steps
        for series in self.groups.all():
            self.catch_up(series)
        self.patterns.end_step(steps.number)

    def finish(self) -> None:
        for series in self.groups.all():
            self.catch_up(series)
        self.patterns.flush()


def _emit(payload: Payload) -> None:
    """A child's groups, such as that of a checkpoint's own process, are not the rank's."""
    recorder = active()
    if not recorder.place or recorder.place.role != CHILD:
        recorder.observe(payload)


current: Book | None = None


def opened() -> Book:
    """From this process's first group on."""
    global current
    current = current or Book()
    return current


def install() -> None:
    active().on_finish.append(_finish)
    os.register_at_fork(after_in_child=_abandon)


@guarded
def _finish() -> None:
    if current:
        current.finish()


def _abandon() -> None:
    global current
    current = None
