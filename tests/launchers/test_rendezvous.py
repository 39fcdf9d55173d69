"""A rank or a node that never comes, and nodes that were not given the same job."""

import socket
from pathlib import Path

import pytest
from agents import verdict
from launching import BIN, Job, alarms, cli_json, free_port, script, told, torchrun, two_nodes

import distlog

pytestmark = pytest.mark.slow


def test_a_rank_that_never_reaches_init_process_group_is_named():
    job = script("""
        import datetime, os, time
        import torch.distributed as dist

        def download():
            time.sleep(300)

        if os.environ["RANK"] == "1":
            download()
        dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=5))
    """)
    torchrun(job).wait(1)
    [finding] = alarms(distlog.load())
    assert (finding.code, finding.ranks) == ("hang", [1])
    assert "never reached the rendezvous" in finding.summary and "in download" in told(finding)


def alone(*meeting):
    return Job(BIN / "torchrun", "--nnodes=2", "--nproc-per-node=2", *meeting, script("")).wait(1)


def test_a_node_that_never_comes_is_named():
    job = alone("--master-addr=127.0.0.1", f"--master-port={free_port()}", "--rdzv-conf=timeout=2")
    [finding] = distlog.load().findings
    assert (finding.code, finding.ranks) == ("hang", [2, 3])
    assert "node 1 (ranks 2-3) never reached the rendezvous" in verdict(job)


def test_under_c10d_the_nodes_that_came_are_listed():
    endpoint = f"--rdzv-endpoint=127.0.0.1:{free_port()}"
    alone("--rdzv-backend=c10d", endpoint, "--rdzv-conf=join_timeout=2,is_host=1")
    [finding] = distlog.load().findings
    assert (finding.code, finding.ranks) == ("hang", [])
    assert "only 1 of 2 nodes" in finding.summary and "127.0.0.1" in finding.evidence[0]


def test_a_port_that_is_taken_is_the_verdict():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        job = alone("--master-addr=127.0.0.1", f"--master-port={taken.getsockname()[1]}")
    assert "address already in use" in verdict(job).lower()
    assert cli_json("show")["status"] == "failed"


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        (["missing.py"], "missing.py': [Errno 2] No such file or directory"),
        (["--no-python", "missing"], "started a rank: FileNotFoundError"),
        (["--nproc-per-node=gpu", "missing.py"], "started a rank: ValueError"),
    ],
    ids=["script", "program", "gpus"],
)
def test_what_is_missing_for_a_launch_is_the_verdict(arguments, error):
    job = torchrun(*arguments).wait(1)
    [finding] = distlog.load("missing").findings
    assert error in finding.summary and finding.summary in verdict(job)
    assert cli_json("show")["status"] == "failed"


def test_a_stale_module_and_another_setting_are_named():
    job = script("""
        import os, sys
        sys.path.insert(0, os.environ["CODE"])
        import model, torch.distributed as dist
        dist.init_process_group("gloo")
        dist.barrier()
    """)
    for folder, width in (("new", 16), ("old", 8)):
        Path(folder).mkdir()
        script(f"WIDTH = {width}", f"{folder}/model.py")
    variables = {"CODE": "new", "NCCL_DEBUG": "INFO"}, {"CODE": "old", "NCCL_ALGO": "Tree"}
    for node in two_nodes(job, variables=variables):
        node.wait()
    [finding] = alarms(distlog.load())
    assert finding.summary == "the nodes differ in the module model and NCCL_ALGO."
