"""The ledger's ring keeps the latest entries, in order, whatever is torn."""

from hypothesis import given
from hypothesis import strategies as st

from distlog.store import ring


def written(shapes):
    own = ring.Ring()
    for serial, shape in enumerate(shapes, start=1):
        fields = ring.RETURNED, len(shape), 7, 1, serial, -1, 0, -1, -1, serial
        at = serial % ring.SLOTS * ring.SLOT_BYTES
        ring.PACKERS[len(shape)](own.buffer, at, *shape, *fields)
    return own.buffer


@given(st.lists(st.integers(0, 2**62), max_size=ring.MAX_DIMENSIONS), st.integers(0, 700))
def test_the_latest_entries_are_read_in_order(shape, count):
    ledger = ring.read(bytes(written([shape] * count)))
    assert [entry.position for entry in ledger.entries] == list(range(1, count + 1))[-ring.SLOTS :]
    assert all(entry.shape == shape for entry in ledger.entries)
    assert ledger.is_whole == (count <= ring.SLOTS)


def test_a_slot_that_a_kill_cut_short_is_left_out():
    buffer = written([[1], [2]])
    buffer[3 * ring.SLOT_BYTES - 8 : 3 * ring.SLOT_BYTES] = bytes(8)
    assert [entry.shape for entry in ring.read(bytes(buffer)).entries] == [[1]]


def test_of_a_large_job_only_the_latest_calls_are_read():
    assert [ring.calls_to_read(ranks) for ranks in (8, 2048, 16_384, 131_072)] == [256, 256, 32, 16]
    ledger = ring.read(bytes(written([[1]] * 40)), calls=32)
    assert [entry.position for entry in ledger.entries] == list(range(9, 41))
    assert not ledger.is_whole


def test_calls_that_are_left_out_make_a_batched_pattern_unknown():
    own = ring.Ring()
    own.buffer[:] = written([[1]] * 40)
    own.set_pattern_events(ring.PROMPT_PATTERN_EVENTS)
    counts = [ring.read(bytes(own.buffer), calls).pattern_events for calls in (40, 32)]
    assert counts == [ring.PROMPT_PATTERN_EVENTS, ring.PROMPT_PATTERN_EVENTS + 1]
