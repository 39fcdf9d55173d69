"""Starts, restarts and ends every helper process. `child_process.py` is the helper's own side.

A helper says nothing until its last request, so any earlier output means that it has died. No
method waits for an answer past its `until`, a time on the monotonic clock.
"""

import os
import select
import signal
import subprocess
import sys
import threading

import msgspec

from distlog.interruptions import ignoring
from distlog.recording import notices
from distlog.recording.place import RANK
from distlog.shutdown.child_process import Reply, Request
from distlog.shutdown.deadline import seconds_until
from distlog.store.descriptors import Descriptor

_MAX_STARTS = 10  # a helper that dies this often will not do better the next time
_REAP_SECONDS = 0.05  # one that waits for a frozen disk cannot even be killed
_WRITE_SECONDS = 0.01  # between tries to send the rest of a long request
_VARIABLES = {"DISTLOG": "0", "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}


class Supervisor:
    """Runs the `main` of one module in a helper process, from the first `send` on."""

    def __init__(self, module: str, has_console: bool = True, as_orphan: bool = False) -> None:
        self.request: Request | None = None  # the latest, which a new process begins with
        self.shared_fds: list[
            int
        ] = []  # a new process inherits these, such as the collector's socket
        self._module, self._has_console, self._as_orphan = module, has_console, as_orphan
        self._owner, self._starts = os.getpid(), 0
        self._lock = threading.Lock()  # a rank's background thread also calls `keep_alive`
        self._process: subprocess.Popen[bytes] | None = None
        self._pipes: tuple[Descriptor, ...] = ()  # for requests, and for answers
        self._waiting: Request | None = None
        self._unsent = b""  # a request with a thousand nodes' public keys is larger than the pipe
        self._received = b""

    @property
    def is_ours(self) -> bool:
        """A forked child inherits this object, and must leave the helper alone."""
        return self._owner == os.getpid()

    def send(self, request: Request) -> None:
        """Replaces any request that is still waiting for room in the pipe."""
        self.request = self._waiting = request
        self.keep_alive()

    def keep_alive(self) -> None:
        """Starts the helper if it is not running, and goes on sending the request."""
        if not (self.request and self.is_ours and self._lock.acquire(blocking=False)):
            return
        try:
            if self._has_answered_or_gone() and self._starts < _MAX_STARTS:
                self._start(self.request)
            self._write()
        finally:
            self._lock.release()

    def send_last(self, request: Request) -> None:
        """Tells the helper to finish. From now on it is not started again."""
        # The lock is never released, which turns `keep_alive` off.
        self._lock.acquire(timeout=request.place.settings.exit_seconds / 10)
        self._waiting = request
        self._write()

    def early_answer(self, until: float) -> str:
        """Returns what the helper says ahead of its result, or "" if the result comes first."""
        answer = self._next_answer(until)
        return answer.text if answer and not answer.is_result else ""

    def result(self, until: float, may_go_on: bool = False) -> str | None:
        """Returns None if no result comes in time, and then kills a helper that may not go on."""
        while (answer := self._next_answer(until)) and not answer.is_result:
            pass
        if not (answer or may_go_on):
            self.kill()
        self._disconnect()
        return answer.text if answer else None

    def kill(self) -> None:
        if self._process:
            with ignoring(OSError):
                os.killpg(self._process.pid, signal.SIGKILL)
        self._disconnect()

    def _start(self, request: Request) -> None:
        self._starts += 1
        self._disconnect()
        # Scripts wait for all their children, so a helper that runs beside one is nobody's child.
        is_in_script = request.place.looks_after_folder or request.place.role == RANK
        lasts_as_long_as_job = not request.deadline
        as_orphan = self._as_orphan or (is_in_script and lasts_as_long_as_job)
        has_console = self._has_console and notices.has_console()
        its_requests, requests, answers, its_answers = map(Descriptor, (*os.pipe(), *os.pipe()))
        os.set_blocking(requests.fd, False)
        self._pipes, self._waiting = (requests, answers), request
        try:
            self._process = subprocess.Popen(
                [*_command(self._module, as_orphan), str(its_answers.fd)],
                env=os.environ | _VARIABLES,
                stdin=its_requests.fd,
                stdout=subprocess.DEVNULL,
                stderr=notices.console_fd if has_console else subprocess.DEVNULL,
                pass_fds=[its_answers.fd, *self.shared_fds],
                start_new_session=True,  # Ctrl-C is for the job
            )
        finally:
            its_requests.close()
            its_answers.close()
        if as_orphan:  # this is only the helper's parent, which exits as soon as it has forked
            self._process.wait()

    def _disconnect(self) -> None:
        for pipe in self._pipes:
            pipe.close()
        if self._process:
            with ignoring(subprocess.TimeoutExpired):
                self._process.wait(_REAP_SECONDS)
        self._process, self._pipes, self._unsent, self._received = None, (), b"", b""

    def _has_answered_or_gone(self, seconds: float = 0) -> bool:
        if not (self._pipes and all(pipe.is_ours() for pipe in self._pipes)):
            self._pipes = ()  # a script may close all descriptors
            return True
        poll = select.poll()
        poll.register(self._pipes[1].fd, select.POLLIN)
        return bool(poll.poll(seconds * 1000))

    def _write(self) -> None:
        """Writes what fits, and never to a dead helper: a script may not be ignoring SIGPIPE."""
        with ignoring(OSError):
            while (self._unsent or self._waiting) and not self._has_answered_or_gone():
                if not self._unsent:
                    self._unsent, self._waiting = msgspec.json.encode(self._waiting) + b"\n", None
                self._unsent = self._unsent[os.write(self._pipes[0].fd, self._unsent) :]

    def _next_answer(self, until: float) -> Reply | None:
        """A result stays in `_received`, so `result` finds one that `early_answer` came upon."""
        while b"\n" not in self._received:
            self._write()
            if self._has_answered_or_gone(min(seconds_until(until), _WRITE_SECONDS)):
                if not (self._pipes and (received := os.read(self._pipes[1].fd, 1 << 16))):
                    return None
                self._received += received
            elif not seconds_until(until):
                return None
        line, _, rest = self._received.partition(b"\n")
        answer = msgspec.json.decode(line, type=Reply)
        if not answer.is_result:
            self._received = rest
        return answer


def _command(module: str, as_orphan: bool) -> list[str]:
    # With -m, a file of the user's in the working directory could shadow a library. So that
    # directory leaves the path, and distlog's own goes to its end.
    package_root = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
    code = "import sys; sys.path[0] = sys.argv[1]; sys.path.append(sys.path.pop(0)); "
    if as_orphan:
        code += "import os; os.fork() and os._exit(0); "
    return [sys.executable, "-c", f"{code}from {module} import main; main()", package_root]
