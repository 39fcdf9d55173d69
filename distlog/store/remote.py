"""Reads and writes a directory at an fsspec URL. docs/torchx.md says what an upload puts there."""

import posixpath
import re
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

import fsspec

from distlog.interruptions import ignoring
from distlog.store import layout
from distlog.store.files import hidden_name, replacing

T = TypeVar("T")
_TAIL = re.compile(r"(.+)\.from-(\d{1,12})")


def tail_name(segment: str, offset: int) -> str:
    """Object stores cannot append, so the newest bytes of a large segment are a file apart."""
    return f"{segment}.from-{offset}"


def split_tail(name: str) -> tuple[str, int]:
    """Returns the file that `name` is a part of, and the offset at which the part starts."""
    match = _TAIL.fullmatch(name)
    return (match[1], int(match[2])) if match else (name, 0)


class Remote:
    """Names are relative to the URL, with `/` between their parts."""

    def __init__(self, url: str) -> None:
        self._fs, root = fsspec.core.url_to_fs(url, skip_instance_cache=True)
        self._root: str = root.rstrip("/") or root
        # Object stores write a file whole or not at all, and take several calls at a time.
        self._is_object_store: bool = self._fs.async_impl
        self._made: set[str] = set()

    def path(self, name: str) -> str:
        return posixpath.join(self._root, name) if name else self._root

    def is_directory(self, local: Path) -> bool:
        return "file" in self._fs.protocol and Path(self._root).resolve() == local.resolve()

    def names(self, folder: str = "") -> list[str]:
        self._fs.invalidate_cache()
        found = self._fs.ls(self.path(folder), detail=False)
        return sorted(posixpath.basename(path.rstrip("/")) for path in found)

    def sizes(self, folder: str) -> dict[str, int]:
        """Returns the size of every file below `folder`, by its path from there."""
        self._fs.invalidate_cache()
        root = self.path(folder).strip("/")
        found = self._fs.find(self.path(folder), detail=True)
        return {p.strip("/")[len(root) :].lstrip("/"): i["size"] or 0 for p, i in found.items()}

    def read(self, name: str) -> bytes:
        return self._fs.cat_file(self.path(name))

    def download(self, name: str, local: Path) -> None:
        with replacing(local) as partial:
            self._fs.get_file(self.path(name), str(partial))

    def write(self, name: str, content: bytes | Path) -> None:
        """A writer that is killed half-way leaves the earlier copy whole."""
        target = first = self.path(name)
        folder, base = posixpath.split(target)
        if not self._is_object_store:
            first = posixpath.join(folder, hidden_name(base))
            if folder not in self._made:
                top, slash, _ = name.partition("/")
                is_in_a_run = slash and layout.RUN_ID.fullmatch(top)
                if "file" in self._fs.protocol and is_in_a_run:
                    layout.make_run_directory(Path(self.path(top)))
                self._fs.makedirs(folder, exist_ok=True)
        self._made.discard(folder)  # until a write has worked there
        if isinstance(content, Path):
            self._fs.put_file(str(content), first)
        else:
            self._fs.pipe_file(first, content)
        if first != target:
            self._fs.mv(first, target)
        self._made.add(folder)

    def remove(self, name: str) -> None:
        with ignoring(Exception):  # a job may be allowed to write but not to delete
            self._fs.rm_file(self.path(name))

    def each(self, action: Callable[[T], object], items: Iterable[T]) -> None:
        with ThreadPoolExecutor(8 if self._is_object_store else 1) as pool:
            list(pool.map(action, items))
