"""A helper process talks to the process that started it through this. See `supervisor.py`.

Each message is a line of JSON. A request goes through a pipe because anyone on the host can read
a command line.
"""

import os
import select
import signal
import sys
import threading
import time
from collections.abc import Callable
from typing import Generic, TypeVar

import msgspec

from distlog.interruptions import ignoring
from distlog.recording import notices
from distlog.recording.place import Place
from distlog.shutdown.deadline import Deadline, seconds_until

POLL_SECONDS = 0.25  # between two checks of whether the job is alive
# A scheduler signals every process of a job, and a helper still has work to do then.
JOB_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)


class Request(msgspec.Struct, kw_only=True):
    """Each request holds all that a helper needs, so that a new one can take over at any time."""

    place: Place
    parent: int = msgspec.field(default_factory=os.getpid)
    subject: str = ""  # each kind of helper gives this its own meaning
    deadline: Deadline | None = None  # set once the job has ended


class Reply(msgspec.Struct):
    text: str
    is_result: bool  # the helper exits after its result


R = TypeVar("R", bound=Request)


class Parent(Generic[R]):
    """A helper makes this first. After that only `notices.say` reaches the job's console."""

    def __init__(self, kind: type[R]) -> None:
        self.is_connected = True
        self._kind, self._unread, self._answers = kind, b"", int(sys.argv[2])
        os.set_inheritable(self._answers, False)
        # Plug-ins print what they like, and TCPStore prints a C++ stack on every hiccup.
        notices.console_fd = os.dup(2)
        os.dup2(1, 2)
        while b"\n" not in self._unread:
            self._read()
            if not self.is_connected:
                os._exit(0)
        line, _, self._unread = self._unread.partition(b"\n")
        self.request = msgspec.json.decode(line, type=kind)  # the latest

    def _read(self) -> None:
        received = os.read(0, 1 << 20)
        self._unread += received
        self.is_connected = bool(received)

    def receive(self, seconds: float) -> list[R]:
        """Returns the new requests, and waits at most `seconds` if there are none yet."""
        pipes = [0] if self.is_connected else []
        if b"\n" not in self._unread and select.select(pipes, [], [], seconds)[0]:
            self._read()
        *lines, self._unread = self._unread.split(b"\n")
        requests = [msgspec.json.decode(line, type=self._kind) for line in lines]
        if requests:
            self.request = requests[-1]
        return requests

    def answer(self, text: str, is_result: bool = False) -> None:
        answer = Reply(text.encode(errors="replace").decode(), is_result)
        with ignoring(OSError), open(self._answers, "wb", closefd=False) as pipe:
            pipe.write(msgspec.json.encode(answer) + b"\n")


def serve(work: Callable[[Request], str]) -> None:
    """Runs a helper that has only one request to answer."""
    parent = Parent(Request)
    parent.answer(work(parent.request), is_result=True)
    os._exit(0)  # a library's threads may never return


def serve_until_end(work: Callable[[Parent[R]], str | None], kind: type[R]) -> None:
    """Runs a helper that lasts as long as the job. None from `work` means that it has failed."""
    for number in JOB_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())  # the thread that started it may block them all
    parent = Parent(kind)
    if (result := work(parent)) is not None:
        parent.answer(result, is_result=True)
    os._exit(result is None)


def is_alive(pid: int) -> bool:
    """The end of input would not tell: a parent's forked children keep the pipe open."""
    import psutil

    with ignoring(psutil.Error):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def die_after_job(is_job_alive: Callable[[], bool], seconds: float) -> None:
    """Ends this process `seconds` after the job, even if its main thread is stuck."""

    def wait() -> None:
        while is_job_alive():
            time.sleep(POLL_SECONDS)
        time.sleep(seconds)
        os._exit(1)

    threading.Thread(target=wait, daemon=True).start()


def die_at(deadline: float) -> None:
    """Ends this process at the deadline, even if its parent is no longer there to kill it."""
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.setitimer(signal.ITIMER_REAL, seconds_until(deadline) + 0.1)
