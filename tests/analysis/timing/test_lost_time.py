"""The causes of lost time, `uneven_work`, and the busy hosts that get only a note."""

import random

import pytest
from launching import cli, cli_json, told
from made_up import MadeUp
from made_up_times import timed

from distlog.events.hardware import GpuSamples
from distlog.events.layout import RankLayout
from distlog.events.passes import LoaderPass
from distlog.events.timing import COLLECTING, PRUNING, STARTING_WORKERS, Loader

WORK = ("forward", "compute", "data", "other", "compile")


def together(work, ranks=3, steps=60, made=None):
    """Runs a job in which each rank waits for the one that has most `work(step, rank)`."""

    def spend(step, rank):
        busy = [sum(work(step, one).get(part, 0) for part in WORK) for one in range(ranks)]
        return work(step, rank) | {"communication": max(busy) - busy[rank] + 1}

    return timed(spend, steps, ranks, made).load()


def causes(run):
    return {one["cause"]: one for one in cli_json("perf", run.path)["lost_time"]["causes"]}


def verdicts(run):
    return [(finding.severity, finding.code, finding.ranks) for finding in run.findings]


def collecting(ms):
    return {"compute": 19, "other": ms, COLLECTING: ms}


def length(step, rank):
    return random.Random(step * 10 + rank).choice([8, 8, 8, 64])


