"""A run's manifest: who took part, how each rank ended, and what is missing."""

from pathlib import Path

import msgspec

from distlog.events.job import NO_LAUNCHER, Abilities, abilities_of
from distlog.interruptions import pass_on
from distlog.store import layout
from distlog.store.layout import Identity, RunError


class WriterRecord(msgspec.Struct, kw_only=True):
    name: str
    attempt: int
    rank: int | None
    events: int = 0
    dropped: int = 0  # sequence numbers with no readable line
    damaged_lines: int = 0


class Attempt(msgspec.Struct, kw_only=True):
    number: int
    world_size: int = 1
    launcher: str = NO_LAUNCHER
    abilities: Abilities | None = None
    hosts: dict[str, list[int]] = {}
    exit_codes: dict[int, int | None] = {}  # by rank
    missing_ranks: list[int] = []  # nothing of theirs is here
    partial_ranks: list[int] = []  # their record stops before their end

    @property
    def launcher_abilities(self) -> Abilities:
        return abilities_of(self.launcher, self.abilities)


class Manifest(Identity, kw_only=True):
    spools: str = ""  # a fingerprint of what was merged
    events: int = 0
    rows: int = 0
    last_time: float | None = None
    command: list[str] = []
    versions: dict[str, str] = {}
    attempts: list[Attempt] = []
    writers: list[WriterRecord] = []

    @property
    def most_ranks(self) -> int:
        """The world size of its largest attempt."""
        return max((attempt.world_size for attempt in self.attempts), default=1)

    @property
    def complete(self) -> bool:
        gaps = any(attempt.missing_ranks or attempt.partial_ranks for attempt in self.attempts)
        return not gaps and not any(w.dropped or w.damaged_lines for w in self.writers)


class _Version(msgspec.Struct):
    format: int


def read_manifest(run: Path) -> Manifest:
    try:
        content = (run / layout.MANIFEST).read_bytes()
        if (version := msgspec.json.decode(content, type=_Version).format) > layout.FORMAT:
            raise RunError(
                f"{run} is in format {version}, and this distlog reads up to {layout.FORMAT}:"
                " upgrade torch-distlog."
            )
        return msgspec.json.decode(content, type=Manifest)
    except (FileNotFoundError, msgspec.DecodeError, UnicodeDecodeError) as error:
        pass_on(error)
        found = list(layout.run_segments(run))
        if not found:
            raise RunError(f"{run} has no readable {layout.MANIFEST} and no spools.") from error
        # The spools are the truth, and all else in a manifest follows from them.
        name = run.name[16:-5] if layout.RUN_ID.fullmatch(run.name) else run.name
        created = min(segment.modified for segment in found)
        return Manifest(format=layout.FORMAT, id=run.name, name=name, created=created)
