"""A process of ours that runs other people's code, which may print, hang or crash."""

import contextlib
import os
import select
import signal
import subprocess
import sys
from collections.abc import Callable

import msgspec

from distlog.recording import notices
from distlog.recording.place import Place
from distlog.shutdown.deadline import Deadline, seconds_until
from distlog.shutdown.processes import own_command, own_environment

_RESULT = b"="


class Request(msgspec.Struct, kw_only=True):
    place: Place
    parent: int
    subject: str = ""
    deadline: Deadline | None = None


class ChildProcess:
    """The request goes through a pipe, since anyone on the host can read a command line."""

    def __init__(
        self, module: str, place: Place, subject: str = "", deadline: Deadline | None = None
    ) -> None:
        self._process = subprocess.Popen(
            own_command(module),
            env=own_environment(),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=notices.console_fd,
            start_new_session=True,  # Ctrl-C is for the job
        )
        request = Request(place=place, parent=os.getpid(), subject=subject, deadline=deadline)
        self.tell(msgspec.json.encode(request))

    @property
    def is_running(self) -> bool:
        return self._process.poll() is None

    def tell(self, line: bytes) -> None:
        assert self._process.stdin
        if self.is_running:  # a script may have restored SIGPIPE's default
            with contextlib.suppress(OSError):
                os.write(self._process.stdin.fileno(), line + b"\n")

    def result(self, deadline: float) -> str | None:
        """None if there is none by the deadline. Either way the process is gone afterwards."""
        assert self._process.stdin and self._process.stdout
        with self._process.stdin, self._process.stdout as pipe:
            poll = select.poll()
            poll.register(pipe, select.POLLIN)
            ready = poll.poll(seconds_until(deadline) * 1000)
            answer = os.read(pipe.fileno(), 1 << 16) if ready else b""
        self._process.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(0.05)
        return answer[1:].decode(errors="replace") if answer.startswith(_RESULT) else None


def serve(work: Callable[[Request], str]) -> None:
    """The child's `main`. Only `notices.say` still reaches the job's console."""
    answer, notices.console_fd = os.dup(1), os.dup(2)
    for fd in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), fd)
    result = work(msgspec.json.decode(sys.stdin.buffer.readline(), type=Request))
    with contextlib.suppress(OSError):
        os.write(answer, _RESULT + result.encode(errors="replace")[: select.PIPE_BUF - 1])
    os._exit(0)  # a library's threads may never return


def die_at(deadline: float) -> None:
    """Also where the parent was killed before it could end this process."""
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.setitimer(signal.ITIMER_REAL, seconds_until(deadline) + 0.1)
