"""memory_growth, and the memory that only looks like it."""

import math
import random

import pytest
from made_up_times import GIB, with_memory

from distlog.analysis.findings.check import Stage
from distlog.merge.excerpt import Extent
from distlog.node.live_checks import findings_so_far


def test_a_leak_has_its_rank_its_step_its_rate_and_its_end():
    def size_at(place, rank):
        return 2000 * (place > 3) + 20 * max(place - 40, 0) * (rank == 1)

    [finding] = with_memory(size_at).load().findings
    assert (finding.code, finding.ranks, finding.step) == ("memory_growth", [1], 400)
    assert "by 2.0 MiB a step (20.0 MiB a second)" in finding.summary
    assert "runs out in 17 min, near step 11,220" in finding.summary  # 20 GiB at that rate


def test_ranks_on_one_host_use_up_its_memory_together():
    [finding] = with_memory(lambda place, rank: 20 * place).load().findings
    assert finding.ranks == [0, 1] and "runs out in 9 min" in finding.summary


@pytest.mark.parametrize(
    ("field", "words"),
    [("workers_bytes", "DataLoader workers' memory"), ("cuda_allocated_bytes", "GPU memory")],
)
def test_workers_and_gpus_leak_too(field, words):
    [finding] = with_memory(lambda place, rank: 20 * place, field=field).load().findings
    assert words in finding.summary


LEAKS = {
    "under swings": lambda place, rank: 10 * place + 300 * random.Random(place).random(),
    "once an epoch": lambda place, rank: 100 * (place // 10),
    "ever faster": lambda place, rank: place**2 / 5,
    "after a checkpoint's peak": lambda place, rank: 10 * place + 5000 * (place == 30),
    "that is freed as the script ends": lambda place, rank: 10 * place * (place < 99),
    "late": lambda place, rank: 40 * max(place - 80, 0),
}
HEALTHY = {
    "too little": lambda place, rank: 2.4 * place,
    "a cache that is full": lambda place, rank: 20 * min(place, 25),
    "a cache that is only just full": lambda place, rank: 20 * min(place, 78),
    "a cache that fills ever more slowly": lambda place, rank: 8000 * (1 - math.exp(-place / 25)),
    "one jump": lambda place, rank: 3000 * (place > 90),
    "two jumps": lambda place, rank: 1000 * (place > 30) + 1000 * (place > 80),
    "a buffer for each epoch": lambda place, rank: 30 * (place % 25),
    "a peak at the end": lambda place, rank: 4000 * (place == 99),
    "swings": lambda place, rank: 2000 * random.Random(place).random(),
}


@pytest.mark.parametrize("name", LEAKS)
def test_other_leaks(name):
    assert with_memory(LEAKS[name]).alarms() == [("memory_growth", [0, 1])]


@pytest.mark.parametrize("name", HEALTHY)
def test_what_levels_off_is_no_finding(name):
    assert with_memory(HEALTHY[name]).alarms() == []


def test_a_limit_that_is_more_than_a_day_away_is_no_finding():
    def size_at(place, rank):
        return 5 * place * rank

    assert with_memory(size_at, seconds=15, left=40 * GIB).alarms() == []
    assert with_memory(size_at, seconds=15, left=20 * GIB).alarms() == [("memory_growth", [1])]


@pytest.mark.parametrize(("points", "codes"), [(50, []), (100, ["memory_growth"])])
def test_a_running_job_is_warned_only_once_the_rise_has_outgrown_a_small_cache(points, codes):
    path = with_memory(lambda place, rank: 8 * place, points=points, seconds=0.2).load().path
    assert [one.code for one in findings_so_far(path, Extent.RECENT, Stage.MEMORY)] == codes
