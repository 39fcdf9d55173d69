"""The sample jobs and the examples, from launch to merged run."""

import re
from pathlib import Path

import pytest
from launching import EXAMPLES, JOBS, cli_json, forked, messages, script, torchrun, two_nodes
from versions import ROW_WISE_ITEP

import distlog

pytestmark = pytest.mark.slow

EVICTED = {"column_wise": (301, 623), "mixed": (301, 625), "table_wise": (301, 623)}

# One launch serves several jobs, since importing TorchRec takes longer than they do.
DRIVER = """
    import runpy, sys, torch
    import torch.distributed as dist

    for stream in (sys.stdout, sys.stderr):  # the ranks share them
        stream.reconfigure(line_buffering=True, write_through=False)
    destroy, dist.destroy_process_group = dist.destroy_process_group, lambda: None
    loss_of = torch.nn.functional.binary_cross_entropy_with_logits

    def printing(*args):
        loss = loss_of(*args)
        if isinstance(loss, torch.Tensor):
            print("loss", dist.get_rank(), next(count), loss.item().hex())
        return loss

    count = iter(range(10_000))
    torch.nn.functional.binary_cross_entropy_with_logits = printing
    for command in sys.argv[1:]:
        sys.argv = command.split("|")
        runpy.run_path(sys.argv[0], run_name="__main__")
    print("random", dist.get_rank(), torch.rand(1).item().hex())
    destroy()
"""


def timeless(lines):
    """torch's log lines carry the time and the process id."""
    return sorted(re.sub(r"\d{4} [\d:.]+ \d+ ", "", line) for line in lines)


@pytest.mark.whole_exit
def test_losses_and_console_are_the_same_with_distlog_on_and_off():
    command = script(DRIVER), JOBS / "click_model.py", JOBS / "pruned_model.py"
    on, off = torchrun(*command).wait(), torchrun(*command, DISTLOG=None).wait()
    assert sorted(on.stdout.splitlines()) == sorted(off.stdout.splitlines())
    assert sum(line.startswith("loss") for line in on.stdout.splitlines()) == 2 * (20 + 80)
    # A job that lasts long enough gets its warning while it runs, too.
    live = r"^distlog: warning: eviction_churn: .*\n(?:distlog:   .*\n)*"
    *earlier, warning, _, where, advice = on.stderr.splitlines(keepends=True)
    theirs = re.sub(live, "", "".join(earlier), count=1, flags=re.MULTILINE).splitlines()
    assert warning.startswith("distlog: warning: eviction_churn: t_user_id")  # its ids drift
    assert timeless(theirs) == timeless(off.stderr.splitlines())
    run = distlog.load()
    assert where.startswith("distlog: ") and run.path.name in where
    assert advice.startswith("distlog: next: distlog ")
    assert set(on.stdout.splitlines()) <= set(messages(run))


@pytest.mark.parametrize(
    "sharding", ["table_wise", "column_wise", pytest.param("mixed", marks=ROW_WISE_ITEP)]
)
@pytest.mark.every_torch
def test_evictions_are_counted_on_one_node(sharding):
    run = forked(JOBS / "pruned_model.py", f"--sharding={sharding}")
    evicted = {table["name"]: table["evicted_rows"] for table in cli_json("evictions")["tables"]}
    assert evicted == dict(zip(("t_user_id", "t_item_id"), EVICTED[sharding], strict=True))
    assert {event.data["pruning_interval"] for event in run.events("torchrec.itep")} == {20}


@pytest.mark.parametrize(
    "shardings",
    [["table_wise"], pytest.param(["column_wise", "mixed"], marks=ROW_WISE_ITEP)],
    ids="+".join,
)
@pytest.mark.every_torch
def test_two_nodes_give_rank_0_the_plans_pipelines_and_evictions(shardings):
    jobs = [f"{JOBS / 'pruned_model.py'}|--sharding={sharding}" for sharding in shardings]
    jobs.append(JOBS / "click_model.py")
    variables = [{"DISTLOG_DIR": name} for name in ("first", "second")]
    for node in two_nodes(script(DRIVER), *jobs, variables=variables):
        node.wait()
    run = distlog.load("first")
    passes = {table.name: table.passes for table in run.evictions}
    for job, sharding in enumerate(shardings):
        assert EVICTED[sharding] == tuple(
            sum(one.evicted_rows for one in passes[name] if one.step // 80 == job)
            for name in ("t_user_id", "t_item_id")
        )
    plan = cli_json("plan", "first")
    assert plan["partitioner"]["name"] == "GreedyPerfPartitioner"
    assert {table["module"] for table in plan["tables"]} == {"user", "item"}
    assert all(shard["estimated_bytes"] for table in plan["tables"] for shard in table["shards"])
    assert [event.ranks for event in run.events("torchrec.pipeline")] == [[0, 1]] * len(jobs)


@pytest.mark.parametrize(
    ("name", "options", "tables"), [("dlrm.py", [], 26), ("itep.py", ["--cpu-stand-ins"], 3)]
)
def test_an_example_trains(name, options, tables):
    run = example(name, "--steps=10", *options)
    assert len(run.plans[-1].tables) == tables
    assert any(table.evicted_rows for table in run.evictions) == (name == "itep.py")
    assert cli_json("show")["steps"] == 10


def test_the_mismatch_example_names_rank_0():
    cause = example("mismatch.py", ranks=3, check=False, timeout=30).findings[0]
    assert (cause.code, cause.ranks, cause.step) == ("collective_mismatch", [0], 40)


def test_the_guides_example_makes_the_mistakes_that_they_describe(tmp_path):
    def codes(*arguments):
        return [finding.code for finding in example("train.py", *arguments, dir=tmp_path).findings]

    assert "diverging" not in codes("--steps=60", "--save=last.pt")
    assert codes("--steps=10", "--resume=last.pt", "--mistake=no-scheduler")[0] == "bad_resume"
    assert codes("--mistake=no-zero-grad")[0] == "diverging"


def example(name, *arguments, **options):
    # The examples start their own process group, which forked ranks have already.
    job = script(f"""
        import runpy, sys, torch.distributed as dist
        sys.path.insert(0, {str(EXAMPLES)!r})
        dist.init_process_group = lambda backend, timeout: None
        runpy.run_path({str(EXAMPLES / name)!r}, run_name="__main__")
    """)
    return forked(Path(job).absolute(), *arguments, **options)
