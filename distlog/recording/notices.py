"""distlog's own console lines."""

import os
import shlex
import sys
import zlib

from distlog.interruptions import ignoring, pass_on
from distlog.store.descriptors import file_behind

console_fd = 2
_first_stderr = file_behind(2) if sys.__stderr__ else None
_said: set[str] = set()


def write(text: str, fd: int | None = None) -> None:
    """Writes past Python's streams, so that it is neither recorded nor able to re-enter them."""
    if fd or has_console():
        with ignoring(OSError), open(fd or console_fd, "wb", closefd=False) as console:
            console.write(text.encode(errors="backslashreplace"))


def has_console() -> bool:
    """Once a script has closed stderr, the next file that it opens gets that number."""
    is_unchanged = _first_stderr is not None and file_behind(2) == _first_stderr
    if console_fd != 2 or is_unchanged:
        return True
    # A file that was put there on purpose, with dup2, is inheritable. One that Python opens is not.
    with ignoring(OSError):
        return os.get_inheritable(2) and not getattr(sys.stderr, "closed", True)
    return False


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
        except FileExistsError as error:
            pass_on(error)
            return
        except OSError as error:
            pass_on(error)
            # better twice than never
    say(text)


def unmerged_notice(path: os.PathLike[str]) -> str:
    run = shlex.quote(os.fspath(path))
    return f"the run is in {run}; its first reader will merge it.\nnext: distlog show {run}"
