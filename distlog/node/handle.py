"""The agent talks to its node process through this, and never waits past the exit deadline."""

import ipaddress
import os
import socket

from msgspec.structs import replace

from distlog.interruptions import pass_on
from distlog.recording.notices import say_once, unmerged_notice
from distlog.shutdown.child_process import Request
from distlog.shutdown.deadline import Deadline
from distlog.shutdown.supervisor import Supervisor
from distlog.transport.sealing import KeyPair
from distlog.transport.wire import Contact

STOP, AWAIT_CODE = "stop", "await code"  # what a rank with no agent tells its watcher at its end


class Assignment(Request, kw_only=True):
    """The node process's request holds the node's private key, so it goes nowhere else."""

    node: int
    nodes: int = 1
    pids: dict[int, int]  # by rank
    outputs: dict[int, tuple[str, str]]  # torchrun's files for stdout and stderr, or ""
    keys: KeyPair | None = None  # only in a job of several nodes
    members: frozenset[bytes] = frozenset()  # the public keys that the collector admits
    collector: Contact | None = None
    listen_fd: int | None = None
    stdout_fd: int | None = None  # the job's, for the merged console
    failed: bool = False
    peers: int = 0  # the other nodes that have distlog on


class NodeHandle:
    def __init__(self) -> None:
        self.assignment: Assignment | None = None
        self._supervisor = Supervisor("distlog.node.process")
        self._listener: socket.socket | None = None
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
            self._supervisor.kill()  # the process of an earlier attempt lacks the socket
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
        self._supervisor.shared_fds = [fd for fd in (listen_fd, self._stdout) if fd is not None]
        self._supervisor.send(self.assignment)

    def keep_alive(self) -> None:
        self._supervisor.keep_alive()

    def begin_to_finish(self, failed: bool, deadline: Deadline) -> str:
        """Returns the verdict if that comes ahead of a long merge. `finish` has to follow."""
        if self.assignment:
            self.send(replace(self.assignment, failed=failed, deadline=deadline))
        return self._supervisor.early_answer(deadline.for_last_words)

    def finish(self, deadline: Deadline) -> str:
        """Waits for the node process, and returns the lines that end the job's console."""
        if not self.assignment:
            return ""
        try:
            last_words = self._supervisor.result(deadline.for_last_words)
            return unmerged_notice(self.assignment.place.home) if last_words is None else last_words
        finally:
            if self._listener:
                self._listener.close()
            if self._stdout is not None:
                os.close(self._stdout)


def _bind(host: str, port: int) -> socket.socket:
    """Binds the master address alone: left to itself, TCPStore listens on every interface."""
    found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    family, _, _, _, address = min(found)  # IPv4 where there are both
    # Debian maps a host's own name to 127.0.1.1, though the other nodes know it by its real one.
    if address[0] == "127.0.1.1" and host != "127.0.1.1":
        address = ("", port)
    return socket.create_server(address, family=family, backlog=4096)
