"""Reading charts and the log of made-up runs, in one real browser."""

import contextlib
import math

import pytest
from browsing import chart, chromium, opened, overflows, plotted, report
from made_up import MadeUp
from made_up_metrics import with_metric
from made_up_times import timed
from playwright.sync_api import expect

from distlog.events.job import Log
from distlog.events.metrics import USER

pytestmark = pytest.mark.slow
TWO_FRAMES = "new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))"


@pytest.fixture(scope="module")
def tab():
    with chromium() as started:
        yield started


def loss(step, rank):
    """It falls from 1,000 and then zigzags around 2 on rank 0, and around 4 on rank 1."""
    if (step, rank) == (90, 1):
        return math.nan
    return 1000 if step == 0 else 2 + 2 * rank + (-1) ** step / 2


def axis_range(card, axis):
    return card.locator("div.plot").evaluate(f"plot => plot.layout.{axis}.range")


def place_of(card, step):
    card.scroll_into_view_if_needed()
    area, (low, high) = card.locator(".nsewdrag").bounding_box(), axis_range(card, "xaxis")
    return area["x"] + area["width"] * (step - low) / (high - low), area["y"] + area["height"] / 2


def say(made, message, step, ranks=None):
    return made.add(Log(level="INFO", message=message, source="stdout"), step, ranks)


def test_the_loss_can_be_read_by_rank_smoothed_zoomed_and_beside_another_runs(tab):
    other = with_metric(MadeUp(), lambda step, rank: 3.25, range(120)).load()
    run = with_metric(MadeUp(), loss).load()
    with opened(tab, report(run.path, "--against", other.path)) as page:
        card = chart(page, "Loss")
        names = ["mean", "other run", "rank 0", "rank 1"]
        expect(card.locator(".legend button")).to_have_text(names)
        assert [plotted(card)[name][2] for name in names] == [3.5, 3.25, 2.5, 4.5]

        label, area = (card.locator(s).bounding_box() for s in (".annotation", ".nsewdrag"))
        expect(card.locator(".annotation")).to_have_text("non_finite")
        assert label["y"] + label["height"] <= area["y"] + 1

        page.mouse.move(*place_of(card, 90))
        read = card.locator(".readout > *")
        expect(read).to_have_text(
            ["step 90", "mean NaN", "other run 3.25", "rank 0 2.5", "rank 1 NaN"]
        )
        card.locator("div.plot").press("ArrowRight")
        expect(read).to_contain_text(["step 91", "mean 2.5 (1.5 to 3.5)", "rank 1 3.5"])

        expect(card.get_by_label("Log scale")).to_be_checked()
        assert axis_range(card, "yaxis") == pytest.approx([0, 3.17], abs=0.02)
        card.get_by_label("Log scale").uncheck()
        assert axis_range(card, "yaxis")[1] > 1000
        start, end = place_of(card, 20), place_of(card, 60)
        page.mouse.move(*start)
        page.mouse.down()
        page.mouse.move(*end, steps=2)
        page.mouse.up()
        expect(card.get_by_label("Zoom")).to_have_value("20-60")
        assert axis_range(card, "yaxis") == pytest.approx([1.5, 4.5], abs=0.2)

        card.get_by_label("Smoothing").fill("0.5")
        smooth = plotted(card)
        assert smooth["rank 0"][:2] == [1000, pytest.approx((500 + 1.5) / 1.5)]
        assert smooth["mean"][80] == pytest.approx(3 + 1 / 6)
        assert smooth["mean, unsmoothed"][80] == 3.5
        assert smooth["rank 1"][90] is None and 3 < smooth["rank 1"][91] < 5

        card.get_by_label("Lines of ranks").fill("1,7")
        expect(card.locator(".problem")).to_contain_text("`distlog metrics --rank N`")
        card.get_by_role("button", name="other run").press("Enter")
        assert plotted(card).keys() & set(names) == {"mean", "rank 1"}

        card.get_by_label("Zoom").fill("30-33")
        expect(card.locator(".xtick")).to_have_text(["30", "31", "32", "33"])
        # Plotly takes two clicks for a double click only if its clock finds them close together.
        page.evaluate("() => { const now = Date.now(); Date.prototype.getTime = () => now; }")
        card.locator(".nsewdrag").dblclick(force=True, position={"x": 50, "y": 50})
        expect(card.get_by_label("Zoom")).to_have_value("")


