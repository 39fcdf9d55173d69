"""The report in a real browser. A browser and a tab are slow to start, so the tests share one."""

import datetime
import logging

import pytest
import torch
import torch.distributed as dist
from browsing import chart, chromium, opened, overflows, plotted, report
from launching import JOBS, forked
from made_up import START_US, MadeUp, applied
from made_up_times import timed, with_memory
from playwright.sync_api import expect
from synthetic import write_run
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedTensor
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology
from torchrec.modules.regroup import KTRegroupAsDict

import distlog
from distlog.events.job import Log
from distlog.events.timing import LOAD, Checkpoint
from distlog.events.training import Eviction, ShardEviction
from distlog.recording import recorder
from distlog.report import log
from distlog.testing import run_ranks

pytestmark = pytest.mark.slow

MARKUP = "</script><b id=x>b</b><!--<img src=x>&lt;{{7*7}}"
BAD_BATCH = "bad batch:  `ids` and ``rows`` differ"


def chatter(rank):
    print("hello from everyone")
    print(f"only on {rank}")
    if rank == 2:
        logging.warning("Disk (almost) full")


def plan(names=("a", "b"), rows=1 << 20, sharding="table_wise"):
    """Plans for two GPUs of 4 GiB, with 256 MiB in a table."""
    tables = [
        EmbeddingBagConfig(name=n, num_embeddings=rows, embedding_dim=64, feature_names=[n])
        for n in names
    ]
    sparse = EmbeddingBagCollection(tables, device=torch.device("meta"))
    planner = EmbeddingShardingPlanner(
        Topology(world_size=2, compute_device="cuda", hbm_cap=4 << 30),
        constraints={names[0]: ParameterConstraints(sharding_types=[sharding])},
    )
    planner.plan(torch.nn.ModuleDict({"sparse": sparse}), [EmbeddingBagCollectionSharder()])


def watched(rank):
    model = torch.nn.Sequential(torch.nn.ReLU(), torch.nn.Identity())
    distlog.watch(model, "*")
    print("watching")
    for step, value in enumerate([1.0 + 2 * rank, 5.0, float("nan")]):
        distlog.step(step)
        model(torch.full((4,), value))
    KTRegroupAsDict([["x"]], ["joined"])([KeyedTensor(["x"], [3], torch.ones(2, 3))])


def full_of_markup():
    print(MARKUP)
    plan(names=(MARKUP, "b"))
    sizes = {"row_offset": 0, "rows": 10, "logical_rows": 100, "evicted_rows": 1}
    shard = ShardEviction(table=MARKUP, **sizes)
    recorder.active().emit(Eviction(method="itep", iteration=1, shards=[shard]))
    model = torch.nn.ModuleDict({MARKUP: torch.nn.ReLU()})
    distlog.watch(model, "*")
    distlog.step(0)
    model[MARKUP](torch.ones(2))
    raise ValueError(MARKUP)


def crash(rank, home):
    """Rank 1 reports on the running job, and then fails to load the batch of step 3."""
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    print(f"only on {rank}")
    for _ in range(3):
        model(torch.full((2,), 1.0 + rank)).sum().backward()
        optimizer.step()
    dist.barrier()
    if rank == 1:
        report(home, "-o", home / "running.html")
        raise ValueError(BAD_BATCH)
    dist.barrier()


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    """The runs of real jobs, by name."""
    home = tmp_path_factory.mktemp("real")
    failing = {"check": False, "dir": home}
    runs = {
        "chatter": run_ranks(chatter, 3, dir=home),
        "pruned": forked(JOBS / "pruned_model.py", "--sharding=table_wise", dir=home),
        "data_parallel": run_ranks(lambda: plan(sharding="data_parallel"), 1, dir=home),
        "row_wise": run_ranks(lambda: plan(sharding="row_wise"), 1, dir=home),
        "no_plan": run_ranks(lambda: plan(rows=1 << 32), 1, **failing),
        "watched": run_ranks(watched, 2, dir=home),
        "markup": run_ranks(full_of_markup, 1, name=MARKUP, **failing),
        "crash": run_ranks(lambda rank: crash(rank, home), 2, **failing),
    }
    assert not [name for name, run in runs.items() if run.events("job.error")]
    return {name: run.path for name, run in runs.items()}


@pytest.fixture(scope="module")
def tab(real):
    with chromium() as started:
        yield started


def texts(page):
    return page.locator(".line .text")


def tile(page, name):
    return page.locator(".tiles div", has_text=name).locator("dd")


def said(message):
    return Log(level="INFO", message=message, source="stdout")


