"""Shares DISTLOG_EXIT_SECONDS out among the things that end a job."""

import time

import msgspec

_HAND_OVER_SECONDS = 0.3  # for the last lines to reach whoever waits for them


class Deadline(msgspec.Struct, frozen=True):
    """Its times are on time.monotonic(), which a host's processes share. The earliest is first."""

    began: float
    seconds: float

    @classmethod
    def from_now(cls, seconds: float) -> "Deadline":
        return cls(time.monotonic(), seconds)

    @property
    def for_other_ranks(self) -> float:
        """With no launcher nobody knows whether they are about to end, so the wait is short."""
        return self.began + min(self.seconds / 4, 2.0)

    @property
    def seconds_for_scheduler(self) -> float:
        """The scheduler gets this long to answer why it ends the job."""
        return min(self.seconds / 8, 2.0)

    @property
    def seconds_for_alert(self) -> float:
        """The exit waits this long to report a refusal. A slower receiver still gets its alert."""
        return min(seconds_until(self.for_delivery), 1.5)

    @property
    def for_other_nodes(self) -> float:
        """The other nodes may send their records until then. The merge needs the rest."""
        return self.began + self.seconds * 0.6

    def for_exports(self, upload_follows: bool) -> float:
        """An upload takes the exports along, and gets a quarter of the time that is left."""
        left = seconds_until(self.for_delivery)
        return self.for_delivery - left / 4 if upload_follows else self.for_delivery

    @property
    def for_delivery(self) -> float:
        """The exports, and a node process's upload, must be done by then."""
        return self.for_last_words - _HAND_OVER_SECONDS

    @property
    def for_last_words(self) -> float:
        """The job's process waits no longer for one of ours. It needs the rest to exit."""
        return self.began + self.seconds * 0.85

    @property
    def for_copies(self) -> float:
        """The merged run may be copied until then, even if the merge has used all its time."""
        return self.began + self.seconds * 0.92

    @property
    def for_tracker(self) -> float:
        return self.began + self.seconds / 4

    @property
    def end(self) -> float:
        return self.began + self.seconds


def seconds_until(moment: float) -> float:
    return max(moment - time.monotonic(), 0)