def test_a_short_job_has_each_step_once_on_its_axes_and_a_counter_keeps_its_digits(tab):
    made = timed(lambda step, rank: {"compute": 20}, steps=5)
    with_metric(made, lambda step, rank: 1e9 + step, range(4), "tokens", USER)
    with opened(tab, report(made.load().path)) as page:
        expect(chart(page, "Metrics").locator(".xtick")).to_have_text(["0", "1", "2", "3"])
        ticks = chart(page, "The split of time").locator(".xtick").all_text_contents()
        assert len(set(ticks)) == len(ticks) > 2
        chart(page, "Metrics").locator("div.plot").press("End")
        expect(page.locator(".readout:visible > *")).to_have_text(
            ["step 3", "tokens 1,000,000,003"]
        )


@contextlib.contextmanager
def touch_screen(tab):
    session = tab.context.new_cdp_session(tab)
    session.send("Emulation.setTouchEmulationEnabled", {"enabled": True})
    yield session
    session.detach()


def test_on_a_phone_a_swipe_on_a_chart_scrolls_and_no_word_breaks_in_a_table(tab):
    other = timed(lambda step, rank: {"compute": 20, "communication": 2}, steps=20).load()
    made = timed(lambda step, rank: {"compute": 20, "communication": 9}, steps=20)
    with_metric(made, lambda step, rank: 1 / (1 + step), range(20), "eval/cross_entropy_mean", USER)
    file = report(made.load().path, "--against", other.path)
    with touch_screen(tab) as screen, opened(tab, file, width=390) as page:
        broken = """cells => cells.flatMap(cell => {
            const node = document.createTreeWalker(cell, NodeFilter.SHOW_TEXT).nextNode();
            return [...node?.data.matchAll(/\\w+/g) ?? []].filter(word => {
                const range = new Range();
                range.setStart(node, word.index);
                range.setEnd(node, word.index + word[0].length);
                return range.getClientRects().length > 1;
            }).map(String);
        })"""
        page.locator("details").evaluate_all("all => all.forEach(one => one.open = true)")
        expect(page.locator("td", has_text="cross_entropy_mean")).to_be_visible()
        assert page.locator("td, th").evaluate_all(broken) == []
        assert not overflows(page)
        for title in ("Metrics", "The split of time"):
            (x, y), before = place_of(chart(page, title), 10), page.evaluate("scrollY")
            page.evaluate(TWO_FRAMES)  # a swipe starts from the place that was last drawn
            for kind, moved in [("touchStart", 0), ("touchMove", 60), ("touchMove", 120)]:
                touch = {"type": kind, "touchPoints": [{"x": x, "y": y + moved}]}
                screen.send("Input.dispatchTouchEvent", touch)
            # Cancelling drops the moves that the browser has not yet turned into scrolling.
            page.wait_for_function("before => scrollY < before", arg=before)
            screen.send("Input.dispatchTouchEvent", {"type": "touchCancel", "touchPoints": []})


def test_the_log_goes_to_a_step_and_back_returns_to_the_search_and_the_pager_is_near(tab):
    made = MadeUp()
    for step in range(0, 1000, 2):
        say(made, f"batch {step} done", step, [0])
    with opened(tab, report(made.load().path)) as page:
        sought, status = page.locator(".sought .text"), page.get_by_role("status")
        page.get_by_label("Go to step").fill("700")
        expect(sought).to_have_text("batch 700 done")
        expect(sought).to_be_in_viewport()
        page.get_by_label("Go to step").fill("5000")
        expect(page.locator(".landing")).to_contain_text("The nearest is of step 998.")
        page.get_by_label("Go to step").fill("")

        page.get_by_label("Search").fill("batch")
        page.get_by_label("Go to step").focus()
        for _ in range(3):
            page.keyboard.press("Tab")
        page.keyboard.press("Enter")
        expect(status).to_have_text("201–400 of 500 matching lines")  # noqa: RUF001
        for key in ("Tab", "Tab", "Tab", "ArrowDown", "Enter"):
            page.keyboard.press(key)
        expect(sought).to_have_text("batch 402 done")
        expect(page.get_by_label("Search")).to_have_value("")

        page.go_back()
        expect(page.get_by_label("Search")).to_have_value("batch")
        expect(page.locator(".line .text").first).to_have_text("batch 400 done")
        expect(page.locator(".line button[tabindex='0']")).to_have_count(1)
        page.go_forward()
        expect(sought).to_have_text("batch 402 done")


def test_the_link_from_a_rank_that_logged_nothing_leads_to_the_others_at_its_step(tab):
    made = MadeUp()
    for step in range(6):
        say(made, f"batch {step} done", step, [0])
    with_metric(made, lambda step, rank: math.nan if step + rank > 3 else 1, range(6))
    with opened(tab, report(made.load().path)) as page:
        page.get_by_role("link", name="Read the log of rank 1").click()
        expect(page.locator(".landing")).to_contain_text("The log has no line of rank 1.")
        expect(page.locator(".sought .text")).to_have_text("batch 3 done")
        expect(page.locator(".sought")).to_be_in_viewport()
