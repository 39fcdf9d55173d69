"""The ledger's ring keeps the latest entries, in order, whatever is torn."""

from pathlib import Path

import pytest
from cores import BOTH_CORES
from hypothesis import given
from hypothesis import strategies as st

from distlog.recording.hot.compiled import new_core
from distlog.store import progress, ring


def core_with(shapes):
    core = new_core(thread=None, age_seconds=0)
    for position, shape in enumerate(shapes, start=1):
        core.mark(core.issue(7, position, shape), ring.RETURNED)
    return core


def written(shapes):
    return core_with(shapes).buffer


@given(st.lists(st.integers(0, 2**62), max_size=ring.MAX_DIMENSIONS), st.integers(0, 700))
def test_the_latest_entries_are_read_in_order(shape, count):
    ledger = ring.read(bytes(written([shape] * count)))
    assert [entry.position for entry in ledger.entries] == list(range(1, count + 1))[-ring.SLOTS :]
    assert all(entry.shape == shape for entry in ledger.entries)
    assert ledger.is_whole == (count <= ring.SLOTS)


@BOTH_CORES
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
    core = core_with([[1]] * 40)
    core.set_pattern_events(ring.PROMPT_PATTERN_EVENTS)
    counts = [ring.read(bytes(core.buffer), calls).pattern_events for calls in (40, 32)]
    assert counts == [ring.PROMPT_PATTERN_EVENTS, ring.PROMPT_PATTERN_EVENTS + 1]


@BOTH_CORES
def test_a_progress_record_has_what_the_core_wrote_and_a_later_version_is_not_guessed_at():
    core, path = core_with([[3]]), Path("rank.progress")
    file = progress.ProgressFile(path)
    core.move_to(file.ring_buffer, file.set_position)
    core.begin_step(41, progress.FORWARD)
    core.issue(9, 2, [4, 5], 20)
    state = progress.read_state(path, ring.SLOTS)
    assert (state.step, state.phase) == (41, "forward")
    assert [(e.site, e.step, e.shape, e.state) for e in state.ledger.entries] == [
        (7, -1, [3], ring.RETURNED),
        (9, 41, [4, 5], ring.CALLING),
    ]
    content = path.read_bytes()
    assert content[:9] == b"distlogP\3"
    Path("later.progress").write_bytes(b"distlogP\4" + content[9:])
    assert progress.read_state(Path("later.progress"), ring.SLOTS) is None


@pytest.mark.parametrize(("format", "step", "calls"), [(1, 79, None), (2, 11, 80)])
def test_the_records_of_formats_with_no_version_are_read(format, step, calls):
    stored = Path(__file__).parents[1] / "stored" / f"format-{format}"
    state = progress.read_state(next(stored.rglob("a0-r1-*.progress")), ring.SLOTS)
    assert (state.step, state.ledger and len(state.ledger.entries)) == (step, calls)
    assert format == 2 or state.snapshot.stack  # the run of format 2 kept none
