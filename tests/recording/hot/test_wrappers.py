"""The wrappers of collectives on both cores, around a made-up group and made-up tensors."""

import gc
import itertools
import math
import random
import signal
import sys
import threading
import weakref
import zlib
from types import SimpleNamespace

import pytest
from cores import BOTH_CORES, NEEDS_C, in_language, run_in_four_threads

from distlog.events.collectives import CallSite
from distlog.events.timing import OTHER
from distlog.integrations.torch import device_time, module_calls
from distlog.integrations.torch.ledger import book as books
from distlog.integrations.torch.ledger import calls, operations
from distlog.recording import guard, recorder
from distlog.recording.hot import compiled
from distlog.store import ring

pytestmark = pytest.mark.every_torch  # `make compat` has other versions of Python


class Tensor:
    def __init__(self, *shape, dtype="float32", is_cpu=True):
        self.shape, self.dtype, self.is_cpu, self.device = Size(shape), dtype, is_cpu, None

    def numel(self):
        return math.prod(self.shape)


class Size(tuple):
    def numel(self):
        return math.prod(self)


class Work:
    pass


class Group:
    """It is its own backend, or else has one for the host and one for a device."""

    group_desc = "made up"

    def __init__(self, name="gloo", *others):
        self.count, self.name, self.type = 0, lambda: name, "cpu" if name == "gloo" else "other"
        self._device_types = [self, *map(Group, others)]

    def _get_backend(self, device):
        return device

    def _get_sequence_number_for_group(self):
        return self.count

    def issue(self, *args, **kwargs):
        self.count += 1
        return Work()


def wrapped(original, operation=None):
    twin = (calls.recording_of(operation) if operation else calls.recording_wait)(original)
    is_in_c = compiled.extension and operation is not operations.BARRIER
    return calls.in_c(original, twin, operation) if is_in_c else twin


class Rank:
    def __init__(self):
        self.core, self.events = compiled.new_core(threading.get_ident(), 0), []
        self.core.wall_clock = itertools.count(10**18, 1999).__next__
        self.core.clock = itertools.count(0.0).__next__
        self.timeline, self.steps = SimpleNamespace(is_timed=True), SimpleNamespace(before_step=[])
        self.place, self.observe = None, self.events.append
        recorder.current = self
        self.book = books.process.book = books.Book()
        self.group, self.mixed = Group(), Group("gloo", "xccl")
        for group in (self.group, self.mixed):
            self.book.groups.add(group, "0", [4, 5, 6])
        self.wait = wrapped(lambda work: None)
        for name, operation in operations.BY_METHOD.items():
            setattr(self, name, wrapped(Group.issue, operation))

    def entries(self):
        return ring.read(bytes(self.core.buffer)).entries

    def sites(self):
        return [event for event in self.events if isinstance(event, CallSite)]


@pytest.fixture(autouse=True)
def put_back(monkeypatch):
    monkeypatch.setattr(recorder, "current", None)
    monkeypatch.setattr(books.process, "book", None)
    monkeypatch.setattr(module_calls, "reader_of_backward_pass", lambda: lambda: -1)
    monkeypatch.setattr(module_calls, "in_backward", lambda: False)
    monkeypatch.setattr(device_time, "is_on_side_stream", lambda device, group: False)
    monkeypatch.setattr(guard, "_reported", set())


@BOTH_CORES
def test_a_call_has_its_position_sizes_line_and_state():
    rank = Rank()
    for rows in (3, 4):
        work = rank.alltoall_base(rank.group, Tensor(7, 2), Tensor(rows, 2), [7], [rows])
        line = sys._getframe().f_lineno - 1
        rank.group.count += 2  # as C++ does for DDP
    rank.wait(work)
    rank.broadcast(rank.group, [Tensor(2, 1, 1, 1, 1, 3)], opts=SimpleNamespace(rootRank=2))
    assert [(e.position, e.calls, e.shape, e.values, e.received) for e in rank.entries()] == [
        (1, 1, [3, 2], 6, 14),
        (2, 2, [], -1, -1),
        (4, 1, [4, 2], 8, 14),
        (5, 2, [], -1, -1),
        (7, 1, [6], 6, -1),
    ]
    assert [e.state for e in rank.entries()[::2]] == [ring.ISSUED, ring.RETURNED, ring.ISSUED]
    exchange, _, broadcast = rank.sites()
    assert exchange.site.startswith(f"test_wrappers.py:{line} ") and broadcast.root == 6
    assert not rank.book.handles


