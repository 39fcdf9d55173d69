"""Where the exporters that write files put them."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

from distlog.events.urls import is_url
from distlog.store.files import replacing


@contextlib.contextmanager
def writing(folder: str, name: str) -> Iterator[Path]:
    """A file to write. It appears as `name` in `folder`, a path or a URL, only once it is whole."""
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