def test_the_log_filters_by_text_rank_and_level(tab, real):
    with opened(tab, report(real["chatter"])) as page:
        expect(page.locator("nav a")).to_have_text(["Findings", "Log"])
        expect(texts(page)).to_have_count(5)
        page.get_by_label("Ranks").fill("1")
        expect(texts(page)).to_have_text(["hello from everyone", "only on 1"])
        for mistake in ("one", "1-0", "0,2-1"):
            page.get_by_label("Ranks").fill(mistake)
            expect(page.get_by_role("status")).to_contain_text("Write ranks as 1 or 0-3,8")
            expect(texts(page)).to_have_count(0)
        page.get_by_label("Ranks").fill("0, 2-3")
        page.get_by_label("Search").fill("ONLY")
        assert sorted(texts(page).all_inner_texts()) == ["only on 0", "only on 2"]
        page.get_by_label("Search").fill("(almost")
        expect(page.locator("mark")).to_have_text("(almost")
        page.get_by_label("Search").fill("")
        page.get_by_label("Level").select_option(label="Warning and up")
        expect(texts(page)).to_have_text(["Disk (almost) full"])
        page.get_by_title("Show the lines around it").click()
        expect(texts(page)).to_have_count(5)
        expect(page.locator(".sought .text")).to_have_text("Disk (almost) full")


def test_one_ranks_lines_have_its_own_order_and_times_or_the_page_says_so(tab, monkeypatch):
    made = MadeUp(3)
    for rank, second, message in [
        (0, 5, "shared"),
        (1, 7, "own"),
        (1, 9, "shared"),
        (2, 8, "shared"),
    ]:
        made.spool(rank).emit(said(message), 0, START_US + second * 10**6)
    start = datetime.datetime.fromtimestamp(START_US / 1e6)
    clocks = [f"{start + datetime.timedelta(seconds=second):%H:%M:%S}.000" for second in (7, 9)]
    with opened(tab, report(made.load().path)) as page:
        expect(texts(page)).to_have_text(["shared", "own"])
        page.get_by_label("Ranks").fill("1")
        expect(texts(page)).to_have_text(["own", "shared"])
        expect(page.locator(".clock")).to_have_text(clocks)
        expect(page.get_by_text("may be out of order")).to_be_hidden()
        monkeypatch.setattr(log, "_MOST_DELAYS", 1)
        report(made.path)
        page.reload()
        page.get_by_label("Ranks").fill("1")
        expect(page.get_by_text("may be out of order")).to_be_visible()
        page.get_by_label("Ranks").fill("0")
        expect(page.get_by_text("may be out of order")).to_be_hidden()


def test_a_crash_comes_first_with_its_own_text_and_one_step_and_leads_to_its_log(tab, real):
    with opened(tab, report(real["crash"])) as page:
        expect(page.locator(".outcome")).to_contain_text("The job failed")
        headline = page.locator(".finding summary").first.inner_text()
        assert f"at step 3: ValueError: {BAD_BATCH}" in headline
        expect(page.locator(".finding pre").first).to_be_in_viewport()
        expect(tile(page, "Failed at step")).to_have_text("3")
        page.get_by_role("link", name="Read the log of rank 1").click()
        expect(texts(page).first).to_have_text("only on 1")
        expect(texts(page).last).to_contain_text("bad batch")
        expect(page.locator(".line .step").last).to_have_text("step 3")


def test_a_running_job_is_shown_as_far_as_it_got(real):
    page = (real["crash"].parent / "running.html").read_text()
    assert "The job is still running, with 1 note." in page and "when it has ended" in page
    assert "<dt>Record</dt><dd>growing</dd>" in page and "<dt>Steps</dt><dd>3</dd>" in page
    assert '"only on 0"' in page and '"only on 1"' in page and "bad batch" not in page


def test_each_attempts_crash_leads_to_its_own_end_with_lines_around_it(tab):
    made = MadeUp().add(said("before"), ranks=[0]).raises(1, "alone").restart()
    for number in range(199):  # with the two errors, one more than a page
        made.add(said(f"line {number}"), ranks=[1])
    made.raises(1, "after many lines")
    with opened(tab, report(made.ends().path)) as page:
        expect(tile(page, "Attempts")).to_have_text("2")

        def read_the_log(error):
            finding = page.locator(".finding", has_text=f"ValueError: {error}")
            finding.evaluate("details => details.open = true")
            finding.get_by_role("link").click()
            expect(page.locator(".sought")).to_contain_text(error)
            expect(page.locator(".sought")).to_be_in_viewport()

        read_the_log("after many lines")
        expect(page.get_by_text("line 198")).to_be_in_viewport()
        read_the_log("alone")
        expect(page.locator(".lines").get_by_text("before", exact=True)).to_be_in_viewport()
        expect(page.locator(".divider")).to_have_text(["attempt 0", "attempt 1"])
    recovered = report(made.restart().load().path).read_text()
    assert "The job succeeded" in recovered and recovered.count("Read the log of rank 1") == 2


