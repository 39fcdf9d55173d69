"""Records printed lines by patching `write` on the streams, which keep their type and identity."""

import builtins
import functools
import io
import os
import sys
import threading
import time
import traceback
from typing import Any

from distlog.events.codec import MAX_EVENT_BYTES
from distlog.events.job import TRACEBACK, Log
from distlog.events.secrets import Secrets
from distlog.integrations.logs import origins, pending
from distlog.interruptions import ignoring
from distlog.recording.guard import guarded
from distlog.recording.integration import Integration
from distlog.recording.patching import Nesting, Unbound, transparent, wrap
from distlog.recording.place import CHILD, RANK
from distlog.recording.recorder import active
from distlog.settings import LEVELS
from distlog.store import echo

_INFO = LEVELS["INFO"]  # what a printed line counts as
_LOOK_SECONDS = 1  # `print` looks for a reopened stream for this long after a sign of one
_SAVED_CHARACTERS = 1 << 14  # of an unfinished line, which is more than the progress record holds
_CONSOLE = "_DISTLOG_CONSOLE"  # tells a rank's children which files its stdout and stderr are
_printing_traceback = Nesting()


def _file_of(fd: int) -> str:
    with ignoring(OSError):
        status = os.fstat(fd)
        return f"{status.st_dev}:{status.st_ino}"
    return "closed"


@guarded
def _publish_console() -> None:
    place = active().place
    if place and place.role == RANK:
        os.environ[_CONSOLE] = f"{_file_of(1)} {_file_of(2)}"


def _split(text: str) -> tuple[list[str], str]:
    """Returns the finished lines and the rest. A traceback counts as one line, to stay whole."""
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
    """Records what is printed to one of stdout and stderr, through whichever stream object."""

    def __init__(self, source: str, fd: int) -> None:
        self._source, self._fd = source, fd
        self._echo = echo.ChecksumWriter()
        self.reset()

    def reset(self) -> None:
        self._unfinished: dict[int, str] = {}  # by thread: print() writes its newline apart
        self._saved = ""
        self._echo.reset()

    def attach(self, stream: Any) -> None:
        if not isinstance(stream, io.TextIOWrapper) or "write" in vars(stream):
            return
        vars(stream)["write"] = _TappedStream(self, stream).write
        # Whoever reopens the console asks the old stream for one of these first.
        for owner, name in ((stream, "fileno"), (stream, "detach"), (stream.buffer, "seekable")):
            if hasattr(owner, "__dict__") and name not in vars(owner):
                vars(owner)[name] = _Announcing(getattr(owner, name)).call

    @guarded
    def is_diverted(self) -> bool:
        """What a rank's child writes into a pipe or a file is data, and no console output."""
        console = os.environ.get(_CONSOLE)
        return console is not None and _file_of(self._fd) not in console.split()

    @guarded
    def see(self, text: str) -> None:
        # Between print()'s arguments do the least: another rank's line could get in there.
        thread = threading.get_ident()
        so_far = self._unfinished.get(thread, "")
        if text == " " and so_far:
            self._unfinished[thread] = so_far + text
            return
        is_next_argument = so_far[-1:] == " " and "\n" not in text and "\r" not in so_far
        if not is_next_argument and origins.is_replay(sys._getframe(2)):
            return
        rest = self._unfinished.pop(thread, "") + text
        if "\n" in text or "\r" in rest or len(rest) > echo.MAX_LINE_CHARACTERS:
            rest = self._record_whole_lines(rest)
        if rest:
            self._unfinished[thread] = rest
        self._save_unfinished()

    def _record_whole_lines(self, text: str) -> str:
        """Records the finished lines of `text`, and returns the unfinished rest."""
        if "PRIVATE KEY-----" in text:  # its lines, one by one, would not look like a secret
            text = Secrets().redact(text)
        lines, rest = _split(text)
        if TRACEBACK not in rest or len(rest) > MAX_EVENT_BYTES:
            rest = echo.last_redraw(rest)
            if len(rest) > echo.MAX_LINE_CHARACTERS:
                lines, rest = [*lines, rest], ""
        self._record(lines)
        return rest

    def _record(self, lines: list[str]) -> None:
        recorder = active()
        if recorder.settings.level > _INFO:
            return
        for line in lines:
            shown = line if TRACEBACK in line else echo.last_redraw(line).rstrip("\r")
            if shown.strip():
                log = Log(level="INFO", message=shown, source=self._source)
                pending.record(recorder, log, _INFO, recorder.core.step)

    def _save_unfinished(self) -> None:
        """Keeps an unfinished line in the progress record, since it would die with the rank."""
        recorder, rest = active(), "\n".join(self._unfinished.values())
        if (
            rest != self._saved
            and recorder.progress
            and recorder.spool
            and recorder.settings.level <= _INFO
        ):
            self._saved = rest
            shown = recorder.spool.secrets.redact(rest[-_SAVED_CHARACTERS:])
            recorder.progress.set_unfinished_line(self._fd, shown)

    @guarded
    def echo(self, text: str, encoding: str) -> None:
        # Also with no place yet: a child gets its own only at the end of its first line.
        place, path = active().place, None
        if place and place.scratch and place.redirected:
            path = echo.path_of(place.scratch, place.attempt, place.rank, self._fd)
        self._echo.feed(text.encode(encoding, "backslashreplace"), path)

    @guarded
    def end_traceback(self) -> None:
        if TRACEBACK in self._unfinished.get(threading.get_ident(), ""):
            self._record([self._unfinished.pop(threading.get_ident()).rstrip("\n")])
            self._save_unfinished()

    @guarded
    def flush(self) -> None:
        unfinished, self._unfinished = self._unfinished, {}
        if unfinished:
            self._record(list(unfinished.values()))
            self._save_unfinished()
            self.echo("\n", "ascii")


