"""The agent's handle on its node process. Nothing here blocks for longer than the exit deadline."""

import contextlib
import os
import socket
import subprocess

import msgspec
from msgspec.structs import replace

from distlog.recording.notices import say_once, unmerged_notice
from distlog.recording.place import Place
from distlog.shutdown.deadline import Deadline, seconds_until
from distlog.shutdown.processes import own_command, own_environment

_MAX_STARTS = 10


class Assignment(msgspec.Struct, kw_only=True):
    """All that a node process needs to know, so that a new one can take over at any time."""

    place: Place
    node: int
    pids: dict[int, int]  # by rank
    outputs: dict[int, tuple[str, str]]  # torchrun's files for stdout and stderr, or ""
    collector: tuple[str, int] | None = None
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
        self._stdout: int | None = None

    def listen(self, host: str, port: int) -> tuple[str, int] | None:
        """The agent holds the collector's socket, so that its port outlives a node process."""
        if not self._listener:
            try:
                self._listener = _bind(host, port)
            except OSError as error:
                say_once(
                    "listen",
                    f"cannot listen on {host}:{port} ({error.strerror}). Each node keeps its own"
                    " record; `distlog merge DIR...` joins them.",
                )
                return None
            self._kill()  # one from an earlier attempt lacks the socket
        return host, self._listener.getsockname()[1]

    def send(self, assignment: Assignment) -> None:
        if self._stdout is None and assignment.place.settings.console == "merged":
            self._stdout = os.dup(1)
        listen_fd = self._listener.fileno() if self._listener else None
        self.assignment = replace(assignment, listen_fd=listen_fd, stdout_fd=self._stdout)
        if not self.revive():
            self._write()

    def revive(self) -> bool:
        running = self._process and self._process.poll() is None
        if running or not self.assignment or self._starts >= _MAX_STARTS:
            return False
        self._starts += 1
        self._process = subprocess.Popen(
            own_command("distlog.node.process"),
            env=own_environment(),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            pass_fds=[fd for fd in (self.assignment.listen_fd, self._stdout) if fd is not None],
            start_new_session=True,  # Ctrl-C is for the job
        )
        assert self._process.stdin
        os.set_blocking(self._process.stdin.fileno(), False)
        self._write()
        return True

    def _write(self) -> None:
        if self._process and self._process.stdin:
            with contextlib.suppress(OSError):
                os.write(self._process.stdin.fileno(), msgspec.json.encode(self.assignment) + b"\n")

    def finish(self, failed: bool) -> str:
        """Waits for the node process, and returns the lines that end the job's console."""
        if not self.assignment:
            return ""
        deadline = Deadline.from_now(self.assignment.place.settings.exit_seconds)
        self.send(replace(self.assignment, failed=failed, deadline=deadline))
        try:
            if self._process:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    allowed = seconds_until(deadline.for_last_words)
                    last_words = self._process.communicate(timeout=allowed)[0]
                    if self._process.returncode == 0:
                        return last_words.decode(errors="replace")
            return unmerged_notice(self.assignment.place.run)
        finally:
            self._kill()
            if self._listener:
                self._listener.close()
            if self._stdout is not None:
                os.close(self._stdout)

    def _kill(self) -> None:
        if self._process:
            self._process.kill()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(0.2)
        self._process = None


def _bind(host: str, port: int) -> socket.socket:
    """On the master address alone: left to itself, TCPStore listens on every interface."""
    found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    family, _, _, _, address = min(found)  # IPv4 where there are both
    # Debian maps a host's own name to 127.0.1.1, though the other nodes know it by its real one.
    if address[0] == "127.0.1.1" != host:
        address = ("", port)
    return socket.create_server(address, family=family, backlog=4096)
