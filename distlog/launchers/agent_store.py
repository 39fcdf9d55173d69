"""Lets agents agree through torchrun's store. No call here waits for another agent.

Whoever reaches that store can read it, so nothing secret goes in.
"""

import os
import socket
from pathlib import Path
from typing import Any

import msgspec

from distlog.interruptions import ignoring
from distlog.launchers.naming import agree
from distlog.store.layout import Identity
from distlog.transport.sealing import PUBLIC_KEY_BYTES
from distlog.transport.wire import Contact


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
        """Agrees on the run and its first attempt.

        Both come from one agent, since another may already see the new attempt in a shared folder.
        """
        self._store.compare_set(self._key(f"first/{proposed.id}"), "", str(first_attempt))
        agreed = agree(self._store, f"{self._job}/run", proposed)
        return agreed, int(self._store.compare_set(self._key(f"first/{agreed.id}"), "", "0"))

    def attempt(self, previous: int) -> int:
        """Agrees on the attempt, since TORCHELASTIC_RESTART_COUNT differs between its nodes."""
        latest = int(self._store.compare_set(self._key("latest"), "", "-1"))
        # Static rendezvous has no rounds. There, a node that restarts joins any newer attempt.
        start = f"after/{previous}" if self._round is None else f"round/{self._round}"
        agreed = int(self._store.compare_set(self._key(start), "", str(max(latest, previous) + 1)))
        self._attempt = max(agreed, latest)
        self._store.compare_set(self._key("latest"), str(latest), str(self._attempt))
        network = _network()
        first_network = self._store.compare_set(self._key(f"network/{self._attempt}"), "", network)
        if first_network != network.encode():
            self._store.set(self._key(f"several hosts/{self._attempt}"), "yes")
        return self._attempt

    @property
    def has_rounds(self) -> bool:
        """With rounds, a node can join only when all the others begin a new attempt."""
        return self._round is not None

    def introduce(self, public_key: bytes) -> None:
        """Counts this node for the attempt. Its key is listed first, and once for all attempts."""
        if self._store.add(self._key(f"introduced/{public_key.hex()}"), 1) == 1:
            self._store.append(self._key("public keys"), public_key)
        self._store.add(self._key(f"nodes/{self._attempt}"), 1)

    def public_keys(self) -> frozenset[bytes]:
        """Reads all nodes' keys in one call. It would wait if no node had been introduced."""
        keys = self._store.get(self._key("public keys"))
        starts = range(0, len(keys), PUBLIC_KEY_BYTES)
        return frozenset(keys[start : start + PUBLIC_KEY_BYTES] for start in starts)

    def nodes_recording(self) -> int:
        return int(self._store.add(self._key(f"nodes/{self._attempt}"), 0))

    def announce(self, collector: Contact, on_loopback: bool) -> None:
        if on_loopback:
            self._store.set(self._key(f"loopback/{self._attempt}"), collector.address[0])
        self._store.set(self._key(f"collector/{self._attempt}"), msgspec.json.encode(collector))

    def collector(self) -> Contact | None:
        key = self._key(f"collector/{self._attempt}")
        if not self._store.check([key]):
            return None
        return msgspec.json.decode(self._store.get(key), type=Contact)

    def collector_out_of_reach(self) -> str | None:
        """Returns the master address if it has put the collector of several hosts on loopback."""
        keys = [self._key(f"{name}/{self._attempt}") for name in ("loopback", "several hosts")]
        return self._store.get(keys[0]).decode() if self._store.check(keys) else None


def _network() -> str:
    """Names this agent's loopback interface. A host name may not do: containers repeat them."""
    with ignoring(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text() + os.readlink(
            "/proc/self/ns/net"
        )
    return socket.gethostname()
