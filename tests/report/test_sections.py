"""What the sections hold, on made-up records and without a browser."""

from launching import cli, cli_json
from made_up import WHERE, MadeUp, applied, at
from made_up_metrics import with_metric
from made_up_times import GIB, MIB, timed, with_memory

from distlog.analysis.plans import current_plan
from distlog.analysis.summary import summarise
from distlog.cli.terminal import open_record
from distlog.events.hardware import Gpu
from distlog.events.job import Memory, MemorySample, Steps
from distlog.events.layout import RankLayout
from distlog.events.learning import Batch
from distlog.events.measured import AllocatedShard, Allocation
from distlog.events.passes import EVALUATION, EXHAUSTED, TRAINING, LoaderPass
from distlog.events.tensors import Statistics, Tensors
from distlog.events.timing import TimeWindow
from distlog.events.training import Eviction, ShardEviction
from distlog.report import comparison, evictions, loaders, overview, ranks, tensors, timing


def record(made):
    return open_record(made.load().path)


def block(section, title):
    [found] = (one for one in section.blocks if getattr(one, "title", "").startswith(title))
    return found


def traces(view):
    return {trace["name"]: trace for trace in view.data}


def lines(view):
    return {line.name: line for line in view.lines}


def column(grid, name):
    cells = (row.cells[grid.columns.index(name)] for row in grid.rows)
    return [cell if isinstance(cell, str) else cell[0] for cell in cells]


def output(module, nans=0, infinities=0):
    figures = dict.fromkeys(["min", "max", "mean", "std"], 1.0)
    values = Statistics(
        name="", shape=[4], dtype="float32", nans=nans, infinities=infinities, **figures
    )
    return Tensors(module=module, call=0, gradient=False, tensors=[values])


def eviction(iteration, rows):
    sizes = {"row_offset": 0, "rows": 10**8, "logical_rows": 10**9}
    shard = ShardEviction(table="t_item", evicted_rows=rows, **sizes)
    return Eviction(method="itep", iteration=iteration, shards=[shard])


def test_the_first_nan_is_in_the_module_that_ran_first_on_whichever_rank():
    made = MadeUp(20)  # more than the page has room for
    others = range(19)
    made.add(output("embed"), 3).add(output("expert", nans=1), 3, [19])
    made.add(output("mix", nans=4), 3, others).add(output("mix", nans=2), 3, [19])
    section = tensors.section(record(made))
    assert section.lead.endswith("The first NaN is in expert on rank 19, at step 3.")
    assert block(section, "Statistics").views[0].name == "expert"
    assert column(block(section, "Step 3"), "Tensor") == ["embed", "expert", "mix"]
    printed = cli("tensors", made.path)
    assert printed.index("embed") < printed.index("expert") < printed.index("mix")


def test_a_thinned_chart_keeps_the_step_with_the_nan_also_among_infinite_masks():
    made = MadeUp(1)
    for step in range(700):
        made.add(output("plain", nans=int(step in (302, 555))), step)
        made.add(output("masked", nans=int(step == 303), infinities=1), step)
    plain, masked = map(lines, block(tensors.section(record(made)), "Statistics").views)
    assert len(plain["mean"].x) == 100 and plain["NaN or infinity"].x == [302, 555]
    assert 303 in masked["mean"].x


def test_thinned_charts_keep_the_largest_pass_and_the_peak_of_memory():
    made = with_memory(
        lambda place, rank: 2048 * (place == 602), timed(lambda *_: {"data": 1}), 1500
    )
    for step in range(2000):
        made.add(eviction(step, 900 if step == 1001 else 5), step)
    opened = record(made)
    [evicted] = block(evictions.section(opened), "Evicted").views[0].lines
    assert len(evicted.x) == 500 and evicted.x[evicted.y.index(900)] == 1001
    memory = block(timing.section(opened), "Memory").views[0].lines[0]
    assert len(memory.y) == 300 and max(memory.y) * GIB == 3 * GIB


def test_passes_with_no_step_stand_at_their_iterations_with_exact_counts():
    made = MadeUp(1).add(eviction(10, 1_234_567)).add(eviction(20, 7_654_321))
    section = evictions.section(record(made.add(eviction(10, 3))))  # a checkpoint was loaded
    view = block(section, "Evicted").views[0]
    assert view.layout["xaxis"]["title"]["text"] == "iteration"
    assert view.lines[0].x == [10, 20, None, 10]
    assert view.lines[0].y == [1_234_567, 7_654_321, None, 3]
    assert column(block(section, "Each pass"), "Evicted") == ["1,234,567", "7,654,321", "3"]


def test_the_share_of_rows_in_use_is_drawn_after_each_pass():
    made = MadeUp(1)
    for step, used in ((1, 20), (2, 50)):
        shard = ShardEviction(table="t_item", row_offset=0, rows=80, evicted_rows=4, used_rows=used)
        made.add(Eviction(method="zch", iteration=step, shards=[shard]), step)
    [view] = block(evictions.section(record(made)), "After each pass").views
    assert (view.name, view.lines[0].y) == ("In use", [0.25, 0.625])


def test_the_line_of_passes_breaks_at_a_restart():
    made = MadeUp(1).add(eviction(1, 5), 1).raises(0, "bad batch").restart(1).add(eviction(2, 6), 2)
    section = evictions.section(record(made))
    assert block(section, "Evicted").views[0].lines[0].x == [1, None, 2]
    assert column(block(section, "Each pass"), "Attempt") == ["0", "1"]


