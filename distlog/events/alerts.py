"""Remembers what went to DISTLOG_ALERT, so that no later process sends it again."""

from typing import ClassVar

from distlog.events.codec import Payload


class Alerted(Payload, kw_only=True):
    kind: ClassVar[str] = "job.alerted"
    code: str
    severity: str
    attempt: int  # this and the next are the finding's, which may be older than the event
    step: int | None = None
