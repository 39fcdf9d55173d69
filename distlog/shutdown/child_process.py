"""A process of ours that runs other people's code, which may print, hang or crash."""

import os
import queue
import select
import signal
import subprocess
import sys
import threading
from collections.abc import Callable

import msgspec

from distlog.interruptions import ignoring
from distlog.recording import notices
from distlog.recording.place import RANK, Place
from distlog.shutdown.deadline import Deadline, seconds_until
from distlog.shutdown.processes import own_command, own_environment
from distlog.store.descriptors import Descriptor

_RESULT = b"="


class Request(msgspec.Struct, kw_only=True):
    place: Place
    parent: int
    subject: str = ""
    deadline: Deadline | None = None


class ChildProcess:
    """The request goes through a pipe, since anyone on the host can read a command line."""

    def __init__(
        self,
        module: str,
        place: Place,
        subject: str = "",
        deadline: Deadline | None = None,
        has_console: bool = True,
        as_orphan: bool = False,
    ) -> None:
        (its_input, commands), (answer, its_output) = os.pipe(), os.pipe()
        self._commands, self._answer = Descriptor(commands), Descriptor(answer)
        # Beside a script it is nobody's child, since scripts wait for all of theirs.
        is_beside_script = deadline is None and (place.looks_after_folder or place.role == RANK)
        as_orphan = as_orphan or is_beside_script
        try:
            self._process = subprocess.Popen(
                own_command(module, as_orphan),
                env=own_environment(),
                stdin=its_input,
                stdout=its_output,
                stderr=notices.console_fd
                if has_console and notices.has_console()
                else subprocess.DEVNULL,
                start_new_session=True,  # Ctrl-C is for the job
            )
        finally:
            os.close(its_input)
            os.close(its_output)
        if as_orphan:
            self._process.wait()
        request = Request(place=place, parent=os.getpid(), subject=subject, deadline=deadline)
        self.tell(msgspec.json.encode(request))

    def _has_answered_or_gone(self, seconds: float = 0) -> bool:
        poll = select.poll()
        poll.register(self._answer.fd, select.POLLIN)
        return bool(poll.poll(seconds * 1000))

    @property
    def is_reachable(self) -> bool:
        has_pipes = self._commands.is_ours() and self._answer.is_ours()
        return has_pipes and not self._has_answered_or_gone()

    def tell(self, line: bytes) -> None:
        if self.is_reachable:  # a script may have restored SIGPIPE's default
            with ignoring(OSError):
                os.write(self._commands.fd, line + b"\n")

    def wait(self, deadline: float) -> str | None:
        """Its result, or None if there is none by the deadline. It is left to go on."""
        answer = b""
        if self._answer.is_ours() and self._has_answered_or_gone(seconds_until(deadline)):
            answer = os.read(self._answer.fd, 1 << 16)
        self._commands.close()
        self._answer.close()
        return answer[1:].decode(errors="replace") if answer.startswith(_RESULT) else None

    def result(self, deadline: float) -> str | None:
        """As `wait`, but the process is gone afterwards."""
        if (answer := self.wait(deadline)) is None:
            with ignoring(OSError):
                os.killpg(self._process.pid, signal.SIGKILL)
        with ignoring(subprocess.TimeoutExpired):
            self._process.wait(0.05)
        return answer


def commands_from_parent(at_end: bytes | None = None) -> "queue.Queue[bytes]":
    """In the child: the lines that it is told."""
    commands: queue.Queue[bytes] = queue.Queue()

    def read() -> None:
        for line in sys.stdin.buffer:
            commands.put(line.strip())
        if at_end:
            commands.put(at_end)

    threading.Thread(target=read, daemon=True).start()
    return commands


def is_alive(pid: int) -> bool:
    """The end of input would not tell: a parent's forked children keep the pipe open."""
    import psutil

    with ignoring(psutil.Error):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def serve(work: Callable[[Request], str]) -> None:
    """The child's `main`. Only `notices.say` still reaches the job's console."""
    answer, notices.console_fd = os.dup(1), os.dup(2)
    for fd in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), fd)
    result = work(msgspec.json.decode(sys.stdin.buffer.readline(), type=Request))
    with ignoring(OSError):
        os.write(answer, _RESULT + result.encode(errors="replace")[: select.PIPE_BUF - 1])
    os._exit(0)  # a library's threads may never return


def die_at(deadline: float) -> None:
    """Also where the parent was killed before it could end this process."""
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.setitimer(signal.ITIMER_REAL, seconds_until(deadline) + 0.1)
