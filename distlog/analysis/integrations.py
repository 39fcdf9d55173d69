"""Which of distlog's integrations observed a run."""

import msgspec

from distlog.analysis.record import Record
from distlog.events.job import Integrations, Unavailable

ATTACHED, UNAVAILABLE, DISABLED = "attached", "unavailable", "disabled"
UNUSED = "unused"  # the job never imported what it observes


class IntegrationState(msgspec.Struct):
    name: str
    state: str
    reason: str = ""  # why it is unavailable, in whole or in part


def hot_core(record: Record) -> str | None:
    """Returns the language of the ranks' hot core: C, Python, or both where nodes differ."""
    languages = {event.data.hot_core or "" for event in record.typed(Integrations)} - {""}
    return " and ".join(sorted(languages)) or None


def integrations(record: Record) -> list[IntegrationState]:
    """By name. Where ranks differ, what is missing on any of them counts."""
    events = [event.data for event in record.typed(Integrations)]
    found = {name: IntegrationState(name, UNUSED) for e in events for name in e.waiting}
    found |= {name: IntegrationState(name, ATTACHED) for e in events for name in e.attached}
    found |= {name: IntegrationState(name, DISABLED) for e in events for name in e.disabled}
    for event in record.typed(Unavailable):
        hook, name, reason = event.data.hook, event.data.integration, event.data.reason
        if name:
            why = reason if hook == name else f"{hook}: {reason}"
            found[name] = IntegrationState(name, UNAVAILABLE, why)
    return [found[name] for name in sorted(found)]