@NEEDS_C
def test_the_usual_call_is_entered_in_c():
    with in_language("C"):
        rank = Rank()
    for _ in range(3):
        rank.allreduce(rank.group, [Tensor(2)])
        rank.book.sites.number = rank.book.enter = None  # once the site is known
    assert [entry.position for entry in rank.entries()] == [1, 2, 3]


def any_argument(draw):
    def tensor():
        shape = [draw.randrange(9) for _ in range(draw.choice([0, 1, 2, 2, 5, 6]))]
        return Tensor(*shape, dtype=draw.choice(["int64", "bool"]), is_cpu=draw.random() < 0.5)

    usual = [tensor(), [tensor()], (tensor(), tensor()), [[tensor(), tensor()], [tensor()]]]
    odd = [
        [],
        [[]],
        [[[tensor()]]],
        [1, 2],
        None,
        1,
        "x",
        SimpleNamespace(rootRank=draw.randrange(4)),
    ]
    return draw.choice(usual if draw.random() < 0.7 else odd)


def all_that_is_recorded(seed):
    rank, draw, works, seen = Rank(), random.Random(seed), [], []
    for step in range(12):
        rank.timeline.is_timed = step % 3 == 0
        for _ in range(50):
            method = getattr(rank, draw.choice(sorted(operations.BY_METHOD)))
            group = draw.choice([rank.group, rank.mixed])
            arguments = [any_argument(draw) for _ in range(draw.choice([0, 1, 2, 3, 4, 4, 4, 4]))]
            group.count += draw.random() < 0.1
            works.append(method(group, *arguments))
            if draw.random() < 0.7:
                rank.wait(works.pop(draw.randrange(len(works))))
        rank.book._end_step()
        rank.core.begin_step(step, 1)
        seen += ring.read(bytes(rank.core.buffer)).entries
        seen += zlib.crc32(rank.core.buffer), rank.core.end_lap().waits
    return seen + rank.events


@NEEDS_C
@pytest.mark.parametrize("seed", range(3))
def test_both_cores_record_the_same_bytes_and_events(seed):
    recorded = []
    for language in ("Python", "C"):
        with in_language(language):
            recorded.append(all_that_is_recorded(seed))
    for expected, found in zip(*recorded, strict=True):
        assert found == expected
    assert not guard._reported


@BOTH_CORES
@pytest.mark.parametrize("kind", [TimeoutError, RuntimeError, KeyboardInterrupt])
@pytest.mark.parametrize("place", ["numel", "_get_sequence_number_for_group"])
def test_what_a_signal_handler_raises_reaches_the_job(kind, place):
    def expire(number, frame):
        signal.signal(signal.SIGUSR1, signal.SIG_IGN)  # so a second try would not raise
        raise kind

    rank, tensor, before = Rank(), Tensor(2), signal.signal(signal.SIGUSR1, expire)
    owner = tensor if place == "numel" else rank.group
    setattr(owner, place, lambda: signal.raise_signal(signal.SIGUSR1) or 0)
    try:
        with pytest.raises(kind):
            rank.allreduce(rank.group, [tensor])
    finally:
        signal.signal(signal.SIGUSR1, before)