def test_a_trained_model_has_its_plan_ranks_and_evictions_in_any_theme_and_width(tab, real):
    with opened(tab, report(real["pruned"]), width=320, color_scheme="dark") as page:
        evicted = plotted(chart(page, "Evicted by each pass"))
        assert (sum(evicted["t_user_id"]), sum(evicted["t_item_id"])) == (301, 623)
        assert list(plotted(chart(page, "Memory"))) == ["estimated", "allocated"]
        assert len(plotted(chart(page, "Lookups"))["lookups"]) == 2
        page.get_by_role("button", name="By phase").click()
        assert {"forward", "backward"} <= plotted(chart(page, "The split of time")).keys()
        expect(chart(page, "The split of time")).to_contain_text("host times, including waits.")
        expect(
            page.locator(".map tr:visible", has_text="t_user_id").locator("[title^=rank]")
        ).to_have_count(1)
        assert not overflows(page)

        paper = chart(page, "Memory").locator(".main-svg").first
        expect(paper).to_have_css("background-color", "rgb(24, 28, 35)")
        page.get_by_role("button", name="Dark theme").click()
        expect(paper).to_have_css("background-color", "rgb(255, 255, 255)")
        expect(page.locator("nav")).to_have_css("background-color", "rgb(255, 255, 255)")


def test_the_map_and_its_legend_fit_a_phone_with_whole_names(tab):
    names = {f"t_user_history_of_clicked_items_{rank}": rank for rank in range(16)}
    by_hand = applied(**names)
    for table in by_hand.plan:
        table.shards[0].estimate = None
    with opened(tab, report(MadeUp(16).add(by_hand).load().path), width=390) as page:
        cramped = """map => [...map.querySelectorAll('th, td, .key, button')]
            .filter(part => part.scrollWidth > part.clientWidth
                || part.getBoundingClientRect().right > map.getBoundingClientRect().right)
            .map(part => part.textContent)"""
        assert page.locator(".map").evaluate(cramped) == []
        expect(page.locator(".map table:visible [scope=row]")).to_have_count(16)
        expect(page.locator(".key")).to_have_text(["table_wise"])
        assert not overflows(page)


def test_against_shows_inputs_and_moves_and_the_plan_can_be_read_by_keyboard(tab, real):
    with opened(tab, report(real["row_wise"], "--against", real["data_parallel"])) as page:
        changed = page.locator("#changes tr", has_text="constraints.a.sharding_types")
        expect(changed.locator("td")).to_contain_text(["a", "data_parallel", "row_wise"])
        expect(page.locator("#changes .marked td")).to_contain_text(["data_parallel", "row_wise"])
        expect(page.locator("#changes .note")).to_contain_text("checkpoint")
        assert list(plotted(chart(page, "Effect on each rank"))) == ["before", "this run"]
        page.get_by_role("link", name="Plan").press("Enter")

        def press(name):
            button = page.locator("#plan, #ranks").get_by_role("button", name=name, exact=True)
            wanted = button.first.element_handle()
            for _ in range(60):
                if wanted.evaluate("button => button === document.activeElement"):
                    return page.keyboard.press("Enter")
                page.keyboard.press("Tab")
            pytest.fail(f"Tab never reaches {name}")

        press("Estimated time")
        expect(page.locator(".map table:visible [title^=rank]").first).to_contain_text("ms")
        press("Table")
        press("Table")
        expect(page.locator(".opener")).to_have_text(["b", "a"])
        press("a")
        expect(page.locator(".details .marked")).to_contain_text("row_wise")
        press("Against capacity")
        memory = plotted(chart(page, "Memory"))
        assert set(memory["capacity, as planned"]) == {4}
        assert sum(memory["estimated"]) == pytest.approx(0.5, rel=0.02)


