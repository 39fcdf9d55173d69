"""Says where things lie in a run directory. docs/format.md describes it for readers."""

import collections
import os
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import msgspec

from distlog.events.ranks import MAX_RANK
from distlog.interruptions import ignoring, pass_on
from distlog.store.files import replace_file

FORMAT = 3
MANIFEST = "manifest.json"
EVENTS = "events.parquet"
JOB_LOG = "job.log"
SPOOLS = "spools"
EXPORTS = "exports"
DERIVED = "derived"
MERGED = (EVENTS, JOB_LOG, MANIFEST)  # the last vouches for the others
# A writer's lanes, the most needed first. The byte budget removes segments of the last two.
ESSENTIAL, SERIES, DETAIL, BULK = LANES = ("essential", "series", "detail", "bulk")
TRIMMED_LANES = (DETAIL, BULK)
FIRST_SEGMENT = "-000000.jsonl"  # the end of its name
SHARED_SUFFIX = ".json.gz"

RUN_ID = re.compile(r"\d{8}-\d{6}-[\w.-]{1,60}", re.ASCII)
FOLDER = re.compile(r"[0-9a-f]{8}")
_WRITER = r"a(\d{1,6})-r(\d{1,7}|x)-p(\d{1,10})-([0-9a-f]{6})"
_SEGMENT = re.compile(rf"{_WRITER}\.({'|'.join(LANES)})-(\d{{6,9}})\.jsonl", re.ASCII)
_SHARED = re.compile(r"[0-9a-f]{32}" + re.escape(SHARED_SUFFIX))


class RunError(Exception):
    """A run cannot be found, read or used as asked. The message is one line for the user."""


class Writer(NamedTuple):
    """A writer is one process that records. Launchers and node processes have no rank."""

    attempt: int
    rank: int | None
    pid: int
    token: str

    @classmethod
    def new(cls, attempt: int, rank: int | None) -> "Writer":
        # Containers repeat host names and pids. os.urandom draws from no generator of the job's.
        return cls(attempt, rank, os.getpid(), os.urandom(3).hex())

    @classmethod
    def of(cls, file_name: str) -> "Writer | None":
        match = re.match(_WRITER + r"\.", file_name, re.ASCII)
        if not match:
            return None
        attempt, rank, pid, token = match.groups()
        return cls(int(attempt), None if rank == "x" else int(rank), int(pid), token)

    @property
    def name(self) -> str:
        rank = "x" if self.rank is None else self.rank
        return f"a{self.attempt}-r{rank}-p{self.pid}-{self.token}"

    @property
    def is_possible(self) -> bool:
        """A file's name has room for a larger rank than any job has."""
        return (self.rank or 0) < MAX_RANK

    def segment_name(self, lane: str, number: int) -> str:
        return f"{self.name}.{lane}-{number:06}.jsonl"


class Segment(NamedTuple):
    path: str
    writer: Writer
    lane: str
    number: int
    size: int
    modified: float

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]


def is_shared_name(name: str) -> bool:
    return bool(_SHARED.fullmatch(name))


def holds_events(name: str) -> bool:
    """Tells whether this is a segment or a shared file. Any copy of one is a prefix of it."""
    return bool(_SEGMENT.fullmatch(name)) or is_shared_name(name)


def is_spool_file(name: str) -> bool:
    """Tells whether a copy of a folder of spools takes this file along."""
    return Writer.of(name) is not None or is_shared_name(name)


def is_trimmed(path: Path) -> bool:
    """Tells whether the byte budget removed this file, as opposed to its run being deleted."""
    match, writer = _SEGMENT.fullmatch(path.name), Writer.of(path.name)
    if not (match and writer) or match[5] not in TRIMMED_LANES or path.exists():
        return False
    return path.with_name(writer.segment_name(ESSENTIAL, 0)).exists()


def lanes_with_gaps(found: list[Segment]) -> dict[str, list[str]]:
    """Returns, by the writer's name, the lanes that lack a segment before their last."""
    numbers = collections.defaultdict(set)
    for segment in found:
        numbers[segment.writer.name, segment.lane].add(segment.number)
    lanes = collections.defaultdict(list)
    for (writer, lane), present in numbers.items():
        if max(present) >= len(present):
            lanes[writer].append(lane)
    return lanes


