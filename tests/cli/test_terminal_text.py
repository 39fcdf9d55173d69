"""What the commands print is short, reads well, and can be copied."""

import string

from hypothesis import given
from hypothesis import strategies as st
from launching import cli, cli_json
from made_up import MadeUp
from made_up_metrics import with_metric
from made_up_times import timed

from distlog.analysis.wording import agreeing
from distlog.cli.columns import lay_out
from distlog.events.job import Integrations
from distlog.events.metrics import USER
from distlog.events.timing import SAVE, Checkpoint

PATH = "/checkpoints/llama-3-8b/" + "a_long_name_of_an_experiment/" * 3 + "step-1000.pt"
cells = st.lists(st.text(string.ascii_letters + "/._", min_size=1, max_size=120), max_size=4)


@given(st.lists(st.lists(cells.map(" ".join), min_size=4, max_size=4), min_size=1, max_size=3))
def test_no_word_of_a_table_is_broken_or_lost_and_only_a_cell_of_its_own_runs_past_the_edge(rows):
    _, lines = lay_out(["0", "1", "2", "3"], rows, 100)
    words = [word for line in lines for word in line.split() if not word.endswith(":")]
    assert sorted(words) == sorted(word for row in rows for cell in row for word in cell.split())
    for line in lines:
        assert len(line) <= 100 or any(line.split(": ")[-1] in row for row in rows)


def test_a_table_that_fits_is_aligned_and_a_long_list_of_ranks_wraps():
    assert lay_out(["name", "size"], [["名前", "1,024 B"], ["b", "-"]], 100) == (
        ["name     size"],
        ["名前  1,024 B", "b           -"],
    )
    ranks = ",".join(map(str, range(0, 200, 2)))
    _, lines = lay_out(["ranks"], [[ranks]], 40)
    assert max(map(len, lines)) <= 40 and "".join(lines) == ranks


def test_a_checkpoints_path_and_a_metrics_name_can_be_copied():
    made = timed(lambda *_: {"compute": 20}, steps=10)
    made.add(Checkpoint(number=0, op=SAVE, function="torch.save", path=PATH, is_state=True), 9)
    name = "eval/" + "validation_set_of_long_documents/" * 3 + "perplexity"
    path = with_metric(made, lambda step, rank: 1e9 + step, range(10), name, USER).load().path
    assert PATH in cli("perf", path).split()
    assert name in cli("diff", path, path).replace(",", " ").split()
    printed = cli("metrics", path)
    assert name in printed.splitlines() and "1,000,000,009" in printed


def test_show_counts_the_attached_integrations_and_names_the_others():
    attached = [f"torch.integration_{number}" for number in range(40)]
    made = MadeUp().add(Integrations(attached=attached, waiting=[], disabled=["torch.ddp"]))
    lines = [" ".join(line.split()) for line in cli("show", made.load().path).splitlines()]
    assert "attached 40 integrations; --json lists them" in lines
    assert "disabled torch.ddp" in lines
    assert len(cli_json("show", made.path)["integrations"]) == 41


def test_a_verb_agrees_with_the_number_of_ranks():
    assert agreeing([1, 1], "is", "are") == "rank 1 is"
    assert agreeing([0, 1], "is", "are") == "ranks 0-1 are"


def test_a_chart_spans_the_same_steps_as_its_table():
    path = with_metric(MadeUp(), lambda step, rank: step, range(100, 400)).load().path
    lines = [line.split() for line in cli("metrics", path).splitlines()]
    assert ["step", "100", "399"] in lines and any("100-399" in line for line in lines)


def test_the_parts_in_each_ranks_row_add_up_to_its_step():
    path = timed(lambda step, rank: {"compute": 20, "data": 5 + rank}, steps=50).load().path
    _, header, *rows = cli("perf", path).partition("Each rank's mean step")[2].splitlines()
    assert header.split() == ["rank", "all", "data", "compute"]
    assert " ".join(rows[1].split()) == "1 26 ms 6 ms 20 ms"
