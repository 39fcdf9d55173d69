"""Puts an exporter's files into a folder or under a URL."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

from distlog.events.urls import is_url
from distlog.store.files import replacing


@contextlib.contextmanager
def writing(folder: str, name: str) -> Iterator[Path]:
    """Yields a file to write, which appears as `name` in `folder` only once it is whole."""
    if is_url(folder):
        from distlog.store.remote import Remote

        with tempfile.TemporaryDirectory(prefix="distlog-") as scratch:
            file = Path(scratch, Path(name).name)
            yield file
            Remote(folder).write(name, file)
        return
    path = Path(folder, name).expanduser()
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as partial:
        yield partial