def segments(folder: str | Path, containing: str = "") -> list[Segment]:
    """Lists a folder's segments, each lane in order. Files may come and go meanwhile."""
    return segments_among(folder, [name for name in names_in(folder) if containing in name])


def segments_among(folder: str | Path, names: list[str]) -> list[Segment]:
    found, prefix = [], os.path.join(folder, "")
    for name in names:
        if match := _SEGMENT.fullmatch(name):
            try:
                stat = os.stat(path := prefix + name)
            except OSError as error:
                pass_on(error)
                continue
            attempt, rank, pid, token, lane, number = match.groups()
            writer = Writer(int(attempt), None if rank == "x" else int(rank), int(pid), token)
            found.append(Segment(path, writer, lane, int(number), stat.st_size, stat.st_mtime))
    return sorted(found, key=lambda segment: (segment.writer.name, segment.lane, segment.number))


def folders(run: str | Path) -> list[Path]:
    """Lists the folders of spools: one for each launcher, or for each rank that had none."""
    spools = Path(run, SPOOLS)
    return [spools / name for name in names_in(spools) if FOLDER.fullmatch(name)]


def run_segments(run: str | Path, containing: str = "") -> Iterator[Segment]:
    for folder in folders(run):
        yield from segments(folder, containing)


def names_in(folder: str | Path) -> list[str]:
    try:
        return sorted(os.listdir(folder))
    except (FileNotFoundError, NotADirectoryError) as error:
        pass_on(error)
        return []


def run_ids_in(folder: str | Path) -> list[str]:
    return list(filter(RUN_ID.fullmatch, names_in(folder)))


def new_run_id(name: str) -> str:
    safe = re.sub(r"[^\w.-]+", "_", name, flags=re.ASCII)[:50] or "run"
    return f"{time.strftime('%Y%m%d-%H%M%S')}-{safe}-{new_folder()[:4]}"


def new_folder() -> str:
    return os.urandom(4).hex()


class Identity(msgspec.Struct, kw_only=True):
    """A manifest holds these fields from the first moment on."""

    format: int
    id: str
    name: str
    created: float

    @classmethod
    def new(cls, name: str) -> "Identity":
        return cls(format=FORMAT, id=new_run_id(name), name=name, created=time.time())


def make_run_directory(run: Path) -> None:
    """A directory of runs that distlog makes is its owner's alone. One that exists stays as is."""
    _make_directory(run.parent, 0o700)
    _make_directory(run)


def _make_directory(path: Path, mode: int = 0o777) -> None:
    """With `exist_ok`, `mkdir` would swallow the TimeoutError of a job's signal handler."""
    try:
        path.mkdir(mode, parents=True)
    except OSError as error:
        pass_on(error)
        if not path.is_dir():
            raise


def run_of(folder: Path) -> Path:
    """Returns the run that a folder of spools belongs to."""
    return folder.parent.parent


def make_folder(folder: Path) -> None:
    """Makes a folder of spools, and whatever is missing above it."""
    make_run_directory(run_of(folder))
    _make_directory(folder.parent)
    _make_directory(folder)


def create_run(run: Path, identity: Identity) -> None:
    make_run_directory(run)
    if not (run / MANIFEST).exists():
        replace_file(run / MANIFEST, msgspec.json.encode(identity))


def merged_files(run: Path) -> list[Path]:
    """Lists what the merge and the exporters have made, in the order in which it is copied."""
    exports = filter(Path.is_file, (run / EXPORTS).rglob("[!.]*"))
    return [*(run / name for name in MERGED), *exports]


def essential_first(segments: list[Segment]) -> list[Segment]:
    return sorted(segments, key=lambda segment: LANES.index(segment.lane))


def remove_if_empty(run: Path) -> None:
    """Removes a run that this process has left, unless other processes still record there."""
    with ignoring(OSError):
        (run / SPOOLS).rmdir()
        (run / MANIFEST).unlink()
        run.rmdir()