def test_a_part_of_the_time_has_one_colour_in_all_charts():
    opened = record(timed(lambda *_: {"communication": 3, "compute": 20, "other": 5}, steps=20))
    views = block(timing.section(opened), "The split").views
    views += block(comparison.section(opened, opened), "Time and memory").views
    views = [view for view in views if view.name != "By phase"]
    colours = {(t["name"], t["marker"]["color"]) for view in views for t in view.data}
    assert len(views) == 4 and len(colours) == len(dict(colours)) == 4


def test_a_run_whose_time_was_not_divided_still_has_its_phases():
    window = Steps(count=10, total_ms=90, max_ms=9, phases_ms={"forward": 30, "backward": 60})
    [view] = block(timing.section(record(MadeUp(format=1).add(window, 9))), "The split").views
    assert {name: t["y"] for name, t in traces(view).items()} == {
        "forward": [3, 3],
        "backward": [6, 6],
    }


def test_a_killed_rank_is_in_the_memory_chart_however_little_it_recorded():
    made = MadeUp(12)
    made.ranks = range(11)
    with_memory(lambda place, rank: 100 - rank, made, points=3)
    made.ranks = range(12)
    limits = {"limit_bytes": 64 * GIB, "available_bytes": GIB, "limited_by": "host"}
    sample = MemorySample(us=made.us, rss_bytes=9 * GIB, **limits)
    made.by_launcher(Memory(rank=11, samples=[sample], oom_kills=1)).exits(11, -9, at(17))
    [view] = block(timing.section(record(made)), "Memory").views
    assert list(lines(view)) == [*(f"rank {rank}" for rank in range(7)), "rank 11, last seen"]
    assert (view.lines[-1].x, view.lines[-1].y) == ([17], [9])
    assert "mapped files" in view.caption


def test_the_rank_that_holds_most_is_the_one_that_allocated_most_or_is_called_an_estimate():
    def caption(made):
        return block(ranks.section(current_plan(record(made)).plan), "Memory").caption

    plan = applied(a=0, b=1)
    plan.plan[0].shards[0].estimate.storage.ddr_bytes = 900 * MIB
    assert caption(MadeUp().add(plan)).startswith("Rank 0 is estimated to hold most: 900")
    made = MadeUp().add(plan)
    for rank, table in enumerate("ab"):
        sizes = {"weight_bytes": (2 + rank) * MIB, "optimizer_bytes": 0}
        shard = AllocatedShard(table=table, offsets=[0, 0], **sizes)
        made.add(Allocation(**WHERE, shards=[shard]), ranks=[rank])
    assert caption(made).startswith("Rank 1 holds most: 3")


def test_the_checks_are_those_of_doctor():
    made = with_metric(timed(lambda *_: {"compute": 20}), lambda step, rank: 1 / (1 + step))
    opened = record(made)
    grid = block(overview.section(opened, summarise(opened)), "Checks")
    told = {row.cells[0]: tuple(row.cells[1:]) for row in grid.rows}
    for check in cli_json("doctor", made.path)["checked"]:
        if check["compared"]:
            assert told.pop(check["code"]) == ("clear", check["compared"])
        elif check["outcome"] == "unknown":
            assert told.pop(check["code"]) == ("not checked", check["reason"])
    assert not told and set(column(grid, "Outcome")) == {"clear", "not checked"}


def test_each_pass_over_a_loader_is_one_row_for_all_ranks():
    training = {"serial": 0, "loop": 1, "number": 0, "dataset": 0, "site": "train.py:9"}
    evaluation = training | {"serial": 1, "loop": 2, "dataset": 1, "site": "train.py:20"}
    made = MadeUp().add(LoaderPass(**training), 0)
    made.add(LoaderPass(**training, ending=EXHAUSTED, use=TRAINING, batches=50, steps=25), 0)
    for rank in made.ranks:
        ended = {"ending": EXHAUSTED, "use": EVALUATION, "batches": 4 + rank}
        made.add(LoaderPass(**evaluation, **ended), 25, [rank])
    made.add(LoaderPass(**training | {"serial": 2, "number": 1}), 25)
    grid = block(loaders.section(record(made)), "Passes")
    assert column(grid, "Loop") == ["train.py:9", "train.py:20", "train.py:9"]
    assert column(grid, "Batches") == ["-", "4 to 5", "50"]
    assert column(grid, "Used for") == ["-", "evaluation", "training"]
    assert column(grid, "End") == ["unfinished", "reached the end", "reached the end"]


def test_the_layout_tokens_and_utilisation_of_two_ranks_that_share_a_batch():
    made = MadeUp().by_launcher(Gpu(uuid="GPU-1", index=0, name="NVIDIA H100 80GB HBM3"))
    made.add(RankLayout(groups={"tensor": "0-1"}, parameters=10**10))
    for step in range(5):
        made.add(Batch(fingerprint=step, samples=8, tokens=8000), step)
        times = {"spent_ms": [0, 1000, 0, 0, 0, 0], "lengths_ms": [1000]}
        made.add(TimeWindow(number=step, end_us=made.us, steps=1, samples=8, **times), step)
    opened = record(made)
    blocks = overview.section(opened, summarise(opened)).blocks + timing.section(opened).blocks
    shown = dict(pair for one in blocks for pair in getattr(one, "pairs", []))
    mfu = f"{6e10 * 8000 / (2 * 989e12):.1%}"
    assert shown["Layout"] == "tensor 2, 10,000,000,000 parameters"
    assert (shown["Median step"], shown["Tokens a second"]) == ("1,000 ms", "8,000")
    assert shown["Batch"] == "8 samples and 8,000 tokens"
    assert shown["MFU, estimated"] == mfu and shown["MFU"].startswith(f"about {mfu}, estimated as")
