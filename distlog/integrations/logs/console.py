"""Records printed lines by patching `write` on the streams, which keep their type and identity."""

import builtins
import contextlib
import functools
import io
import os
import sys
import threading
import traceback
from typing import Any

from distlog.events.codec import MAX_EVENT_BYTES
from distlog.events.job import TRACEBACK, Log
from distlog.integrations.logs import origins
from distlog.recording.guard import guarded
from distlog.recording.integration import Integration
from distlog.recording.patching import Nesting, transparent, wrap
from distlog.recording.recorder import active
from distlog.settings import LEVELS
from distlog.store import echo

_printing_traceback = Nesting()


def _split(text: str) -> tuple[list[str], str]:
    """The finished lines and the rest. A traceback counts as one line, so that it stays whole."""
    at = text.find(TRACEBACK)
    if at < 0:
        *lines, rest = text.split("\n")
        return lines, rest
    start = text.rfind("\n", 0, at) + 1
    lines = text[:start].split("\n")
    if _printing_traceback.depth or not text.endswith("\n"):
        return lines, text[start:]
    return [*lines, text[start:].rstrip("\n")], ""


class _Tap:
    def __init__(self, source: str, fd: int) -> None:
        self._source, self._fd = source, fd
        self.reset()

    def reset(self) -> None:
        self._unfinished: dict[int, str] = {}  # by thread: print() writes its newline apart
        self._checksums = echo.LineChecksums()
        self._echo_fd: int | None = None

    def attach(self, stream: Any) -> None:
        if not isinstance(stream, io.TextIOWrapper) or "write" in vars(stream):
            return
        original = stream.write

        def write(text: str, /) -> int:
            self._see(text, stream)
            return original(text)

        vars(stream)["write"] = write
        # Whoever reopens the console asks the old stream for one of these first.
        for owner, name in ((stream, "fileno"), (stream, "detach"), (stream.buffer, "seekable")):
            if hasattr(owner, "__dict__") and name not in vars(owner):
                vars(owner)[name] = _announcing(getattr(owner, name))

    @guarded
    def _see(self, text: str, stream: Any) -> None:
        if not isinstance(text, str):  # click probes streams with b""
            return
        if not origins.is_replay(sys._getframe(2)):
            thread = threading.get_ident()
            pending = self._unfinished.pop(thread, "") + text
            lines, rest = _split(pending)
            if TRACEBACK in rest and len(rest) <= MAX_EVENT_BYTES:
                self._unfinished[thread] = rest
            elif len(rest := echo.last_redraw(rest)) > echo.MAX_LINE_CHARACTERS:
                lines.append(rest)
            elif rest:
                self._unfinished[thread] = rest
            self._record(lines)
        self._echo(text, stream.encoding)

    def _record(self, lines: list[str]) -> None:
        for line in lines:
            shown = line if TRACEBACK in line else echo.last_redraw(line).rstrip("\r")
            if shown.strip() and active().settings.level <= LEVELS["INFO"]:
                active().observe(Log(level="INFO", message=shown, source=self._source))

    def _echo(self, text: str, encoding: str) -> None:
        place = active().place
        if place and not place.redirected:
            return
        # Also with no place yet: a child gets its own only at the end of its first line.
        checksums = self._checksums.feed(text.encode(encoding, "backslashreplace"))
        if place and place.scratch:
            with contextlib.suppress(OSError):  # at worst, the line is recorded as native too
                if self._echo_fd is None:
                    path = echo.path_of(place.scratch, place.attempt, place.rank, self._fd)
                    self._echo_fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
                if checksums:
                    os.write(self._echo_fd, b"".join(checksums))

    @guarded
    def end_traceback(self) -> None:
        if TRACEBACK in self._unfinished.get(threading.get_ident(), ""):
            self._record([self._unfinished.pop(threading.get_ident()).rstrip("\n")])

    def flush(self) -> None:
        unfinished, self._unfinished = self._unfinished, {}
        if unfinished:
            self._record(list(unfinished.values()))
            self._echo("\n", "ascii")


_stdout, _stderr = _Tap("stdout", 1), _Tap("stderr", 2)


def _attach(sys: Any) -> None:
    for tap, name in ((_stdout, "stdout"), (_stderr, "stderr")):
        stream = getattr(sys, name)
        # Before init(), a script may have put a tee of its own in front of the real stream.
        tap.attach(stream if isinstance(stream, io.TextIOWrapper) else getattr(sys, f"__{name}__"))
        active().on_finish.append(guarded(tap.flush))
        os.register_at_fork(after_in_child=tap.reset)
    active().on_tick.append(_print.restore)
    wrap(traceback, "print_exception", _in_one_piece)


def _in_one_piece(original: Any) -> Any:
    """It prints frame by frame."""

    def print_exception(*args: Any, **kwargs: Any) -> Any:
        try:
            with _printing_traceback:
                return original(*args, **kwargs)
        finally:
            _stdout.end_traceback()
            _stderr.end_traceback()

    return print_exception


def _announcing(method: Any) -> Any:
    def announce(*args: Any, **kwargs: Any) -> Any:
        caller = sys._getframe().f_back
        if caller and {"stdout", "stderr"}.intersection(caller.f_code.co_names):
            _print.look_first()
        return method(*args, **kwargs)

    return announce


class _Print:
    """Nothing reports an assignment to sys.stdout. Once one is likely, `print` looks for it."""

    def __init__(self) -> None:
        self._original: Any = None
        self._replacement: Any = None

    def look_first(self) -> None:
        if self._replacement:
            return
        self._original = original = builtins.print

        def look_and_print(*args: Any, **kwargs: Any) -> Any:
            _follow_rewrapped_streams()
            return original(*args, **kwargs)

        self._replacement = builtins.print = functools.wraps(original)(transparent(look_and_print))

    def restore(self) -> None:
        """At each of the watchdog's ticks, which also finds a stream that nobody announced."""
        _follow_rewrapped_streams()
        if builtins.print is self._replacement:  # else the script has put its own in front
            builtins.print, self._replacement = self._original, None


_print = _Print()


@guarded
def _follow_rewrapped_streams() -> None:
    """Scripts reopen the console to change its encoding or buffering."""
    for tap, stream, fd in ((_stdout, sys.stdout, 1), (_stderr, sys.stderr, 2)):
        with contextlib.suppress(OSError, ValueError):
            if type(stream) is io.TextIOWrapper and io.TextIOWrapper.fileno(stream) == fd:
                tap.attach(stream)


INTEGRATION = Integration("logs.console", {"sys": _attach})
