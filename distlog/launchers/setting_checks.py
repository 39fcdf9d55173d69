"""The settings as a job starts with them, checked also for the names that they hold."""

from collections.abc import Iterator, Mapping

from distlog import settings
from distlog.recording.integration import all_integrations
from distlog.settings import Settings, suggestion


def read(overrides: Mapping[str, object] | None = None) -> tuple[Settings, list[str]]:
    """The settings, and one sentence for each thing in them that will have no effect."""
    chosen, problems = settings.read(overrides)
    return chosen, [*problems, *_unknown_integrations(chosen)]


def _unknown_integrations(chosen: Settings) -> Iterator[str]:
    for pattern in chosen.disable:
        if not any(known.matches(pattern) for known in all_integrations()):
            hint = suggestion(pattern, [known.name for known in all_integrations()])
            yield f"DISTLOG_DISABLE has {pattern!r}, which matches no integration{hint}"
