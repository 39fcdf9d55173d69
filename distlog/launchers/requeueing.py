"""Finds the run that a requeued Slurm job goes on with. Run ids hold what that takes."""

import functools
import re
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import msgspec

from distlog.interruptions import ignoring
from distlog.store import disks, layout
from distlog.store.layout import Identity
from distlog.store.reader import DAMAGE

T = TypeVar("T")
_PATIENCE_SECONDS = 5


def digest(text: str) -> str:
    return f"{zlib.crc32(text.encode(errors='replace')) & 0xFFFF:04x}"


def label(name: str, job: str, command: list[str]) -> str:
    """Returns the name in a run's id. It covers the arguments, since a job may vary them."""
    return f"{name[:30]}-{job}.{digest(' '.join(command))}"


@functools.cache
def earlier_run(directory: str, wanted: str) -> Identity | None:
    return _unless_frozen(lambda: _find(Path(directory), wanted))


def last_attempt(run: Path) -> int | None:
    def find() -> int | None:
        return max((segment.writer.attempt for segment in layout.run_segments(run)), default=None)

    return _unless_frozen(find)


def _find(directory: Path, wanted: str) -> Identity | None:
    """Finds the job's newest run with these arguments, or its only one: `--resume` may be new."""
    stem, _, arguments = layout.new_run_id(wanted)[16:-5].rpartition(".")
    pattern = re.compile(rf"\d{{8}}-\d{{6}}-{re.escape(stem)}\.(\w{{4}})-\w{{4}}")
    of_job = [match for name in layout.names_in(directory) if (match := pattern.fullmatch(name))]
    alike = [match for match in of_job if match[1] == arguments or len(of_job) == 1]
    manifests = (Path(directory, match[0], layout.MANIFEST).read_bytes() for match in alike)
    identities = (msgspec.json.decode(content, type=Identity) for content in manifests)
    newest = max(identities, key=lambda identity: identity.created, default=None)
    return newest if newest and layout.RUN_ID.fullmatch(newest.id) else None


def _unless_frozen(find: Callable[[], T]) -> T | None:
    """DISTLOG_DIR may be on a network disk, and a second run is better than a job that hangs."""

    def find_if_intact() -> T | None:
        with ignoring(*DAMAGE):
            return find()
        return None

    return disks.unless_frozen(find_if_intact, _PATIENCE_SECONDS)