def test_the_split_the_memory_and_the_comparison_are_drawn(tab):
    before = timed(lambda step, rank: {"compute": 20, "data": 2}).load()
    loaded = Checkpoint(number=0, op=LOAD, function="torch.load", path="/a.pt", is_state=True)
    made = MadeUp().add(loaded)
    timed(lambda step, rank: {"compute": 20, "data": 100 if step >= 100 else 2}, made=made)
    after = with_memory(lambda place, rank: 8 * place * rank, made).load()
    with opened(tab, report(after.path, "--against", before.path), width=390) as page:
        split = plotted(chart(page, "The split of time"))
        tick = 0.001  # ms; the made-up clock is a float of seconds since 1970
        assert [split["data"][0], split["data"][-1]] == pytest.approx([2, 100], abs=tick)
        assert split["compute"] == pytest.approx([20] * len(split["data"]), abs=tick)
        memory = plotted(chart(page, "Memory over the steps"))
        assert (memory["rank 0"][-1], memory["rank 1"][-1]) == (1, pytest.approx(1.77, abs=0.01))
        compared = plotted(chart(page, "Time and memory"))["data"]
        assert compared == [pytest.approx(2, abs=tick), pytest.approx(51, abs=1)]
        expect(page.locator("#time").get_by_text("Resumed from")).to_be_visible()
        assert not overflows(page)


def test_runs_with_no_plan_still_compare_and_tables_that_did_not_fit_keep_their_options(tab, real):
    failed = real["no_plan"]
    assert (
        "that run has no sharding plan" in report(failed, "--against", real["chatter"]).read_text()
    )
    with opened(tab, report(failed, "--against", failed)) as page:
        expect(page.locator(".badge").first).to_contain_text("no_plan")
        expect(page.locator(".map")).to_have_count(0)
        page.locator(".opener").first.click()
        expect(page.locator(".details caption")).to_contain_text("options")


def test_tensors_are_pooled_and_open_at_the_first_nan_and_back_leaves_no_control_astray(tab, real):
    with opened(tab, report(real["watched"])) as page:
        lead = "The first NaN is in 0 on ranks 0-1, at step 2."
        expect(page.locator("#tensors .lead")).to_contain_text(lead)
        drawn = plotted(chart(page, "Statistics by step"))
        assert (drawn["mean"], drawn["std"], drawn["max"]) == (
            [2, 5, None],
            [1, 0, None],
            [3, 5, None],
        )
        assert "NaN or infinity" in drawn
        expect(page.locator("#tensors tr", has_text="joined")).to_contain_text("3")

        controls = page.locator(".chart :is(select, input)")
        at_first = controls.evaluate_all("all => all.map(control => control.value)")
        page.get_by_label("Search").fill("no line has this")
        page.get_by_label("Level").select_option(label="Error and up")
        page.get_by_label("Statistics by step", exact=True).select_option(index=1)
        page.goto("about:blank")
        page.go_back()
        expect(page.get_by_label("Search")).to_have_value("no line has this")
        expect(page.get_by_label("Level")).to_have_value("40")
        expect(page.locator(".divider")).to_have_text("No line matches.")
        assert plotted(chart(page, "Statistics by step")) == drawn
        assert controls.evaluate_all("all => all.map(control => control.value)") == at_first


def test_markup_stays_text_everywhere(tab, real):
    with opened(tab, report(real["markup"], "--against", real["row_wise"])) as page:
        page.locator("#plan").get_by_role("button", name=MARKUP).click()
        places = "h1", ".finding summary", ".map th", ".details dd", "#changes td", "option"
        for place in (*places, "#tensors td", ".legend .key", ".line .text"):
            expect(page.locator(place, has_text=MARKUP).first).to_be_attached()
        expect(page.locator("#x, img")).to_have_count(0)


def test_a_large_job_stays_small_and_readable_and_says_what_is_left_out(tab):
    run = write_run("large", ranks=130, tables=300, lines=480, odd_line=(70, 240))
    file = report(run)
    assert file.stat().st_size < 15_000_000
    with opened(tab, file, width=400) as page:
        left_out = page.locator("#left-out")
        expect(left_out).to_contain_text("of the log's 62,400 lines are left out")
        expect(left_out).to_contain_text("30 heaviest of 300 tables")
        expect(left_out).to_contain_text("6 tables of 130")
        expect(page.locator(".map figcaption")).to_contain_text("A column is 3 ranks")
        assert len(plotted(chart(page, "Memory"))["allocated"]) == 130
        page.get_by_label("Filter: Tables and").fill("table_299")
        expect(page.locator(".opener")).to_have_text(["table_299"])
        expect(texts(page).first).to_contain_text("rank 0 step 0 ")
        page.locator(".log").get_by_role("button", name="Last").click()
        expect(texts(page).last).to_contain_text("rank 129 step 479 ")
        page.get_by_label("Level").select_option(label="Error and up")
        expect(texts(page)).to_have_text(["the needle"])
        status = "1 matching line. Not searched: 2,400 lines that this report leaves out."
        expect(page.locator(".log").get_by_role("status")).to_have_text(status)
        assert not overflows(page)
