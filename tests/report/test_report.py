"""`distlog report`: where the file goes, and the page in a real browser."""

import logging
import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from browsing import chart, opened, overflows, plotted, report
from launching import BIN, JOBS, Job, forked
from playwright.sync_api import expect
from synthetic import write_run
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedTensor
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology
from torchrec.modules.regroup import KTRegroupAsDict

import distlog
from distlog.events.training import Eviction, ShardEviction
from distlog.recording import recorder
from distlog.testing import run_ranks

pytestmark = pytest.mark.slow

MARKUP = "</script><b id=x>b</b><!--<img src=x>&lt;{{7*7}}"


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


def texts(page):
    return page.locator(".line .text")


def test_it_goes_into_the_run_unless_told_otherwise():
    run = run_ranks(chatter, 1)
    assert report() == run.path / "report.html"
    assert report("-o", "new/folder/r.html") == Path.cwd() / "new/folder/r.html"
    assert report("--output", "new") == Path.cwd() / "new/report.html"
    assert "hello from everyone" in Path("new/report.html").read_text()


def test_it_goes_into_the_working_directory_from_the_cache_or_a_run_that_cannot_be_written():
    run = run_ranks(chatter, 1)
    cached = shutil.copytree(run.path, "cache/distlog/copy")
    (run.path / "report.html").mkdir()  # root ignores permissions
    for source in (run.path, cached):
        assert report(source) == Path.cwd() / "report.html"
        Path("report.html").unlink()


@pytest.mark.parametrize("flag, cause", [("-o", "cannot write"), ("--against", "is neither")])
def test_a_bad_argument_is_one_line(flag, cause):
    run_ranks(chatter, 1)
    Path("file").touch()
    job = Job(BIN / "distlog", "report", flag, "file/below", DISTLOG=None).wait(2)
    assert cause in job.stderr and job.stderr.count("\n") == 1


def test_the_log_filters_by_text_rank_and_level():
    run_ranks(chatter, 3)
    with opened(report()) as page:
        expect(page.locator("nav a")).to_have_text(["Findings", "Log"])
        expect(texts(page)).to_have_count(5)
        page.get_by_label("Ranks").fill("1")
        expect(texts(page)).to_have_text(["hello from everyone", "only on 1"])
        page.get_by_label("Ranks").fill("one")
        expect(page.get_by_role("status")).to_have_text("Write ranks as 1 or 0-3,8.")
        page.get_by_label("Ranks").fill("0, 2-3")
        page.get_by_label("Search").fill("ONLY")
        assert sorted(texts(page).all_inner_texts()) == ["only on 0", "only on 2"]
        page.get_by_label("Search").fill("(almost")
        expect(page.locator("mark")).to_have_text("(almost")
        page.get_by_label("Search").fill("")
        page.get_by_label("Level").select_option(label="Warning and up")
        expect(texts(page)).to_have_text(["Disk (almost) full"])


def test_a_crash_comes_first_and_leads_to_its_ranks_log():
    def crash(rank):
        print(f"only on {rank}")
        if rank == 1:
            raise ValueError("bad batch")
        dist.barrier()

    run_ranks(crash, 2, check=False)
    with opened(report()) as page:
        expect(page.locator(".outcome")).to_contain_text("The job failed")
        expect(page.locator(".finding summary").first).to_contain_text("ValueError: bad batch")
        expect(page.locator(".finding pre").first).to_be_in_viewport()
        page.get_by_role("link", name="Read the log of rank 1").click()
        expect(texts(page).first).to_have_text("only on 1")
        expect(texts(page).last).to_contain_text("bad batch")


def test_a_trained_model_has_its_plan_ranks_and_evictions_in_any_theme_and_width():
    forked(JOBS / "pruned_model.py", "--sharding=table_wise")
    with opened(report(), color_scheme="dark") as page:
        evicted = plotted(chart(page, "Evicted by each pass"))
        assert (sum(evicted["t_user_id"]), sum(evicted["t_item_id"])) == (301, 623)
        assert list(plotted(chart(page, "Memory"))) == ["estimated", "allocated"]
        assert len(plotted(chart(page, "Lookups"))["lookups"]) == 2
        assert {"forward", "backward"} <= plotted(chart(page, "Step time")).keys()
        expect(
            page.locator(".map tr:visible", has_text="t_user_id").locator("[title^=rank]")
        ).to_have_count(1)

        paper = chart(page, "Memory").locator(".main-svg").first
        expect(paper).to_have_css("background-color", "rgb(24, 28, 35)")
        page.get_by_role("button", name="Dark theme").click()
        expect(paper).to_have_css("background-color", "rgb(255, 255, 255)")
        expect(page.locator("nav")).to_have_css("background-color", "rgb(255, 255, 255)")
    with opened(report(), width=320) as page:
        chart(page, "Memory")
        assert not overflows(page)


