"""The agent's handle on its node process. Nothing here blocks for longer than the exit deadline."""

import ipaddress
import os
import select
import socket
import subprocess

import msgspec
from msgspec.structs import replace

from distlog.interruptions import ignoring, pass_on
from distlog.recording.notices import say_once, unmerged_notice
from distlog.recording.place import Place
from distlog.shutdown.deadline import Deadline, seconds_until
from distlog.shutdown.processes import own_command, own_environment
from distlog.transport.sealing import KeyPair
from distlog.transport.wire import Contact

_MAX_STARTS = 10
END_OF_VERDICT, END_OF_LAST_WORDS = b"\0", b"\4"  # in what the node process says to the agent
STOP, AWAIT_CODE = b"stop", b"await code"  # what a rank with no agent tells its watcher at its end


class Assignment(msgspec.Struct, kw_only=True):
    """All that a node process needs to know, so that a new one can take over at any time.

    It holds the node's private key, so it travels only through the pipe to the node process.
    """

    place: Place
    node: int
    nodes: int = 1
    pids: dict[int, int]  # by rank
    outputs: dict[int, tuple[str, str]]  # torchrun's files for stdout and stderr, or ""
    keys: KeyPair | None = None  # only in a job of several nodes
    members: frozenset[bytes] = frozenset()  # the public keys that the collector admits
    collector: Contact | None = None
    listen_fd: int | None = None
    stdout_fd: int | None = None  # the job's; the node process's own is a pipe to the agent
    failed: bool = False
    peers: int = 0  # the other nodes that have distlog on
    deadline: Deadline | None = None  # set once the job has ended


class NodeHandle:
    def __init__(self) -> None:
        self.assignment: Assignment | None = None
        self._process: subprocess.Popen[bytes] | None = None
        self._listener: socket.socket | None = None
        self._starts = 0
        self._said = b""
        self._unsent = b""  # the keys of a thousand nodes do not fit into the pipe at once
        self._stdout: int | None = None

    def listen(self, host: str, port: int) -> tuple[str, int] | None:
        """The agent holds the collector's socket, so that its port outlives a node process."""
        if not self._listener:
            try:
                self._listener = _bind(host, port)
            except OSError as error:
                pass_on(error)
                say_once(
                    "listen",
                    f"cannot listen on {host}:{port} ({error.strerror}). Each node keeps its own"
                    " record; `distlog merge DIR...` joins them.",
                )
                return None
            self._kill()  # one from an earlier attempt lacks the socket
        return host, self._listener.getsockname()[1]

    @property
    def listens_on_loopback(self) -> bool:
        return bool(
            self._listener and ipaddress.ip_address(self._listener.getsockname()[0]).is_loopback
        )

    def send(self, assignment: Assignment) -> None:
        if self._stdout is None and assignment.place.settings.console == "merged":
            self._stdout = os.dup(1)
        listen_fd = self._listener.fileno() if self._listener else None
        self.assignment = replace(assignment, listen_fd=listen_fd, stdout_fd=self._stdout)
        # A line that may have been begun is finished. The new assignment outdates all others.
        begun, newline, _ = self._unsent.partition(b"\n")
        self._unsent = begun + newline + self._line()
        self.keep_alive()

    def keep_alive(self) -> None:
        """Starts a node process if none runs, and goes on sending it the assignment."""
        running = self._process and self._process.poll() is None
        if not running and self.assignment and self._starts < _MAX_STARTS:
            self._start(self.assignment)
        self._write()

    def _start(self, assignment: Assignment) -> None:
        self._starts += 1
        self._process = subprocess.Popen(
            own_command("distlog.node.process"),
            env=own_environment(),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            pass_fds=[fd for fd in (assignment.listen_fd, self._stdout) if fd is not None],
            start_new_session=True,  # Ctrl-C is for the job
        )
        assert self._process.stdin
        os.set_blocking(self._process.stdin.fileno(), False)
        self._unsent = self._line()

    def _line(self) -> bytes:
        return msgspec.json.encode(self.assignment) + b"\n"

    def _write(self) -> None:
        if self._unsent and self._process and self._process.stdin:
            with ignoring(OSError):
                written = os.write(self._process.stdin.fileno(), self._unsent)
                self._unsent = self._unsent[written:]

    def begin_to_finish(self, failed: bool, deadline: Deadline) -> str:
        """Returns the verdict if that comes ahead of a long merge. `finish` has to follow."""
        if self.assignment:
            self.send(replace(self.assignment, failed=failed, deadline=deadline))
        self._write_rest(deadline)
        self._read_until(END_OF_VERDICT, deadline)
        verdict, _, self._said = self._said.rpartition(END_OF_VERDICT)
        return verdict.decode(errors="replace")

    def finish(self, deadline: Deadline) -> str:
        """Waits for the node process, and returns the lines that end the job's console."""
        if not self.assignment:
            return ""
        try:
            self._read_until(END_OF_LAST_WORDS, deadline)
            last_words, is_whole, _ = self._said.partition(END_OF_LAST_WORDS)
            if is_whole:
                return last_words.decode(errors="replace")
            return unmerged_notice(self.assignment.place.home)
        finally:
            self._kill()
            if self._listener:
                self._listener.close()
            if self._stdout is not None:
                os.close(self._stdout)

    def _write_rest(self, deadline: Deadline) -> None:
        if not (self._process and self._process.stdin):
            return
        poll = select.poll()
        poll.register(self._process.stdin, select.POLLOUT)
        while self._unsent:
            ready = poll.poll(seconds_until(deadline.for_last_words) * 1000)
            if [events for _, events in ready] != [select.POLLOUT]:  # it is frozen or dead
                return
            self._write()

    def _read_until(self, mark: bytes, deadline: Deadline) -> None:
        if not (self._process and self._process.stdout):
            return
        poll = select.poll()
        poll.register(self._process.stdout, select.POLLIN)
        while mark not in self._said and END_OF_LAST_WORDS not in self._said:
            is_ready = poll.poll(seconds_until(deadline.for_last_words) * 1000)
            if not (is_ready and (received := os.read(self._process.stdout.fileno(), 1 << 16))):
                return
            self._said += received

    def _kill(self) -> None:
        if self._process:
            self._process.kill()
            for pipe in filter(None, (self._process.stdin, self._process.stdout)):
                pipe.close()
            with ignoring(subprocess.TimeoutExpired):
                self._process.wait(0.2)
        self._process = None


def _bind(host: str, port: int) -> socket.socket:
    """On the master address alone: left to itself, TCPStore listens on every interface."""
    found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    family, _, _, _, address = min(found)  # IPv4 where there are both
    # Debian maps a host's own name to 127.0.1.1, though the other nodes know it by its real one.
    if address[0] == "127.0.1.1" and host != "127.0.1.1":
        address = ("", port)
    return socket.create_server(address, family=family, backlog=4096)