class _TappedStream:
    """Its `write` is a bound method, as the stream's own is, and so binds to no other class."""

    def __init__(self, tap: _Tap, stream: Any) -> None:
        self._tap, self._recorder = tap, active()
        self._write, self._stream = stream.write, stream

    def write(self, text: str, /) -> int:
        if not isinstance(text, str):  # click probes streams with b""
            return self._write(text)
        place = self._recorder.place
        if (not place or place.role == CHILD) and self._tap.is_diverted():
            return self._write(text)
        is_console = place and not place.redirected
        if is_console and text[-1:] == "\n":
            # The newline goes first. Another rank's line could come between it and its text.
            try:
                return self._write(text)
            finally:
                self._tap.see(text)
        self._tap.see(text)
        if not is_console:  # before the line, which the node process may read at once
            self._tap.echo(text, self._stream.encoding)
        return self._write(text)


_stdout, _stderr = _Tap("stdout", 1), _Tap("stderr", 2)


def _attach(sys: Any) -> None:
    for tap, name in ((_stdout, "stdout"), (_stderr, "stderr")):
        stream = getattr(sys, name)
        # Before init(), a script may have put a tee of its own in front of the real stream.
        tap.attach(stream if isinstance(stream, io.TextIOWrapper) else getattr(sys, f"__{name}__"))
        os.register_at_fork(after_in_child=tap.reset)
    active().on_open.append(_publish_console)
    active().on_finish.append(flush)
    active().on_tick.append(_print.restore)
    wrap(traceback, "print_exception", _in_one_piece)


def flush() -> None:
    pending.flush()
    _stdout.flush()
    _stderr.flush()


def _in_one_piece(original: Any) -> Any:
    """Holds a traceback together, since `print_exception` prints it frame by frame."""

    def print_exception(*args: Any, **kwargs: Any) -> Any:
        try:
            with _printing_traceback:
                return original(*args, **kwargs)
        finally:
            _stdout.end_traceback()
            _stderr.end_traceback()

    return print_exception


class _Announcing:
    def __init__(self, method: Any) -> None:
        self._method = method

    def call(self, *args: Any, **kwargs: Any) -> Any:
        caller = sys._getframe().f_back
        if caller and {"open", "fdopen", "TextIOWrapper"}.intersection(caller.f_code.co_names):
            _print.look_first()
        return self._method(*args, **kwargs)


class _Print:
    """Nothing reports an assignment to sys.stdout. Once one is likely, `print` looks for it."""

    def __init__(self) -> None:
        self._original: Any = None
        self._replacement: Any = None
        self._looks_until = 0.0

    def look_first(self) -> None:
        self._looks_until = time.monotonic() + _LOOK_SECONDS
        if self._replacement:
            return
        self._original = original = builtins.print

        def look_and_print(*args: Any, **kwargs: Any) -> Any:
            _follow_rewrapped_streams()
            return original(*args, **kwargs)

        self._replacement = builtins.print = functools.update_wrapper(
            Unbound(transparent(look_and_print), "print"), original, updated=()
        )

    def restore(self) -> None:
        """Looks for new streams at each watchdog tick, and puts `print` back when it is due."""
        is_over = time.monotonic() > self._looks_until
        _follow_rewrapped_streams()
        if is_over and builtins.print is self._replacement:  # else the script's own is in front
            builtins.print, self._replacement = self._original, None


_print = _Print()


@guarded
def _follow_rewrapped_streams() -> None:
    """Scripts reopen the console to change its encoding or buffering."""
    for tap, stream, fd in ((_stdout, sys.stdout, 1), (_stderr, sys.stderr, 2)):
        with ignoring(OSError, ValueError):
            if type(stream) is io.TextIOWrapper and io.TextIOWrapper.fileno(stream) == fd:
                tap.attach(stream)


INTEGRATION = Integration("logs.console", {"sys": _attach})
