"""Which differences between nodes and replicas matter."""

import pytest
from made_up import MadeUp

from distlog.events import job, setup


def nodes(*changes):
    made = MadeUp(2 * len(changes))
    for node, change in enumerate(changes):
        usual = {"script": "train.py", "digests": {"__main__": "aa"}, "arguments": ["--lr", "0.1"]}
        usual |= {"versions": {"torch": "2.13.0", "python": "3.11.7"}, "environment": {}}
        ranks = [2 * node, 2 * node + 1]
        made.by_launcher(job.Node(node=node, nodes=len(changes), host=f"host-{node}", ranks=ranks))
        made.add(setup.NodeSetup(**usual | change), ranks=ranks[:1])
    return made


@pytest.mark.parametrize(
    "change",
    [
        {"digests": {"__main__": "bb"}},
        {"versions": {"torch": "2.12.1", "python": "3.11.7"}},
        {"arguments": ["--lr=0.01"]},
        {"arguments": ["--lr", "0.1", "--amp"]},
        {"environment": {"NCCL_PROTO": "Simple"}},
        {"environment": {"TORCH_DISTRIBUTED_DEBUG": "DETAIL"}},
    ],
)
def test_the_node_that_differs_is_named(change):
    assert nodes({}, change, {}).alarms() == [("setup_mismatch", [2, 3])]
    assert nodes({}, change).alarms() == [("setup_mismatch", [0, 1, 2, 3])]


@pytest.mark.parametrize(
    "change",
    [
        {"arguments": ["--lr=0.1"]},
        {"arguments": ["--lr", "0.1", "--node_rank", "1", "--local-rank=0", "--log-dir", "b"]},
        {"arguments": ["--lr", "0.1", "--data", "/scratch/node1"]},
        {"digests": {"__main__": "aa", "plots": "cc"}},
        {"versions": {"torch": "2.13.0", "python": "3.11.9", "numpy": "2.0"}},
        {
            "environment": {
                "NCCL_SOCKET_IFNAME": "eth1",
                "NCCL_DEBUG": "INFO",
                "NCCL_IB_DISABLE": "0",
            }
        },
        {"script": "evaluate.py", "digests": {"__main__": "bb"}},
    ],
)
def test_what_is_a_nodes_own_is_no_warning(change):
    assert nodes({}, change, {}).alarms() == []


def replica(*names, ranks="0-2"):
    weights = [setup.Weight(name, [4, 4], "float32", setup.TRAINED) for name in names]
    return setup.Replica(wrapper="DistributedDataParallel", ranks=ranks, number=0, weights=weights)


@pytest.mark.parametrize(
    ("odd", "expected"),
    [
        (replica("b", "a"), [("model_mismatch", [2])]),
        (replica("_orig_mod.a", "_orig_mod.b"), []),
        (replica("other", ranks="2-3"), []),
    ],
)
def test_order_matters_and_names_alone_do_not(odd, expected):
    assert MadeUp(3).add(replica("a", "b"), ranks=[0, 1]).add(odd, ranks=[2]).alarms() == expected
