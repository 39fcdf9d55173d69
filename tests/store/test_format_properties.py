"""Whatever is written comes back, through the Python reader and through the merge alike."""

import json
import math
import tempfile
from pathlib import Path

import numpy
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import distlog
from distlog.events.codec import MAX_DEPTH, MAX_EVENT_BYTES, Line, encode_carefully
from distlog.events.ranks import format_ranks, parse_ranks
from distlog.merge.database import connect
from distlog.merge.merged import ensure_merged
from distlog.merge.spools import Spools
from distlog.store import layout
from distlog.store.reader import Follower, parse_line
from distlog.store.spool import Spool

VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.integers(-(1 << 200), 1 << 200)
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text(),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.text(), inner, max_size=4),
    max_leaves=10,
)
GOOD = b'{"seq":%d,"us":1700000000000000,"kind":"n","data":{"a":[1.5,"x\\n"],"n":%d},"step":3}'


def new_spools(ranks):
    run = Path(tempfile.mkdtemp(dir="."))
    layout.create_run(run, layout.Identity.new("test"))
    folder = run / layout.SPOOLS / "0000000a"
    return run, [Spool(folder, layout.Writer.new(0, rank), 1 << 30) for rank in range(ranks)]


def exactly(value):
    """Tells 1 from 1.0 and True, and 0.0 from -0.0."""
    return json.dumps(value, sort_keys=True)


def stored(value):
    return parse_line(encode_carefully(Line(0, 0, "n", {"value": value}))).data["value"]


@settings(max_examples=15)
@given(st.lists(VALUES, min_size=1, max_size=20), st.booleans())
def test_json_values_come_back_unchanged(values, plain):
    values += [1 << 64, -(1 << 63) - 1, 10**40, 1e22, 1e-7, 5e-324, -0.0, "\0\u2028\x7f😀"]
    run, [spool] = new_spools(1)
    for value in values:
        spool.write("n", {"value": value}, None, plain)
    assert exactly([line.data["value"] for _, line in Follower(run).poll()]) == exactly(values)
    merged = distlog.load(run).events("n", rank=0)
    assert exactly([event.data["value"] for event in merged]) == exactly(values)


@settings(max_examples=15)
@given(
    st.lists(
        st.tuples(
            st.integers(0, 3),
            st.sampled_from("ab"),
            st.sampled_from([None, 0, 1]),
            st.sampled_from([0, 1, 1.0, True, "1"]),
            st.integers(1, 50),
        ),
        min_size=1,
        max_size=60,
    )
)
def test_folding_is_lossless(events):
    run, spools = new_spools(4)
    for rank, kind, step, value, us in events:
        spools[rank].write(kind, {"value": value}, step, True, us=us)
    manifest, parquet = ensure_merged(Spools(run))
    query = f"""SELECT unnest(writers), unnest(seqs), unnest(ranks), kind, step, data,
        us + unnest(delays_us) FROM '{parquet}' ORDER BY 1, 2"""
    unfolded = [
        (rank, kind, step, json.loads(data)["value"], us)
        for _, _, rank, kind, step, data, us in connect().execute(query).fetchall()
    ]
    assert exactly(unfolded) == exactly(sorted(events, key=lambda event: event[0]))
    assert manifest.events == len(events)


def both_readers(lines):
    """What each reader makes of these lines, with a good one after each."""
    run, [spool] = new_spools(1)
    spool.folder.mkdir(parents=True)
    content = b"".join(b"%s\n%s\n" % (line, GOOD % (n + 100, n)) for n, line in enumerate(lines))
    (spool.folder / spool.writer.segment_name(layout.BULK, 0)).write_bytes(content)
    read = [(line.kind, line.step, line.data) for _, line in Follower(run).poll()]
    merged = [(event.kind, event.step, event.data) for event in distlog.load(run).events()]
    assert {data.get("n") for *_, data in merged} >= set(range(len(lines)))
    return sorted(map(exactly, read)), sorted(map(exactly, merged))


