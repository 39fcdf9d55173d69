"""Findings about what passes through the model."""

import math

import pytest
from made_up import WHERE, MadeUp, applied

from distlog.events import job, tensors, training


def test_a_nan_names_the_rank_whose_input_held_it():
    made = MadeUp().add(tensors.Finiteness(inputs=["x"], loss=math.nan, checked_before=4), 5, [1])
    made.add(tensors.Finiteness(inputs=[], loss=math.nan, checked_before=5), 6, [0])
    assert made.alarms() == [("non_finite", [1])]


def test_a_mask_that_leaves_the_loss_finite_is_no_alarm():
    assert MadeUp().add(tensors.Finiteness(inputs=["mask"], loss=0.5), 0).alarms() == []


def test_a_bad_id_names_the_rank_that_sent_it():
    bad = tensors.BadIds(table="a", feature="a", limit=1000, count=1, example=1000)
    made = MadeUp().add(tensors.OutOfRange(module="sparse", features=[bad]), 2, [1])
    assert made.alarms() == [("id_out_of_range", [1])]


@pytest.mark.parametrize(("keys", "expected"), [("ba", [("feature_order", [1])]), ("abz", [])])
def test_keys_that_change_matter_where_a_tables_feature_moves(keys, expected):
    made = MadeUp().add(applied(a=0, b=1))
    made.add(tensors.Features(**WHERE, first=True, keys=["a", "b"], dtypes={}), 0)
    made.add(tensors.Features(**WHERE, first=False, keys=list(keys), dtypes={}), 5, [1])
    assert made.alarms() == expected


@pytest.mark.parametrize(
    ("evicted", "unmapped", "code"),
    [(50, 0, "eviction_churn"), (2, 60, "zch_overflow"), (2, 1, None)],
)
def test_a_managed_table_that_is_too_small(evicted, unmapped, code):
    made = MadeUp(1)
    shard = training.ShardEviction(
        table="a", row_offset=0, rows=100, evicted_rows=evicted, used_rows=99
    )
    seen = [training.Unmapped(table="a", ids=100, unmapped=unmapped)]
    for step in range(6):
        made.add(training.Eviction(method="zch", iteration=step, shards=[shard]), step)
        made.add(training.Remapping(method="zch", iteration=step, tables=seen), step)
    assert made.alarms() == ([(code, [])] if code else [])


def test_a_nan_after_a_restart_is_not_hidden_by_the_earlier_attempt():
    made = MadeUp().add(tensors.Finiteness(inputs=["mask"], loss=0.5), 0).ends().restart()
    made.add(tensors.Finiteness(inputs=["x"], loss=math.nan, checked_before=4), 5, [1])
    first = made.load().findings[0]
    assert (first.code, first.severity, first.attempt, first.ranks) == (
        "non_finite",
        "error",
        1,
        [1],
    )


def test_a_limit_that_was_reached_is_said():
    [note] = MadeUp().add(job.Limit(what="changes of keys"), 31).load().findings
    assert (note.code, note.severity) == ("incomplete", "note")
    assert (
        note.summary
        == "distlog stopped recording changes of keys at step 31, since there were too many."
    )
