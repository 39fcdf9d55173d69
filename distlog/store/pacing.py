"""Keeps a series whole in bounded room, however long the job turns out to run.

At first each of a kind's events goes to the `series` lane, which is never trimmed. Whenever the
kind has used up another quota of bytes there, half as many do. The others go to the `detail` lane,
which stays only while there is room. The spool asks a kind's `Pace` about each of its events.
"""

from typing import NamedTuple

from distlog.events.codec import Payload
from distlog.events.metrics import MetricValues
from distlog.events.outlines import JOINS, Outline
from distlog.events.timing import TimeWindow

# A kind's quota, as a part of the rank's share. A week of 1,024 ranks takes about ten quotas of
# each kind, which come to a third of the default share.
_QUOTA_PARTS = {MetricValues.kind: 1 / 64, TimeWindow.kind: 1 / 256}
_USUAL_QUOTA_PART = 1 / 1024
_MOST_EVENTS_OF_A_STEP = 256  # more count as another step, since a job's step may never change


class Unfinished(NamedTuple):
    """Holds an outline that is still growing, with the step and the time of its last event."""

    outline: Outline
    step: int | None
    us: int


class Pace:
    """Decides which events of one kind are kept for good.

    A sampled kind keeps one step in `stride`, so all ranks keep the same steps. A kind that can be
    joined keeps one outline for each `stride` events.
    """

    def __init__(self, kind: str) -> None:
        self.stride = 1
        self.unfinished: Unfinished | None = None
        self._join = JOINS.get(kind)
        self._quota_part = _QUOTA_PARTS.get(kind, _USUAL_QUOTA_PART)
        self._kept_bytes = 0  # at this stride
        self._step: int | None = None
        self._steps = self._events_of_step = 0
        self._keeps_step = True

    def keeps(self, step: int | None) -> bool:
        """Says whether the next event is kept for good, as it is."""
        if self._join:
            return self.stride == 1
        if step != self._step or self._events_of_step == _MOST_EVENTS_OF_A_STEP:
            self._step, self._events_of_step = step, 0
            self._steps += 1
            self._keeps_step = self._steps % self.stride == 0
        self._events_of_step += 1
        return self._keeps_step

    def count_kept(self, size_bytes: int, share_bytes: int) -> None:
        self._kept_bytes += size_bytes
        if self._kept_bytes > share_bytes * self._quota_part:
            self.stride, self._kept_bytes = 2 * self.stride, 0

    def add_detail(self, payload: Payload, seq: int, step: int | None, us: int) -> bool:
        """Adds an event to the unfinished outline, and says whether the spool should end that."""
        if not self._join:
            return False
        earlier = self.unfinished.outline if self.unfinished else None
        outline = Outline(
            of_kind=payload.kind,
            first_seq=earlier.first_seq if earlier else seq,
            last_seq=seq,
            events=earlier.events + 1 if earlier else 1,
            data=self._join(earlier.data, payload) if earlier else payload,
        )
        self.unfinished = Unfinished(outline, step, us)
        return outline.events >= self.stride
