"""A TCPStore client that is not of the job, at the port of a collector that the test started."""

import base64
import datetime
import json
import os
import socket
import zlib
from pathlib import Path

import pytest
import torch.distributed as dist
from agents import APART, COUNTING, has_arrived, lines, verdict
from collecting import start_collector
from launching import alarms, free_port, messages, script, torchrun, two_nodes, until

import distlog
from distlog.recording.torch_versions import NumberedKeys, queues_of
from distlog.transport import inbox, shipper, wire
from distlog.transport.sealing import KeyPair, NodeSeal

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_job_outlives_its_test")]

FOLDER, NAME = "0000000a", "a0-r1-p7-abcdef.bulk-000000.jsonl"
SENT, ARRIVED = Path("near", FOLDER, NAME), Path("far/run/spools", FOLDER, NAME)
RECORD = b"a private line\n"
KEYS = KeyPair.new()


def client(address):
    return dist.TCPStore(*address, wait_for_workers=False, timeout=datetime.timedelta(seconds=60))


def batch(data, run="run", reply_to="me"):
    return wire.encode(wire.ChunkBatch(run, FOLDER, reply_to, [wire.Chunk(NAME, 0, data)]))


def start_shipper(collector):
    SENT.parent.mkdir(parents=True)
    SENT.write_bytes(RECORD)
    sender = shipper.Shipper("run", SENT.parent, collector, KEYS, int)
    sender.start()
    return sender


def assert_delivers(sender):
    sender.finish()
    until(lambda: sender.delivered)
    assert ARRIVED.read_bytes() == RECORD


def in_a_fork(scenario):
    def job():
        scenario()
        os._exit(0)  # the transport's threads never return

    distlog.testing.run_ranks(job, 1)


@pytest.fixture(params=["queues", "numbered keys"])
def queues(request, monkeypatch):
    """Both kinds of queue, with short waits."""
    make = queues_of if request.param == "queues" else NumberedKeys
    for module in (inbox, shipper):
        monkeypatch.setattr(module, "queues_of", make)
    monkeypatch.setattr(inbox, "_SILENCE", datetime.timedelta(seconds=1))
    monkeypatch.setattr(shipper, "_TIMEOUT_INTERVALS", 2)
    return make


@pytest.mark.every_torch
def test_a_batch_that_a_stranger_takes_is_unreadable_and_is_sent_again(queues, monkeypatch):
    """The collector is held back, so that the stranger gets the batch and forges its answer."""

    def scenario():
        answer_batches = inbox._answer_batches

        def held_back(*arguments):
            until(Path("taken").exists)
            answer_batches(*arguments)

        monkeypatch.setattr(inbox, "_answer_batches", held_back)
        monkeypatch.setattr(shipper.layout, "new_folder", iter(map(str, range(99))).__next__)
        collector, _ = start_collector(Path("far/run"), KEYS)
        stranger, sender = queues(client(collector.address)), start_shipper(collector)
        taken = stranger.queue_pop("inbox")
        assert b"private" not in taken and NAME.encode() not in taken
        assert not any(wire.decode_batch(taken[start:]) for start in range(len(taken)))
        stranger.queue_push("ack/0", wire.encode(wire.Ack({NAME: len(RECORD)}, 0)))
        stranger.queue_pop("inbox")
        Path("taken").touch()
        assert_delivers(sender)

    in_a_fork(scenario)


@pytest.mark.every_torch
@pytest.mark.parametrize("value", ["garbage", "-5"])
def test_shipping_goes_on_after_a_stranger_has_overwritten_the_inbox(queues, value):
    def scenario():
        collector, _ = start_collector(Path("far/run"), KEYS)
        stranger = client(collector.address)
        stranger.set("inbox/1", "garbage")
        stranger.set("inbox", value)
        assert_delivers(start_shipper(collector))

    in_a_fork(scenario)