def pipeline(stages, replicas=1):
    made = MadeUp(stages * replicas)
    for rank in made.ranks:
        made.add(RankLayout(groups={}, stages=[rank // replicas]), ranks=[rank])
    return made


def test_collections_in_turn_are_nobodys_fault():
    run = together(lambda step, rank: collecting(180 * (step % 3 == rank)))
    assert verdicts(run) == [("warning", "uneven_work", [])]
    assert "collecting garbage" in told(run.findings[0]) and "gc.disable" in run.findings[0].advice
    [cause] = causes(run).values()
    assert cause["step_without_ms"] == pytest.approx(20, abs=4) and cause["ranks"] == [0, 1, 2]
    lines = cli("perf", run.path).splitlines()
    assert lines[2] == "Lost time in the mean step of 200 ms"
    assert lines[4].startswith("garbage collection")


def test_collections_at_once_are_shown_and_get_no_warning():
    run = together(lambda step, rank: collecting(400 * (step % 5 == 2)), steps=62)
    cause = causes(run)[COLLECTING]
    assert verdicts(run) == [] and cause["ranks"] == []
    assert cause["lost_ms"] == pytest.approx(80, rel=0.03)


def test_rare_pauses_count_in_steps_that_were_not_timed_and_early_ones_only_once():
    def work(step, rank):
        pruning = 3000 * (step % 300 == 299 and rank == 1)
        return {"compute": 19 + pruning, PRUNING: pruning, "compile": 500 * (0 < step < 21)}

    found = causes(together(work, ranks=2, steps=1002))
    assert found["compile"]["lost_ms"] == pytest.approx(10, rel=0.01)
    assert found[PRUNING]["lost_ms"] == pytest.approx(9, rel=0.01)
    assert (found["compile"]["ranks"], found[PRUNING]["ranks"]) == ([], [1])


def test_a_pause_that_a_longer_wait_hides_costs_nothing():
    def work(step, rank):
        return collecting(50) if rank else {"compute": 100}

    assert COLLECTING not in causes(together(work, ranks=2))


def test_longer_inputs_are_told_by_their_size():
    def work(step, rank):
        return {"compute": 2.5 * length(step, rank), "input_values": length(step, rank)}

    run = together(work, steps=33)
    lengths = [[length(step, rank) for rank in range(3)] for step in range(1, 32)]
    even_ms = sum(2.5 * sum(of_step) / 3 + 1 for of_step in lengths) / len(lengths)
    assert verdicts(run) == [("warning", "uneven_work", [])]
    assert causes(run)["longer_inputs"]["step_without_ms"] == pytest.approx(even_ms, rel=0.02)


def test_packed_inputs_are_told_by_both_passes_growing():
    def work(step, rank):
        return {"forward": length(step, rank), "compute": 2 * length(step, rank), "input_values": 9}

    [finding] = together(work).findings
    assert "longest inputs" in finding.summary and "passes grew together" in told(finding)


@pytest.mark.parametrize(
    "work",
    [
        lambda step, rank: {"forward": 3 * length(step, rank), "compute": 20},
        lambda step, rank: dict.fromkeys(
            ("forward", "compute"), 90 if step // 8 % 3 == rank else 9
        ),
        lambda step, rank: {
            "compute": 3 * length(step, rank),
            "input_values": 9000 + length(step, rank),
        },
    ],
    ids=["one pass", "slow spells", "sizes that hardly differ"],
)
def test_uneven_steps_that_inputs_do_not_explain_are_unknown(work):
    run = together(work)
    assert verdicts(run) == [] and next(iter(causes(run))) == "unknown"


def test_a_heavier_stage_is_named_with_all_its_ranks():
    run = together(lambda step, rank: {"compute": 240 if rank > 1 else 60}, 4, 30, pipeline(2, 2))
    [finding] = [one for one in run.findings if one.code == "uneven_work"]
    assert finding.ranks == [2, 3] and "stage 1 of the pipeline" in finding.summary
    assert causes(run)["heavier_stage"]["step_without_ms"] == pytest.approx(151)


def test_a_slow_rank_does_not_make_its_stage_heavier():
    run = together(lambda step, rank: {"compute": 240 if rank == 3 else 60}, 4, 30, pipeline(2, 2))
    [cause] = causes(run).values()
    assert (cause["cause"], cause["ranks"], cause["step_without_ms"]) == ("slow_rank", [3], 61)
    assert verdicts(run) == [("warning", "straggler", [3])]


def test_a_throttled_gpu_does_not_make_its_stage_heavier():
    made = pipeline(3)
    samples = [[0, 0, 99, 60, 600, 1900, 1, 0], [1, 1, 99, 60, 600, 1900, 1, 0]]
    samples.append([2, 2, 99, 92, 400, 600, 1, 0x20])
    made.by_launcher(GpuSamples(us=made.us, samples=samples))
    run = together(lambda step, rank: {"compute": 180 if rank == 2 else 60}, 3, 30, made)
    assert [(name, one["ranks"]) for name, one in causes(run).items()] == [("throttled_gpu", [2])]


def test_ranks_that_never_wait_for_each_other_lose_nothing():
    assert causes(timed(lambda step, rank: {"compute": 50 + 100 * rank}, 30).load()) == {}


def starved(part, ms, whose="cpu_wait"):
    return {"compute": 10} | {part: 10 + ms, whose: ms}


BUSY = {
    "straggler": lambda step, rank: starved("compute", 80 * rank),
    "slowdown": lambda step, rank: starved("compute", 80 * (step > 40)),
    "input_bound": lambda step, rank: starved("data", 80),
    "input_bound on workers": lambda step, rank: starved("data", 80, "workers_cpu_wait"),
}


@pytest.mark.parametrize("name", BUSY)
def test_a_warning_that_waits_for_a_cpu_explain_becomes_a_note(name):
    def unexplained(step, rank):
        return {part: ms for part, ms in BUSY[name](step, rank).items() if part in WORK}

    run = together(BUSY[name], ranks=2, steps=90)
    assert verdicts(run) == [("note", "uneven_work", [])]
    assert "waited for a CPU" in run.findings[0].summary
    checked = {one["code"]: one for one in cli_json("doctor", run.path)["checked"]}[name.split()[0]]
    assert checked["outcome"] == "unknown" and "too busy" in checked["reason"]
    [finding] = together(unexplained, ranks=2, steps=90).findings
    assert (finding.severity, finding.code) == ("warning", name.split()[0])


def test_a_straggler_is_still_named_on_a_busy_host():
    run = together(lambda step, rank: starved("compute", 40) | {"other": 100 * rank}, ranks=2)
    assert verdicts(run) == [("warning", "straggler", [1])]


def test_one_slow_fetch_does_not_date_a_later_wait():
    def work(step, rank):
        return {"compute": 9, "data": 150 if step >= 20 else 30 if step == 7 else 5}

    assert [f.step for f in together(work, 2).findings if f.code == "input_bound"] == [21]


def epochs(at_start, is_persistent=False, steps=62):
    """Runs epochs of ten steps. `at_start` is what the last step of each also spends."""
    made = MadeUp().add(Loader(dataset="Rows", workers=4, site="train.py:9 in main"))
    for number in range(steps // 10 + 1):
        about = {"site": "train.py:9 in main", "workers": 4, "is_persistent": is_persistent}
        waited_ms = (number + 1) * at_start["data"]
        numbers = {"serial": number, "number": number, "loop": 0, "dataset": 0}
        made.add(LoaderPass(**numbers, **about, loop_start_ms=waited_ms), number * 10)
    return together(
        lambda step, rank: {"compute": 19} | (at_start if step % 10 == 9 else {}), 2, steps, made
    )


STARTING = {"data": 600, STARTING_WORKERS: 600}


@pytest.mark.parametrize("beside", [{}, {"evaluation": 300}, {"checkpoint": 300}], ids=str)
def test_waits_at_the_start_of_an_epoch_call_for_persistent_workers(beside):
    run = epochs(STARTING | beside)
    [finding] = run.findings
    assert verdicts(run) == [("warning", "input_bound", [0, 1])]
    assert "persistent_workers=True" in finding.advice and "train.py:9" in finding.summary
    assert [(name, one["step_without_ms"]) for name, one in causes(run).items()] == [
        (STARTING_WORKERS, pytest.approx(20, abs=1))
    ]


def test_persistent_workers_that_refill_are_not_told_to_be_more():
    [finding] = epochs({"data": 600}, is_persistent=True).findings
    assert finding.code == "input_bound" and "several epochs" in finding.advice


def test_slow_starts_are_found_also_where_a_busy_host_explains_slow_reading():
    def work(step, rank):
        starts = {"data": 2100, STARTING_WORKERS: 2000} if step % 10 == 9 else {}
        return {"compute": 19, "data": 100, "workers_cpu_wait": 95} | starts

    [warning, note] = together(work, 2, 62).findings
    assert "persistent_workers=True" in warning.advice and "the host was busy" in note.summary


def test_workers_that_start_once_or_wait_for_a_cpu_get_no_warning():
    assert verdicts(epochs({"data": 6000, STARTING_WORKERS: 6000}, steps=18)) == []
    busy = epochs(STARTING | {"workers_cpu_wait": 550})
    assert verdicts(busy) == [("note", "uneven_work", [])]