@st.composite
def damaged(draw):
    line = GOOD % (7, -1)
    start = draw(st.integers(0, len(line)))
    end = draw(st.integers(start, min(start + 3, len(line))) | st.just(len(line)))
    pieces = [b"", b"\0", b"\n", b"\r", b'"', b",", b".", b"-", b"e", b"\xff", b" ", b"{", b"}"]
    return line[:start] + draw(st.sampled_from(pieces) | st.binary(max_size=3)) + line[end:]


@settings(max_examples=15)
@given(st.lists(damaged(), min_size=20, max_size=60))
def test_both_readers_drop_the_same_damaged_lines(lines):
    read, merged = both_readers(lines)
    assert read == merged


@pytest.mark.parametrize(
    "line",
    [
        pytest.param(b"\0" * 4096, id="zeros"),
        pytest.param(b"x" * (40 << 20), id="huge"),
        pytest.param(GOOD % (1, -1) + GOOD % (2, -2), id="joined"),
        pytest.param(b'{"seq":1,"us":1,"kind":"n","data":{"a":%s}}' % (b"[" * 10**5), id="deep"),
        b'{"seq":"1","us":1,"kind":"n","data":{}}',
        b'{"seq":1.5,"us":1,"kind":"n","data":{}}',
        b'{"seq":1,"us":1,"kind":7,"data":{}}',
        b'{"seq":1,"us":1,"kind":"n","data":{},"step":"x"}',
        b'{"seq":1,"us":1,"kind":"n","data":{"a":NaN}}',
        b'{"seq":1,"us":1,"kind":"n","data":{"a":[1,]}}',
        b'{"seq":1,"us":1,"kind":"n","data":{"a":1e999}}',
        b'{"seq":1,"us":1,"kind":"n","data":{"a":[1.5E+999]}}',
        b'{"seq":1,"us":1,"kind":"n","data":{"a":"\xff"}}',
        b'{"seq":1,"us":1,"kind":"n","data":{"a":"\\ud800"}}',
        b'{"seq":1,"us":1,"kind":"n","data":[]}',
        b'{"seq":1,"us":1,"kind":"n","data":{},"\x80step":3}',
        b"[]",
    ],
)
def test_an_odd_line_costs_only_itself(line):
    read, merged = both_readers([line])
    assert read == merged
    assert len(merged) == 1


class Hostile:
    def __repr__(self):
        raise RuntimeError


def cycle():
    items = [1]
    items.append(items)
    return items


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ([math.nan, math.inf, -math.inf], ["NaN", "Infinity", "-Infinity"]),
        ([numpy.float64(0.1), numpy.int8(3), numpy.bool_(True)], [0.1, 3, True]),
        (torch.tensor(math.nan), "NaN"),
        (cycle(), [1, "<cycle>"]),
        ("a\udc80", "a\\udc80"),
        ({1: "a", "1": "b", (2, 3): "c"}, {"1 <int>": "a", "1": "b", "[2,3]": "c"}),
        ([Hostile()], ["<Hostile: reading it raised RuntimeError>"]),
    ],
    ids=["non-finite", "numpy", "tensor", "cycle", "surrogate", "keys", "repr"],
)
def test_a_value_that_json_cannot_hold_is_marked(value, expected):
    assert exactly(stored(value)) == exactly(expected)


@pytest.mark.parametrize("value", ["\0" * (5 << 20), list(range(10**6))], ids=["text", "list"])
def test_an_event_over_the_size_limit_is_cut_and_says_so(value):
    line = encode_carefully(Line(0, 0, "n", {"value": value, "small": 1}))
    assert len(line) <= MAX_EVENT_BYTES
    assert b"<cut: " in line
    assert parse_line(line).data["small"] == 1


def test_nesting_over_the_limit_is_cut_and_says_so():
    value = []
    for _ in range(5000):
        value = [value]
    assert exactly(stored(value)) == "[" * MAX_DEPTH + '"<cut: nested too deep>"' + "]" * MAX_DEPTH


@given(st.sets(st.integers(0, 40), min_size=1))
def test_rank_sets_survive_their_text_form(ranks):
    assert parse_ranks(format_ranks(ranks)) == sorted(ranks)
