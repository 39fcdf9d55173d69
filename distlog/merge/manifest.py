"""A run's manifest: who took part, how each rank ended, and what is missing."""

import errno
from pathlib import Path
from typing import Annotated, Any

import msgspec

from distlog.events.codec import MAX_NUMBER
from distlog.events.job import NO_LAUNCHER, Abilities
from distlog.events.ranks import MAX_RANK
from distlog.merge import upgrade
from distlog.store import layout
from distlog.store.files import read_bounded
from distlog.store.layout import Identity, RunError, Writer
from distlog.store.reader import DAMAGE

_MAX_BYTES = 256 << 20  # room for one and a half million writers
_LATEST_START_SECONDS = 1 << 33  # since 1970, which is in the year 2242
_Count = Annotated[int, msgspec.Meta(ge=0, le=(1 << 63) - 1)]
_Rank = Annotated[int, msgspec.Meta(ge=0, lt=MAX_RANK)]


class WriterRecord(msgspec.Struct, kw_only=True):
    name: str
    attempt: _Count
    rank: _Rank | None
    events: _Count = 0
    dropped: _Count = 0  # sequence numbers with no readable line
    damaged_lines: _Count = 0
    trimmed: list[str] = []  # lanes; only where the byte budget explains all that was dropped

    @classmethod
    def of(cls, writer: Writer) -> "WriterRecord":
        return cls(name=writer.name, attempt=writer.attempt, rank=writer.rank)

    @property
    def lost(self) -> int:
        """Counts the dropped events that neither the budget nor a damaged line explains."""
        return 0 if self.trimmed else max(self.dropped - self.damaged_lines, 0)


class Attempt(msgspec.Struct, kw_only=True):
    number: _Count
    world_size: Annotated[int, msgspec.Meta(ge=1, le=MAX_RANK)] = 1
    launcher: str = NO_LAUNCHER
    abilities: Abilities | None = None
    hosts: dict[str, list[_Rank]] = {}
    exit_codes: dict[_Rank, int | None] = {}  # by rank
    missing_ranks: list[_Rank] = []  # nothing of theirs is here
    partial_ranks: list[_Rank] = []  # their record stops before their end
    stray_ranks: list[_Rank] = []  # files of theirs are here, though the job had no such rank

    @property
    def launcher_abilities(self) -> Abilities:
        return self.abilities or Abilities()


class Manifest(Identity, kw_only=True):
    created: Annotated[float, msgspec.Meta(ge=0, le=_LATEST_START_SECONDS)]
    damage: str = ""  # what was wrong with the manifest that this one replaces
    spools: str = ""  # a fingerprint of what was merged
    events: _Count = 0
    rows: _Count = 0
    last_time: Annotated[float, msgspec.Meta(ge=0, le=MAX_NUMBER / 1e6)] | None = None
    command: list[str] = []
    versions: dict[str, str] = {}
    attempts: list[Attempt] = []
    writers: list[WriterRecord] = []

    def __post_init__(self) -> None:
        numbers = [attempt.number for attempt in self.attempts]
        if numbers != sorted({writer.attempt for writer in self.writers}):
            raise ValueError("its attempts are not those of its writers")
        if self.spools and not numbers:
            raise ValueError("it is merged and has no attempt")

    def attempt(self, number: int) -> Attempt:
        return next(one for one in self.attempts if one.number == number)

    @property
    def most_ranks(self) -> int:
        """The world size of its largest attempt."""
        return max((attempt.world_size for attempt in self.attempts), default=1)

    @property
    def complete(self) -> bool:
        gaps = any(attempt.missing_ranks or attempt.partial_ranks for attempt in self.attempts)
        return not gaps and not any(w.dropped or w.damaged_lines for w in self.writers)


class _Header(msgspec.Struct):
    """What is worth keeping of a manifest whose other fields cannot be read."""

    format: Annotated[int, msgspec.Meta(ge=1)]
    id: Any = None
    name: Any = None
    created: Any = None


def read_manifest(run: Path) -> Manifest:
    """The spools are the truth, so a missing or damaged manifest is made anew from them."""
    header = _Header(layout.FORMAT)
    try:
        content = read_bounded(run / layout.MANIFEST, _MAX_BYTES)
        header = msgspec.json.decode(content, type=_Header)
        if header.format > layout.FORMAT:
            raise RunError(
                f"{run} is in format {header.format}, and this distlog reads up to"
                f" {layout.FORMAT}: upgrade torch-distlog."
            )
        manifest = msgspec.json.decode(content, type=Manifest)
        for attempt in manifest.attempts:
            attempt.abilities = upgrade.abilities(attempt.launcher, attempt.abilities)
        return manifest
    except DAMAGE as error:
        return _made_anew(run, header, f"could not be decoded ({error})")
    except OSError as error:
        if error.errno == errno.EFBIG:
            return _made_anew(run, header, f"was larger than {_MAX_BYTES >> 20} MiB")
        if error.errno == errno.ENOENT:
            return _made_anew(run, header, "")
        raise


def _made_anew(run: Path, header: _Header, damage: str) -> Manifest:
    found = list(layout.run_segments(run))
    if not found:
        why = f" It {damage}." if damage else ""
        raise RunError(f"{run} has no readable {layout.MANIFEST} and no spools.{why}")
    run_id = header.id if isinstance(header.id, str) else run.name
    name = run_id[16:-5] if layout.RUN_ID.fullmatch(run_id) else run_id
    name = header.name if isinstance(header.name, str) else name
    if isinstance(header.created, int | float) and 0 <= header.created <= _LATEST_START_SECONDS:
        # Nothing is lost, since a merge works out all the other fields.
        return Manifest(format=header.format, id=run_id, name=name, created=header.created)
    created = min(_LATEST_START_SECONDS, *(max(segment.modified, 0) for segment in found))
    return Manifest(format=header.format, id=run_id, name=name, created=created, damage=damage)
