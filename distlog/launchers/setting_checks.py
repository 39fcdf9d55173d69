"""Reads the settings as a job starts, and checks the integrations and exporters that they name."""

from collections.abc import Iterator, Mapping

from distlog import settings
from distlog.events.urls import public
from distlog.export import exporters
from distlog.recording.integration import all_integrations
from distlog.settings import Settings, suggestion


def read(overrides: Mapping[str, object] | None = None) -> tuple[Settings, list[str]]:
    """Returns the settings, and one sentence for each thing in them that will have no effect."""
    chosen, problems = settings.read(overrides)
    return chosen, [*problems, *_unknown_integrations(chosen), *_unknown_exporters(chosen)]


def _unknown_integrations(chosen: Settings) -> Iterator[str]:
    for pattern in chosen.disable:
        if not any(known.matches(pattern) for known in all_integrations()):
            hint = suggestion(pattern, [known.name for known in all_integrations()])
            yield f"DISTLOG_DISABLE has {pattern!r}, which matches no integration{hint}"


def _unknown_exporters(chosen: Settings) -> Iterator[str]:
    for name in (entry.partition("=")[0] for entry in chosen.export):
        if name not in (known := exporters()):
            hint = suggestion(name, known)
            yield (
                f"DISTLOG_EXPORT has {public(name)!r}, which is not one of {', '.join(known)}{hint}"
            )
