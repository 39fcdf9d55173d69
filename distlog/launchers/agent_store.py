"""What agents agree on through torchrun's store. No call here waits for another agent."""

import os
import socket
from pathlib import Path
from typing import Any

import msgspec

from distlog.interruptions import ignoring
from distlog.launchers.naming import agree
from distlog.store.layout import Identity


class AgentStore:
    def __init__(self, group: Any) -> None:
        handler = group.spec.rdzv_handler
        self.nodes: int = group.group_world_size
        # c10d gives each round a prefix of its own, and the run outlasts the rounds.
        self._store = getattr(group.store, "underlying_store", group.store)
        self._job = handler.get_run_id()
        holder = getattr(handler, "_state_holder", None)
        self._round: int | None = holder.state.round if holder else None
        self._attempt = 0

    def _key(self, name: str) -> str:
        return f"distlog/{self._job}/{name}"

    def run(self, proposed: Identity, first_attempt: int) -> tuple[Identity, int]:
        """Both come from one agent: another may already see the new attempt in a shared folder."""
        self._store.compare_set(self._key(f"first/{proposed.id}"), "", str(first_attempt))
        agreed = agree(self._store, f"{self._job}/run", proposed)
        return agreed, int(self._store.compare_set(self._key(f"first/{agreed.id}"), "", "0"))

    def attempt(self, previous: int) -> int:
        """TORCHELASTIC_RESTART_COUNT will not do: it differs between the nodes of one attempt."""
        latest = int(self._store.compare_set(self._key("latest"), "", "-1"))
        # Static rendezvous has no rounds. There, a node that restarts joins any newer attempt.
        start = f"after/{previous}" if self._round is None else f"round/{self._round}"
        agreed = int(self._store.compare_set(self._key(start), "", str(max(latest, previous) + 1)))
        self._attempt = max(agreed, latest)
        self._store.compare_set(self._key("latest"), str(latest), str(self._attempt))
        network = _network()
        if (
            self._store.compare_set(self._key(f"network/{self._attempt}"), "", network)
            != network.encode()
        ):
            self._store.set(self._key(f"several hosts/{self._attempt}"), "yes")
        self._store.add(self._key(f"nodes/{self._attempt}"), 1)
        return self._attempt

    def nodes_recording(self) -> int:
        return int(self._store.add(self._key(f"nodes/{self._attempt}"), 0))

    def announce(self, address: tuple[str, int] | None, on_loopback: bool) -> None:
        if address:
            if on_loopback:
                self._store.set(self._key(f"loopback/{self._attempt}"), address[0])
            self._store.set(self._key(f"collector/{self._attempt}"), msgspec.json.encode(address))

    def collector(self) -> tuple[str, int] | None:
        key = self._key(f"collector/{self._attempt}")
        if not self._store.check([key]):
            return None
        return msgspec.json.decode(self._store.get(key), type=tuple[str, int])

    def collector_out_of_reach(self) -> str | None:
        """The master address, if it has put the collector of several hosts on loopback."""
        keys = [self._key(f"{name}/{self._attempt}") for name in ("loopback", "several hosts")]
        return self._store.get(keys[0]).decode() if self._store.check(keys) else None


def _network() -> str:
    """The same for agents that share a loopback interface. Containers repeat host names."""
    with ignoring(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text() + os.readlink(
            "/proc/self/ns/net"
        )
    return socket.gethostname()
