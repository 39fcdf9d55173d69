"""A job's agents find the collector and learn each other's public keys. None of them waits."""

import math
import time

from msgspec.structs import replace

from distlog.interruptions import ignoring
from distlog.launchers.agent_store import AgentStore
from distlog.node.handle import Assignment, NodeHandle
from distlog.recording.notices import say_once
from distlog.transport.sealing import KeyPair
from distlog.transport.wire import Contact

_MEET_SECONDS = 15  # agents leave the rendezvous together, so most peers show up at once or never
_LATE_LOOK_SECONDS = 5  # between node 0's later looks, which must cost torchrun's store little


class Meeting:
    """Takes one agent's part in all attempts, and passes what it learns to the node process."""

    def __init__(self, node: NodeHandle) -> None:
        self._node = node
        self._keys: KeyPair | None = None
        # A node that has left the job stays a member, since it may still be sending its record.
        self._members: frozenset[bytes] = frozenset()
        self._store: AgentStore | None = None
        self._next_look, self._meet_until = math.inf, 0.0

    def join(self, store: AgentStore, node: int, master_addr: str, port: int) -> None:
        """Publishes this node's public key, and on node 0 the collector's address."""
        self._store = None
        if store.nodes == 1:
            return
        self._keys = self._keys or KeyPair.new()
        store.introduce(self._keys.public)
        if node == 0 and (address := self._node.listen(master_addr, port)):
            store.announce(Contact(address, self._keys.public), self._node.listens_on_loopback)
        self._store = store

    def begin(self, assignment: Assignment) -> None:
        """Hands the node process an attempt whose workers have started."""
        self._node.send(replace(assignment, keys=self._keys, members=self._members))
        self._next_look, self._meet_until = 0.0, time.monotonic() + _MEET_SECONDS

    def look(self) -> None:
        store, assignment = self._store, self._node.assignment
        if not (store and assignment) or time.monotonic() < self._next_look:
            return
        self._next_look = math.inf  # a store that fails is left alone
        with ignoring(RuntimeError):
            look_for = self._look_for_nodes if assignment.node == 0 else self._look_for_collector
            met = look_for(store, assignment)
            if met != assignment:
                self._node.send(met)
                _check_reach(store)

    def look_last(self) -> None:
        """Meets the nodes that came while this one was waiting in the exit barrier."""
        is_expecting = self._next_look < math.inf
        if is_expecting:
            self._next_look = 0.0
            self.look()

    def _look_for_nodes(self, store: AgentStore, assignment: Assignment) -> Assignment:
        # The count is read first, so that every node in it has its key in the list.
        recording = min(store.nodes_recording(), store.nodes)
        self._members |= store.public_keys()
        now, some_are_missing = time.monotonic(), recording < store.nodes
        if some_are_missing and now < self._meet_until:
            self._next_look = now
        elif some_are_missing or not store.has_rounds:
            self._next_look = now + _LATE_LOOK_SECONDS
        return replace(assignment, peers=recording - 1, members=self._members)

    def _look_for_collector(self, store: AgentStore, assignment: Assignment) -> Assignment:
        collector, now = store.collector(), time.monotonic()
        if not collector and now < self._meet_until:
            self._next_look = now
        return replace(assignment, collector=collector)


def _check_reach(store: AgentStore) -> None:
    if host := store.collector_out_of_reach():
        say_once(
            "loopback",
            f"{host} is a loopback address on rank 0's node, so the other hosts cannot send their"
            " records to it.\nSet --master-addr, or with c10d rendezvous --local-addr on each node,"
            " to an address that they can reach.\nUntil then each node keeps its own record, and"
            " `distlog merge DIR...` joins them.",
        )