def test_the_plan_can_be_read_by_keyboard():
    run_ranks(lambda: plan(sharding="row_wise"), 1)
    with opened(report()) as page:

        def press(name):
            wanted = page.get_by_role("button", name=name, exact=True)
            for _ in range(60):
                page.keyboard.press("Tab")
                if wanted.first.evaluate("button => button === document.activeElement"):
                    return page.keyboard.press("Enter")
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


def test_against_shows_inputs_and_moves():
    before = run_ranks(lambda: plan(sharding="data_parallel"), 1)
    after = run_ranks(lambda: plan(sharding="row_wise"), 1)
    with opened(report(after.path, "--against", before.path)) as page:
        changed = page.locator("#changes tr", has_text="constraints.a.sharding_types")
        expect(changed.locator("td")).to_contain_text(["a", "data_parallel", "row_wise"])
        expect(page.locator("#changes .marked td")).to_contain_text(["data_parallel", "row_wise"])
        expect(page.locator("#changes .note")).to_contain_text("checkpoint")
        assert list(plotted(chart(page, "Effect on each rank"))) == ["before", "this run"]


def test_runs_with_no_plan_still_compare_and_tables_that_did_not_fit_keep_their_options():
    plain = run_ranks(chatter, 1)
    failed = run_ranks(lambda: plan(rows=1 << 32), 1, check=False)
    assert (
        "that run has no sharding plan" in report(failed.path, "--against", plain.path).read_text()
    )
    with opened(report(failed.path, "--against", failed.path)) as page:
        expect(page.locator(".badge").first).to_contain_text("no_plan")
        expect(page.locator(".map")).to_have_count(0)
        page.locator(".opener").first.click()
        expect(page.locator(".details caption")).to_contain_text("options")


def test_tensors_are_pooled_over_ranks_and_open_at_the_first_nan():
    def job(rank):
        model = torch.nn.Sequential(torch.nn.ReLU(), torch.nn.Identity())
        distlog.watch(model, "*")
        for step, value in enumerate([1.0 + 2 * rank, 5.0, float("nan")]):
            distlog.step(step)
            model(torch.full((4,), value))
        KTRegroupAsDict([["x"]], ["joined"])([KeyedTensor(["x"], [3], torch.ones(2, 3))])

    run_ranks(job, 2)
    with opened(report()) as page:
        expect(page.locator("#tensors .lead")).to_contain_text("The first NaN is in 0, at step 2.")
        drawn = plotted(chart(page, "Statistics by step"))
        assert (drawn["mean"], drawn["std"], drawn["max"]) == (
            [2, 5, None],
            [1, 0, None],
            [3, 5, None],
        )
        assert "NaN or infinity" in drawn
        expect(page.locator("#tensors tr", has_text="joined")).to_contain_text("3")


def test_markup_stays_text_everywhere():
    def job():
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

    other = run_ranks(plan, 1)
    run = run_ranks(job, 1, check=False, name=MARKUP)
    with opened(report(run.path, "--against", other.path)) as page:
        page.get_by_role("button", name=MARKUP).click()
        places = "h1", ".finding summary", ".map th", ".details dd", "#changes td", "option"
        for place in (*places, "#tensors td", ".legendtext", ".line .text"):
            expect(page.locator(place, has_text=MARKUP).first).to_be_attached()
        expect(page.locator("#x, img")).to_have_count(0)


def test_a_large_job_stays_small_and_readable_and_says_what_is_left_out():
    run = write_run("large", ranks=130, tables=300, lines=800, odd_line=(70, 400))
    file = report(run)
    assert file.stat().st_size < 15_000_000
    with opened(file, width=400) as page:
        left_out = page.locator("#left-out")
        expect(left_out).to_contain_text("of the log's 104,000 lines are left out")
        expect(left_out).to_contain_text("30 heaviest of 300 tables")
        expect(left_out).to_contain_text("6 tables of 130")
        expect(page.locator(".map figcaption")).to_contain_text("A column is 3 ranks")
        assert len(plotted(chart(page, "Memory"))["allocated"]) == 130
        page.get_by_label("Filter: Tables and").fill("table_299")
        expect(page.locator(".opener")).to_have_text(["table_299"])
        expect(texts(page).first).to_contain_text("rank 0 step 0 ")
        page.locator(".log").get_by_role("button", name="Last").click()
        expect(texts(page).last).to_contain_text("rank 129 step 799 ")
        page.get_by_label("Level").select_option(label="Error and up")
        expect(texts(page)).to_have_text(["the needle"])
        assert not overflows(page)


def test_long_lines_of_markup_cannot_swell_the_file():
    def job():
        for number in range(400):
            print(number, "<" * 20_000, "end")

    run_ranks(job, 1)
    page = report().read_text()
    assert len(page) < 7_000_000
    assert "of the log&#39;s 400 lines are left out" in page and "The middle of" in page
    assert '"0 \\u003c' in page and '"399 \\u003c' in page
