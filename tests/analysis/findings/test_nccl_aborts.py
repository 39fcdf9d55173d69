"""NCCL's watchdog aborts the victims of a hang, and they may have moved since their timeout."""

import pytest
from made_up import MadeUp, at

from distlog.events import job
from distlog.events.collectives import COLLECTIVES, Group
from distlog.launchers import aborts

# These are the words of torch 2.14.1 and 2.16.0.
OLDER = (
    "[PG ID 0 PG GUID 0(default_pg) Rank 0] Process group watchdog thread terminated with"
    " exception: [Rank 0] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=9)"
)
NEWER = "Aborting process on rank 0 due to timeout - timeout watchdog detected operation timeout"
NO_TIMEOUT = "Aborting process on rank 0 due to error - timeout watchdog detected operation error"


def on_nccl():
    about = {"number": 0, "name": "0", "ranks": "0-1", "holds": COLLECTIVES}
    return MadeUp().add(Group(backend="nccl", timeout_seconds=600, **about))


def aborted(made, message=None):
    made.exits(0, -6, at(4, us=made.us), abort_message=message)
    return made.exits(1, -15, at(3, us=made.us), stopped_by_launcher=True)


@pytest.mark.parametrize(
    ("message", "code"), [(OLDER, "hang"), (NEWER, "hang"), (NO_TIMEOUT, "killed")]
)
def test_only_an_abort_for_a_timeout_is_a_hang(message, code):
    assert aborted(on_nccl(), message).alarms()[0][0] == code


@pytest.mark.parametrize(("seconds_to_abort", "code"), [(60, "hang"), (300, "killed")])
def test_an_abort_with_no_message_is_a_timeout_only_soon_after_a_long_wait(seconds_to_abort, code):
    made = on_nccl()
    waiting = at(3, waiting=True, us=made.us)
    made.add(job.Overdue(rank=0, idle_seconds=540, responsive=True, state=waiting), ranks=[0])
    made.us += 70_000_000
    made.add(job.Resumed(rank=0, after="overdue"), ranks=[0])
    made.us += seconds_to_abort * 1_000_000
    assert aborted(made).alarms()[0][0] == code


def test_each_rank_gets_its_own_reason_from_a_shared_console():
    prefix = "[rank{}]:[E1229 17:08:06.5 ProcessGroupNCCL.cpp:720] [TC][rank=0][name=4] "
    console = f"  what():  {OLDER}\n{prefix.format(5)}{NEWER}\n{prefix.format(6)}{NO_TIMEOUT}\n"
    assert [aborts.reason_in(console, rank) for rank in (0, 5, 6)] == [OLDER, NEWER, NO_TIMEOUT]


def test_a_cuda_error_is_the_reason_of_its_rank_and_of_no_other():
    error = "CUDA error: uncorrectable ECC error encountered"
    console = (
        f"[rank1]:[E1229 WorkNCCL.cpp:351] [name=0] CUDA error during start event query: {error}\n"
        f"[rank1]:[E1229 ProcessGroupNCCL.cpp:720] [name=0] {NO_TIMEOUT}\n"
    )
    assert [aborts.reason_in(console, rank) for rank in (0, 1)] == [None, error]


@pytest.mark.parametrize(("completed", "is_fatal"), [(101, True), (120, False)])
def test_calls_that_were_open_at_an_error_do_not_show_that_the_rank_got_over_it(
    completed, is_fatal
):
    state = at(3, enqueued=100)
    state.snapshot.collectives.completed = 40
    about = {"type": "ValueError", "message": "bad shard", "traceback": "", "stack": []}
    made = on_nccl().add(job.Failure(origin="handling", state=state, **about), 3, [1])
    made.exits(1, -9, at(3, enqueued=completed))
    assert (made.alarms()[0] == ("crash", [1])) == is_fatal
