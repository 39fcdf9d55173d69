"""Lets the node process recognise a rank's late secrets in native output, by their hashes.

The node process has the environment that the job began with. Of a secret that a rank adds to its
own, it gets the first character, the length and a hash, through the launcher's private directory.
"""

import collections
import hashlib
import os
import re
from collections.abc import Iterable, Iterator

from distlog.interruptions import ignoring

_FILE = "secret_hashes"
_READ_BYTES = 1 << 16  # the file's end, which holds the latest thousand or so
_ENTRY = re.compile(r"^(\d+) (\d+) (\w{16})$", re.MULTILINE)


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]


def add(scratch: str, secrets: Iterable[str]) -> None:
    entries = "".join(f"{ord(secret[0])} {len(secret)} {_hash(secret)}\n" for secret in secrets)
    with ignoring(OSError), open(os.path.join(scratch, _FILE), "a") as file:
        file.write(entries)


def find(scratch: str, text: str) -> Iterator[tuple[int, int]]:
    """Yields the spans of `text` that hold a secret."""
    for (first, length), hashes in _read(scratch).items():
        for match in re.finditer(re.escape(first), text):
            start, end = match.start(), match.start() + length
            if _hash(text[start:end]) in hashes:
                yield start, end


def _read(scratch: str) -> dict[tuple[str, int], set[str]]:
    hashes = collections.defaultdict(set)
    with ignoring(OSError), open(os.path.join(scratch, _FILE), "rb") as file:
        file.seek(max(os.fstat(file.fileno()).st_size - _READ_BYTES, 0))
        for first, length, digest in _ENTRY.findall(file.read().decode()):
            hashes[chr(int(first)), int(length)].add(digest)
    return hashes