@BOTH_CORES
@pytest.mark.parametrize("is_timed", [False, True])
def test_the_jobs_own_error_reaches_it_and_the_call_stays_open(is_timed):
    def fail(*args, **kwargs):
        raise RuntimeError("timed out", kwargs)

    rank = Rank()
    rank.timeline.is_timed = is_timed
    work = rank.allreduce(rank.group, [Tensor(2)])
    with pytest.raises(RuntimeError, match="'timeout': 3"):
        wrapped(fail)(work, timeout=3)
    with pytest.raises(RuntimeError, match="timed out"):
        wrapped(fail, operations.BY_METHOD["allreduce"])(rank.group, [Tensor(2)])
    assert [entry.state for entry in rank.entries()] == [ring.WAITING, ring.CALLING]
    assert rank.core.part == OTHER and not books.waiting_threads
    rank.wait(work)
    assert rank.entries()[0].state == ring.RETURNED


@BOTH_CORES
def test_an_error_of_distlogs_is_reported_and_the_call_is_made(monkeypatch):
    rank, errors = Rank(), []
    monkeypatch.setattr(guard, "sink", errors.append)
    rank.book.sites.number = lambda *args: 1 / 0
    assert isinstance(rank.allreduce(rank.group, [Tensor(2)]), Work)
    assert rank.group.count == 1 and "1 / 0" in errors[0].traceback


@BOTH_CORES
def test_a_backward_pass_in_a_thread_of_its_own_has_the_line_that_started_it():
    def backward(number):
        rank.book.sites.read_pass = lambda: number
        thread = threading.Thread(
            target=lambda: [rank.allreduce(rank.group, [Tensor(2)]) for _ in range(2)]
        )
        thread.start()
        thread.join()

    rank = Rank()
    backward(1)
    backward(2)
    first, second, third, fourth = (entry.site for entry in rank.entries())
    assert first == second != third == fourth
    assert all(site.site.endswith(" in backward") for site in rank.sites())


@NEEDS_C
def test_a_wait_in_c_shows_its_thread():
    with in_language("C"):
        rank, wait = Rank(), wrapped(lambda work: set(books.waiting_threads))
    assert wait(rank.allreduce(rank.group, [Tensor(2)])) == {threading.get_ident()}
    assert not books.waiting_threads


@BOTH_CORES
def test_a_list_may_change_while_it_is_measured():
    rank, tensors = Rank(), [Tensor(2), Tensor(3), Tensor(4)]
    tensors[1].numel = lambda: tensors.clear() or gc.collect() * 0 + 3
    rank.allreduce_coalesced(rank.group, tensors)
    assert [(entry.shape, entry.values) for entry in rank.entries()] == [([2], 5)]


@BOTH_CORES
def test_threads_get_a_serial_number_each():
    rank, interval = Rank(), sys.getswitchinterval()

    def work():
        for _ in range(300):
            rank.wait(rank.allreduce(rank.group, [Tensor(2)]))

    rank.book.groups.by_id[id(rank.group)][0].sequence = None  # or a late count adds entries
    sys.setswitchinterval(1e-5)
    try:
        run_in_four_threads(work)
    finally:
        sys.setswitchinterval(interval)
    assert rank.core.issue(0, 0) == 4 * 300 + 1 and not rank.book.handles


@BOTH_CORES
def test_no_tensor_frame_or_reference_is_kept():
    rank, dtype = Rank(), type("Dtype", (), {})()

    def step():
        local, root = Tensor(1000, 1000, dtype=dtype), SimpleNamespace(rootRank=1)
        rank.wait(rank.alltoall(rank.mixed, [local], [local, local]))
        rank.gather(rank.group, [[local]], [local], root)
        rank.gather(rank.group, [[local]], [local])
        return weakref.ref(local)

    def counts():
        assert not any(step()() for _ in range(200))
        rank.book.patterns.of_step.clear()
        kept = (dtype, rank.core, rank.book, rank.book.sites, *rank.book.groups.all(), None)
        return sys.getallocatedblocks(), sum(map(sys.getrefcount, kept))

    _, before, after = [counts() for _ in range(3)]
    assert after == pytest.approx(before, abs=20)
