"""distlog's own console lines."""

import contextlib
import os
import shlex
import zlib

console_fd = 2
_said: set[str] = set()


def write(text: str, fd: int | None = None) -> None:
    """Writes past Python's streams, so that it is neither recorded nor able to re-enter them."""
    with contextlib.suppress(OSError), open(fd or console_fd, "wb", closefd=False) as console:
        console.write(text.encode(errors="backslashreplace"))


def say(text: str) -> None:
    write("".join(f"distlog: {line}\n" for line in text.splitlines()))


def say_once(topic: str, text: str, scratch: str | None = None) -> None:
    """Once in this process and, given the launcher's scratch directory, once on this node."""
    if topic in _said:
        return
    _said.add(topic)
    if scratch:
        try:
            os.mkdir(os.path.join(scratch, f"said-{zlib.crc32(topic.encode())}"))
        except FileExistsError:
            return
        except OSError:
            pass  # better twice than never
    say(text)


def unmerged_notice(path: os.PathLike[str]) -> str:
    run = shlex.quote(os.fspath(path))
    return f"the run is in {run}; its first reader will merge it.\nnext: distlog show {run}"
