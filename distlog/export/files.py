"""Where the exporters that write files put them."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

from distlog.events.urls import is_url
from distlog.store import layout


@contextlib.contextmanager
def writing(folder: str, name: str) -> Iterator[Path]:
    """A file to write. It appears as `name` in `folder`, a path or a URL, only once it is whole."""
    if is_url(folder):
        from distlog.store.remote import Remote

        with tempfile.TemporaryDirectory(prefix="distlog-") as scratch:
            yield Path(scratch, name)
            Remote(folder).write(name, Path(scratch, name))
        return
    partial = Path(folder, f".{name}.{layout.new_folder()}").expanduser()
    partial.parent.mkdir(parents=True, exist_ok=True)
    try:
        yield partial
        partial.replace(partial.with_name(name))
    finally:
        partial.unlink(missing_ok=True)
