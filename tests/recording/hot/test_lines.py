"""Events and log lines through both cores, into real files."""

import itertools
import json
import os
import random
import resource
import signal
import sys
from unittest import mock

import pytest
from cores import BOTH_CORES, EXTENSION, NEEDS_C, in_language, run_in_four_threads

from distlog.events import secrets
from distlog.events.job import Log
from distlog.integrations.logs import origins
from distlog.recording.hot import lines
from distlog.store import spool as spools
from distlog.store.layout import Writer

pytestmark = pytest.mark.every_torch  # `make compat` has other versions of Python

KNOWN = "hunter-2468"
VALUES = [
    *(0, -1, 7, 2**63, -(2**70), 10**5000, True, None, 0.25, -0.0, 1e-7, 1e300),
    *(float("nan"), float("inf"), "", "plain", 'a "quote"\n', "é🙂", "\ud800", [1.5], {"a": ()}),
    *("x" * 990, "x" * 4050, "x" * 5000, KNOWN, "hunter-1357", "password=swordfish", b"bytes"),
]
STEPS = [None, 0, 12, -3, 2**62, -(2**63), 2**64]


class Events:
    def __init__(self, folder):
        self.spool = spools.Spool(
            folder / "run" / "spools" / "0", Writer.new(0, 0), 1 << 30, secrets.Secrets([KNOWN])
        )
        self.write = lines.new_writer()

    def add(self, **fields):
        self.write(self.spool, "mine", fields, 3)

    def path(self):
        return max(self.spool.folder.glob("*.jsonl"))

    def text(self):
        return b"".join(path.read_bytes() for path in sorted(self.spool.folder.glob("*.jsonl")))

    def stored(self):
        return [json.loads(line) for line in self.text().splitlines()]


@pytest.fixture
def events(tmp_path, language):
    made = Events(tmp_path)
    for _ in range(2):  # from the second line on, the file is open and the outline is known
        made.add(text="hunter-0000")
    yield made
    made.spool.close()


def write_random_lines(events, seed):
    choose = random.Random(seed).choice
    for number in range(1500):
        fields = {
            choose(["b", "a", "api_key", "é"]): choose(VALUES) for _ in range(choose([0, 1, 2]))
        }
        text = choose([value for value in VALUES if type(value) is str])
        log = Log(level="INFO", message=text, source="logging", logger=choose([None, "a", range]))
        kind = choose(["mine", 'o"dd', "\ud800", KNOWN])
        kind, data = choose([(kind, fields), ("mine", fields), (Log.kind, log)])
        with mock.patch.object(spools, "time_ns", lambda number=number: 1999 * number):
            events.write(events.spool, kind, data, choose(STEPS))
    events.spool.close()


@NEEDS_C
def test_both_cores_write_the_same_bytes(tmp_path):
    texts = []
    for language in ("Python", "C"):
        with in_language(language):
            write_random_lines(events := Events(tmp_path / language), seed=0)
        texts.append(events.text().splitlines())
    assert texts[0] == texts[1] and len(texts[0]) == 1500
    assert not [line for line in texts[1] if KNOWN.encode() in line or b"swordfish" in line]


@NEEDS_C
def test_a_usual_line_does_not_go_through_python(tmp_path):
    events = Events(tmp_path)
    events.add(loss=0.5)
    with mock.patch.object(events.spool, "write", side_effect=AssertionError):
        events.add(loss=0.7)
    events.spool.close()
    line = events.stored()[-1]
    assert line == {"seq": 1, "us": line["us"], "kind": "mine", "data": {"loss": 0.7}, "step": 3}


def test_a_secret_is_found_in_a_line_like_one_that_had_none(events, monkeypatch):
    monkeypatch.setattr(secrets, "_later", secrets._later)
    events.add(text=KNOWN)
    secrets.note_variable("DB_PASSWORD", "hunter-9999")
    events.add(text="hunter-9999")
    assert [line["data"]["text"] for line in events.stored()[2:]] == ["<redacted>"] * 2


@pytest.mark.parametrize("is_reused", [False, True])
def test_a_descriptor_that_the_job_has_closed_is_not_written_to(events, tmp_path, is_reused):
    fd = events.spool._bulk.fd
    with open(tmp_path / "the job's", "wb") as file:
        os.close(fd)
        if is_reused:
            os.dup2(file.fileno(), fd)
        events.add(text="hunter-0001")
        if is_reused:
            os.close(fd)
    assert (tmp_path / "the job's").read_bytes() == b""
    assert [line["seq"] for line in events.stored()] == [0, 1, 2]


@pytest.mark.parametrize("room", [0, 10])
def test_a_line_that_does_not_fit_is_counted_and_spoils_no_other(events, room):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (events.path().stat().st_size + room, limits[1]))
    try:
        events.add(text="hunter-0001")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    events.add(text="hunter-0002")
    assert events.spool.dropped == 1
    assert json.loads(events.text().splitlines()[-1])["seq"] == 3


def test_threads_and_signal_handlers_leave_each_number_once(events):
    handled = itertools.count()

    def add_many():
        for index in range(1000):
            events.add(index=index)

    before = signal.signal(signal.SIGVTALRM, lambda *_: events.add(index=next(handled)))
    signal.setitimer(signal.ITIMER_VIRTUAL, 0.001, 0.001)
    try:
        run_in_four_threads(add_many)
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)
    assert sorted(line["seq"] for line in events.stored()) == list(range(4002 + next(handled)))


def test_no_reference_is_kept(events):
    text = "".join(["a text of", " its own"])
    watched = (text, events.spool, events.spool.secrets, events.spool._bulk)
    before, blocks = [sys.getrefcount(one) for one in watched], sys.getallocatedblocks()
    for _ in range(1000):
        events.add(text=text, size=1000)
    assert [sys.getrefcount(one) for one in watched] == before
    assert sys.getallocatedblocks() - blocks < 500


@NEEDS_C
def test_a_wrong_argument_is_an_error_and_no_crash(tmp_path):
    spool = Events(tmp_path).spool
    for arguments in [(), ((), spool, "a", {}, 0), (lines._TOOLS, None, "a", {}, 0)]:
        with pytest.raises((TypeError, AttributeError)):
            EXTENSION.write_line(*arguments)
    for arguments in [(), (0, {}, None, 1), (None, [], None, 1), (None, {}, None, "deep")]:
        with pytest.raises(TypeError):
            EXTENSION.has_caller(*arguments)


@BOTH_CORES
def test_a_replay_is_told_by_a_caller_that_is_near_enough(monkeypatch):
    def below(depth):
        return below(depth - 1) if depth > 1 else origins.is_replay(sys._getframe())

    def handle(depth):
        return below(depth)

    def hook(depth):
        return below(depth)

    monkeypatch.setattr(origins, "_replaying", {})
    assert not handle(1) and not hook(1) and not origins.is_replay(None)
    origins.mark(handle)
    monkeypatch.setattr(sys, "excepthook", hook)
    assert [handle(1), handle(19), handle(20), hook(19), hook(20)] == [
        True,
        True,
        False,
        True,
        False,
    ]
