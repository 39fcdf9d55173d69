"""What agents agree on."""

from types import SimpleNamespace

import pytest
import torch.distributed as dist

from distlog.launchers import agent_store
from distlog.transport.wire import Contact


@pytest.mark.parametrize(
    ("networks", "on_loopback", "told"),
    [("ab", True, "node0"), ("aa", True, None), ("ab", False, None)],
)
def test_a_collector_on_loopback_is_out_of_reach_only_of_other_hosts(
    networks, on_loopback, told, monkeypatch
):
    spec = SimpleNamespace(rdzv_handler=SimpleNamespace(get_run_id=lambda: "job"))
    group = SimpleNamespace(spec=spec, group_world_size=2, store=dist.HashStore())
    agents = [agent_store.AgentStore(group) for _ in networks]
    for agent, network in zip(agents, networks, strict=True):
        monkeypatch.setattr(agent_store, "_network", lambda network=network: network)
        agent.attempt(-1)
    agents[0].announce(Contact(("node0", 29501), bytes(32)), on_loopback)
    assert [agent.collector_out_of_reach() for agent in agents] == [told, told]
