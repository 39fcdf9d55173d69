"""The collector takes what is well formed, once, and writes nowhere but in its run."""

import random
import zlib
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from distlog.transport import wire
from distlog.transport.collector import Collector

NAME = "a0-r1-p7-abcdef.bulk-000000.jsonl"
SEGMENT = Path("run/spools/0000000a", NAME)


def batch(*chunks, folder="0000000a"):
    return wire.ChunkBatch("run", folder, "reply", [wire.Chunk(*chunk) for chunk in chunks])


@pytest.fixture
def collector():
    return Collector(Path("run"), 1 << 20, 2)


def test_repeated_overlapping_and_early_chunks_leave_each_byte_once(collector):
    sizes = [
        collector.accept(batch((NAME, offset, b"0123456789"[offset:end])))[NAME]
        for offset, end in [(0, 4), (0, 4), (8, 10), (2, 6), (6, 10), (0, 10)]
    ]
    assert sizes == [4, 4, 4, 6, 10, 10]
    assert SEGMENT.read_bytes() == b"0123456789"


@pytest.mark.parametrize(
    ("folder", "name"),
    [("..", NAME), ("0000000a/..", NAME), ("0000000a", f"../{NAME}"), ("0000000a", f"{NAME}\n")],
)
def test_a_name_that_is_not_a_spools_is_refused(collector, folder, name):
    assert collector.accept(batch((name, 0, b"x"), folder=folder)) is None
    assert not list(Path().iterdir())


@pytest.mark.parametrize("name", [NAME, f"{0:032}.json.gz"])
def test_a_sender_cannot_outgrow_the_budget(collector, name):
    size = 0
    for _ in range(20):
        size = collector.accept(batch((name, size, bytes(wire.MAX_BATCH_BYTES))))[name]
    assert SEGMENT.with_name(name).stat().st_size == size <= 64 << 20
    SEGMENT.with_name(name).unlink()


@pytest.mark.parametrize(
    "message",
    [
        pytest.param(b"", id="empty, found by atheris"),
        pytest.param(zlib.compress(b"\x81\xa1x" + b"\x91" * 10**6), id="deep"),
        pytest.param(wire.encode(batch((NAME, -1, b"x"))), id="negative offset"),
        pytest.param(wire.encode(batch((NAME, 0, bytes(9 << 20)))), id="oversized"),
        pytest.param(wire.encode(batch(*[(NAME, 0, b"")] * 5000)), id="too many chunks"),
    ],
)
def test_a_malformed_message_is_refused(message):
    assert wire.decode_batch(message) is None
    assert wire.decode_ack(message) is None


@given(st.integers(1, 60))
def test_a_truncated_batch_is_refused(missing):
    assert wire.decode_batch(wire.encode(batch((NAME, 0, b"line\n")))[:-missing]) is None


def test_what_a_nodes_ranks_record_alike_travels_once():
    lines = random.Random(0).randbytes(5000)
    one, eight = (wire.encode(batch(*[(NAME, 0, lines)] * ranks)) for ranks in (1, 8))
    assert len(eight) < 1.2 * len(one)


def test_a_reader_is_told_which_folders_have_nothing_essential(collector):
    essential = NAME.replace("bulk", "essential")
    collector.accept(batch((essential, 0, b"x"), folder="0000000a"))
    collector.accept(batch((NAME, 0, b"x"), folder="0000000b"))
    for expected in ({"0000000b"}, {"0000000a", "0000000b"}):
        with collector.paused() as quiet:
            assert quiet == expected