def test_a_replay_does_not_bring_back_a_trimmed_segment():
    def scenario():
        collector, _ = start_collector(Path("far/run"), KEYS)
        store, seal = queues_of(client(collector.address)), NodeSeal(KEYS, collector.key)
        message = seal.seal(batch(RECORD))
        store.queue_push("inbox", message)
        store.queue_pop("ack/me")
        ARRIVED.unlink()
        store.queue_push("inbox", message)
        store.queue_push("inbox", seal.seal(batch(b"")))
        assert wire.decode_ack(seal.open_answer(store.queue_pop("ack/me"))).sizes == {NAME: 0}

    in_a_fork(scenario)


def test_a_node_whose_batch_comes_before_its_key_is_asked_to_try_again(monkeypatch):
    monkeypatch.setattr(
        shipper, "_TIMEOUT_INTERVALS", 10_000
    )  # so that no timeout can be the reason

    def scenario():
        collector, seal = start_collector(Path("far/run"))
        SENT.parent.mkdir(parents=True)
        SENT.write_bytes(RECORD)
        answers = []
        sender = shipper.Shipper("run", SENT.parent, collector, KEYS, answers.append)
        sender.start()
        until(lambda: answers)
        assert not Path("far").exists()
        seal.members = frozenset([KEYS.public])
        assert_delivers(sender)

    in_a_fork(scenario)


@pytest.mark.every_torch
def test_a_stranger_who_reads_torchruns_store_adds_nothing_to_a_job_and_costs_one_line():
    port = free_port()
    jobs = two_nodes(COUNTING, variables=[{**node, "DISTLOG_PORT": port} for node in APART])
    until(lambda: has_arrived("node0", "line 99 of rank 1"))
    master_port = next(word for word in jobs[0].process.args if "--master-port" in word)
    torchruns = client(("127.0.0.1", int(master_port.partition("=")[2])))
    announced = torchruns.get("distlog/none/collector/0")
    seal = NodeSeal(KeyPair.new(), base64.b64decode(json.loads(announced)["key"]))
    forged = batch(b"forged\n", run=next(Path("node0").glob("2*")).name)
    with socket.create_connection(("127.0.0.1", port)) as raw:
        raw.sendall(b"GET / HTTP/1.0\r\n\r\n")
    stranger = queues_of(client(("127.0.0.1", port)))
    for message in (forged, b"", os.urandom(5000), zlib.compress(b"x"), seal.seal(forged)):
        stranger.queue_push("inbox", message)
    assert wire.decode_ack(seal.open_answer(stranger.queue_pop("ack/me"))).sizes is None
    Path("go").touch()
    for job in jobs:
        job.wait()
    assert not list(Path("node0").rglob(NAME))
    run = distlog.load("node0")
    assert [messages(run, rank=rank) for rank in (0, 1)] == [lines(0), lines(1)]
    assert not alarms(run)
    assert [verdict(job).count("not from this job") for job in jobs] == [1, 0]


def without_cryptography():
    """Returns variables under which an import of it fails, and leaves the file `imported`."""
    Path("broken").mkdir()
    source = "open('imported', 'w').close(); raise ImportError('no cipher, raised on purpose')"
    script(source, "broken/cryptography.py")
    return {"PYTHONPATH": os.pathsep.join(["broken", os.environ["PYTHONPATH"]])}


def test_a_job_of_one_node_never_imports_the_cipher():
    Path("go").touch()
    torchrun(COUNTING, ranks=1, **without_cryptography()).wait()
    assert messages(distlog.load(), rank=0) == lines(0)
    assert not Path("imported").exists()


def test_a_node_that_cannot_seal_keeps_its_record_and_says_why():
    Path("go").touch()
    jobs = two_nodes(COUNTING, variables=[APART[0], {**APART[1], **without_cryptography()}])
    for job in jobs:
        job.wait()
    assert "no cipher" in verdict(jobs[1]) and "distlog merge" in verdict(jobs[1])
    assert not has_arrived("node0", "of rank 1")
    assert has_arrived("node1", "line 199 of rank 1")
