"""Large data that all ranks record alike, such as a plan, lies once in each folder of spools.

The file is named by the data's digest, and each rank's line holds only that.
"""

import gzip
import hashlib
import io
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import msgspec

from distlog.events.codec import MAX_LINE_BYTES, encode
from distlog.interruptions import ignoring
from distlog.store import layout
from distlog.store.files import read_bounded, replace_file

LEAST_BYTES = 16 << 10  # a shorter line is not worth a file of its own


class File(NamedTuple):
    path: Path
    size: int

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def digest(self) -> str:
        return self.name.removesuffix(layout.SHARED_SUFFIX)


def files(folder: Path) -> list[File]:
    found = []
    for name in filter(layout.is_shared_name, layout.names_in(folder)):
        with ignoring(OSError):
            found.append(File(folder / name, (folder / name).stat().st_size))
    return found


def of_run(run: Path) -> list[File]:
    return [file for folder in layout.folders(run) for file in files(folder)]


def stub(digest: str) -> bytes:
    """Returns what a line has in place of the data."""
    return encode({"<shared>": digest})


def _digest_of(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def keep(folder: Path, line: bytes) -> tuple[bytes, str]:
    """Returns the line with a stub, and the name of the file, which is whole by then."""
    fields = msgspec.json.decode(line, type=dict[str, msgspec.Raw])
    digest = _digest_of(data := bytes(fields["data"]))
    stubbed = msgspec.json.encode(fields | {"data": msgspec.Raw(stub(digest))}) + b"\n"
    path = folder / (digest + layout.SHARED_SUFFIX)
    if not path.exists():
        layout.make_folder(folder)
        replace_file(path, gzip.compress(data, compresslevel=3, mtime=0))
    return stubbed, path.name


def read(digest: str, folders: Iterable[Path]) -> bytes | None:
    """Reads the data from the first folder that has it whole. A copy may be damaged or short."""
    for folder in folders:
        path = folder / (digest + layout.SHARED_SUFFIX)
        with (
            ignoring(OSError, EOFError, zlib.error),
            gzip.open(io.BytesIO(read_bounded(path, MAX_LINE_BYTES))) as file,
        ):
            if _digest_of(data := file.read(MAX_LINE_BYTES)) == digest:
                return data
    return None
