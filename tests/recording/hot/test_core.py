"""The hot core in both languages. Nothing here needs torch, so `make sanitized` is quick."""

import contextlib
import gc
import itertools
import math
import random
import sys
import threading
import weakref
import zlib
from unittest import mock

import pytest
from cores import BOTH_CORES, EXTENSION, NEEDS_C, in_language

from distlog.events.timing import COMMUNICATION, COMPUTE, DATA, EVALUATION, OTHER, PARTS
from distlog.recording.hot import build, compiled
from distlog.recording.hot import core as cores
from distlog.store import progress, ring

pytestmark = pytest.mark.every_torch  # `make compat` has other versions of Python


def new_core():
    """Each look at its clock takes a second."""
    seconds, ns = itertools.count(0.0).__next__, itertools.count(10**18, 1999).__next__
    with mock.patch.multiple(cores, perf_counter=seconds, time_ns=ns):
        return compiled.new_core(threading.get_ident(), 0)


def in_a_thread(function, *arguments):
    results = []
    thread = threading.Thread(target=lambda: results.append(function(*arguments)))
    thread.start()
    thread.join()
    return results[0]


@BOTH_CORES
def test_each_second_goes_to_one_part_and_a_wait_to_its_group():
    core, switches = new_core(), []
    core.on_switch = lambda *ended: switches.append(ended)
    outer = core.enter(COMPUTE)
    core.leave(core.enter_wait(7, False))
    core.leave(outer)
    assert switches == [(OTHER, None), (COMPUTE, None), (COMMUNICATION, 7), (COMPUTE, None)]
    lap = core.end_lap()
    assert lap.parts[:4] == [2, 2, 0, 1] and lap.waits == {7: 1} and sum(lap.phases) == 5


@BOTH_CORES
def test_only_the_trainer_or_its_backward_pass_switches_and_not_within_an_evaluation():
    core = new_core()
    assert in_a_thread(core.enter, DATA) is None
    assert in_a_thread(core.enter_wait, 1, True) is None
    core.enter(COMPUTE)
    assert in_a_thread(core.enter_wait, 1, False) is None
    assert in_a_thread(core.enter_wait, 1, True) == COMPUTE
    core.leave(EVALUATION)
    assert (core.enter(DATA), core.enter_wait(1, False), core.part) == (None, None, EVALUATION)


@BOTH_CORES
def test_a_call_whose_slot_is_taken_marks_nothing():
    core = new_core()
    first, *_ = [core.issue(0, position) for position in range(ring.SLOTS + 1)]
    core.mark(first, ring.RETURNED)
    assert {entry.state for entry in ring.read(bytes(core.buffer)).entries} == {ring.CALLING}


@BOTH_CORES
def test_a_core_that_refers_to_itself_is_freed():
    core = new_core()
    core.on_switch, held = core.move, weakref.ref(core)
    del core
    gc.collect()
    assert held() is None


def any_action(draw):
    def large():
        return draw.choice([-1, 0, draw.randrange(2**63)])

    part, phase = draw.randrange(len(PARTS)), draw.randrange(len(progress.PHASES))
    site, shape = draw.randrange(2**32), [large() for _ in range(draw.randrange(6))]
    call = (site, large(), shape, large(), large(), draw.randrange(2**32), draw.randrange(4))
    metric = (draw.randrange(ring.METRIC_SLOTS), large(), large(), large(), large())
    return draw.choice(
        [
            ("begin_step", large(), phase),
            ("enter_phase", phase),
            ("enter_section", draw.choice([None, "forward", "backward"])),
            ("beat",),
            ("end_lap",),
            ("fold_lap", [1.0] * len(PARTS), [2.0] * len(progress.PHASES), 2, 9, 1e9 * (part > 0)),
            ("enter", part),
            ("enter_wait", draw.randrange(3), draw.random() < 0.5),
            ("enter_compile", False),
            ("move", 0.5, part, COMPUTE),
            ("leave", draw.choice([None, OTHER, COMPUTE, part])),
            ("issue", *call[: draw.randint(2, 7)]),
            ("issue", *call),
            ("mark", draw.randrange(1, 600), draw.randrange(4)),
            ("enter_native_code", site, large(), 1),
            ("put_metric", *metric, draw.choice([draw.random(), math.nan, 3])),
        ]
    )


def all_that_shows(seed):
    core, draw, seen = new_core(), random.Random(seed), []
    core.move_to(memoryview(bytearray(ring.SIZE)), lambda *position: seen.append(position))
    core.on_switch = lambda *ended: seen.append(ended)
    for number in range(3000):
        name, *arguments = any_action(draw)
        result = getattr(core, name)(*arguments)
        if isinstance(result, cores.Lap):
            result = [getattr(result, field) for field in cores.Lap.__slots__]
        seen.append(
            (name, arguments, result, core.step, core.phase, core.part, core.since, core.serial)
        )
        if number % 100 == 99:
            seen.append(zlib.crc32(core.buffer))
    assert core.serial > ring.SLOTS
    return seen


@NEEDS_C
@pytest.mark.parametrize("seed", range(4))
def test_both_cores_write_the_same_bytes_and_give_the_same_answers(seed):
    with in_language("Python"):
        expected = all_that_shows(seed)
    with in_language("C"):
        for one, other in zip(all_that_shows(seed), expected, strict=True):
            assert one == other


@NEEDS_C
def test_a_wrong_argument_or_field_is_an_error_and_no_crash():
    odd = [None, -1, 0, 1, 300, 2**63, 1.5, "x", [1] * 6, (2**70,), b"", bytearray(9)]
    wrong = (TypeError, ValueError, OverflowError, LookupError, AttributeError, BufferError)
    members = {name: one for name, one in vars(EXTENSION.Core).items() if "__" not in name}
    methods = [name for name, member in members.items() if callable(member)]
    draw, returned = random.Random(0), set()
    for _ in range(300):
        with in_language("C"):
            core = new_core() if draw.random() < 0.9 else EXTENSION.Core()
        for field in draw.sample(sorted(members.keys() - methods), 2):
            with contextlib.suppress(*wrong):
                setattr(core, field, draw.choice(odd))
        for name, count in itertools.product(methods, range(8)):
            with contextlib.suppress(*wrong):
                getattr(core, name)(*draw.choices(odd, k=count))
                returned.add(name)
    assert {"issue", "mark", "enter_wait", "begin_step"} <= returned


@BOTH_CORES
def test_no_reference_is_kept():
    core, draw = new_core(), random.Random(0)
    actions = [any_action(draw) for _ in range(2000)]
    core.on_switch = lambda *ended: None

    def blocks():
        for name, *arguments in actions:
            getattr(core, name)(*arguments)
        core.end_lap()
        return sys.getallocatedblocks(), sum(map(sys.getrefcount, (core.clock, core.buffer, None)))

    blocks()
    before, after = blocks(), blocks()
    assert after == pytest.approx(before, abs=20)


@NEEDS_C
def test_a_build_of_another_source_is_not_loaded(tmp_path, monkeypatch):
    built, source = build.SOURCE.with_name(build.file_name()), tmp_path / build.SOURCE.name
    source.write_bytes(build.SOURCE.read_bytes() + b"\n")
    (tmp_path / built.name).symlink_to(built)
    monkeypatch.setattr(build, "SOURCE", source)
    assert compiled._load() is None
    (tmp_path / build.file_name()).write_text("for another machine")
    assert compiled._load() is None
