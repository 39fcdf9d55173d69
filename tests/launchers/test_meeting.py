"""Agents learn each other's public keys through torchrun's store, in any order."""

import base64
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import msgspec
import pytest
import torch.distributed as dist

from distlog.events.job import Abilities
from distlog.launchers import meeting
from distlog.launchers.agent_store import AgentStore
from distlog.node import handle
from distlog.recording.place import LAUNCHER, Place
from distlog.settings import Settings
from distlog.shutdown import supervisor
from distlog.shutdown.deadline import Deadline
from distlog.store.layout import Identity

PLACE = Place(
    settings=Settings(),
    identity=Identity.new("job"),
    folder="",
    launcher="torchrun",
    abilities=Abilities(runs_node_process=True),
    role=LAUNCHER,
)


class Agent:
    """A real meeting, with this object in the place of its node process's handle."""

    listens_on_loopback = False

    def __init__(self, store):
        self.assignment, self._store = None, store
        self.meeting = meeting.Meeting(self)

    def listen(self, host, port):
        return host, port

    def send(self, assignment):
        self.assignment = assignment

    def start(self, node, nodes, round=None):
        handler = SimpleNamespace(get_run_id=lambda: "job")
        if round is not None:
            handler._state_holder = SimpleNamespace(state=SimpleNamespace(round=round))
        spec = SimpleNamespace(rdzv_handler=handler)
        store = AgentStore(SimpleNamespace(spec=spec, group_world_size=nodes, store=self._store))
        store.attempt(-1)
        self.meeting.join(store, node, "master", 29501)
        self.meeting.begin(handle.Assignment(place=PLACE, node=node, pids={}, outputs={}))
        self.meeting.look()
        return self

    @property
    def key(self):
        return self.assignment.keys.public


@pytest.fixture
def clock(monkeypatch):
    now = SimpleNamespace(seconds=1.0)
    monkeypatch.setattr(meeting, "time", SimpleNamespace(monotonic=lambda: now.seconds))
    return now


def test_a_node_that_comes_an_hour_late_or_is_replaced_is_admitted(clock):
    store = dist.HashStore()
    lead = Agent(store).start(0, 2)
    for _ in range(2):
        clock.seconds += 3600
        lead.meeting.look()
        late = Agent(store).start(1, 2)
        clock.seconds += 10
        lead.meeting.look()
        assert late.key in lead.assignment.members and lead.assignment.peers == 1
        assert late.assignment.collector.key == lead.key


def test_a_node_that_comes_during_the_exit_barrier_is_admitted():
    store = dist.HashStore()
    lead, late = Agent(store).start(0, 2, round=0), Agent(store).start(1, 2, round=0)
    lead.meeting.look_last()
    assert late.key in lead.assignment.members


def test_a_collector_that_comes_during_the_exit_barrier_is_found():
    store = dist.HashStore()
    early, lead = Agent(store).start(1, 2), Agent(store).start(0, 2)
    early.meeting.look_last()
    assert early.assignment.collector.key == lead.key


def test_a_new_node_0_admits_the_nodes_of_earlier_rounds():
    store = dist.HashStore()
    first, second, leaving = (Agent(store).start(node, 3, round=0) for node in range(3))
    first.start(1, 3, round=1)
    second.start(2, 3, round=1)
    new = Agent(store).start(0, 3, round=1)
    first.meeting.look()
    assert new.assignment.members == {first.key, second.key, leaving.key, new.key}
    assert first.assignment.collector.key == new.key


def test_no_private_key_goes_into_the_store_or_the_environment():
    path = Path("store")
    store = dist.FileStore(str(path))
    agents = [Agent(store).start(node, 2) for node in (0, 1)]
    shown = path.read_bytes() + b"".join(os.environb.values())
    for agent in agents:
        private = agent.assignment.keys.private
        assert agent.key in shown
        assert not any(
            f in shown for f in (private, private.hex().encode(), base64.b64encode(private))
        )


def test_the_keys_of_thousands_of_nodes_reach_a_node_process_that_reads_late(monkeypatch):
    reader = """if True:
        import os, time
        from distlog.node.handle import Assignment
        from distlog.shutdown.child_process import Parent
        while not os.path.exists("go"):
            time.sleep(0.01)
        agent = Parent(Assignment)
        while not agent.request.deadline:
            agent.receive(1)
        agent.answer(str(len(agent.request.members)), is_result=True)
    """
    monkeypatch.setattr(supervisor, "_command", lambda *_: [sys.executable, "-c", reader, ""])
    node, assignment = (
        handle.NodeHandle(),
        handle.Assignment(place=PLACE, node=0, pids={}, outputs={}),
    )
    for nodes in (5000, 10_000, 16_384):
        members = frozenset(os.urandom(32) for _ in range(nodes))
        node.send(msgspec.structs.replace(assignment, members=members))
    Path("go").touch()
    deadline = Deadline.from_now(120)
    node.begin_to_finish(False, deadline)
    assert node.finish(deadline) == "16384"
