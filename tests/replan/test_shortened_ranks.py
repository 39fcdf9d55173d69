"""A table of ranks that is cut short keeps the ranks that matter."""

from distlog.analysis.plans.diff import rank_changes
from distlog.analysis.plans.shapes import Plan, RankTotal
from distlog.cli.plan_text import SHOWN_RANKS, print_ranks


def plan(busy, full):
    ranks = [
        RankTotal(
            rank=rank,
            shards=1,
            lookups=900 if rank in busy else 10,
            estimated_device_bytes=200 if rank == full else 100,
        )
        for rank in range(64)
    ]
    return Plan(attempt=0, applied_by=None, world_size=64, device="cuda", ranks=ranks)


def test_the_busiest_ranks_stand_first_and_the_fullest_is_kept(capsys):
    before, after = plan(busy=[30], full=0), plan(busy=range(56, 64), full=40)
    print_ranks(rank_changes(before, after), before, after, everything=False)
    lines = capsys.readouterr().out.splitlines()[1 : SHOWN_RANKS + 1]
    shown = [int(line.split()[0]) for line in lines]
    assert shown[:8] == list(range(56, 64)) and {30, 40} <= set(shown)
