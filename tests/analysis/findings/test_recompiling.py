"""`recompiling`, and the healthy jobs that compile more than once."""

import pytest
from launching import told
from made_up import MadeUp
from made_up_times import timed

from distlog.analysis.findings import examine
from distlog.analysis.record import Record
from distlog.events.compiling import Compilation, CompileLimit
from distlog.events.job import Unavailable

NAME = "model.py:7 in forward"


def size(index, expected):
    return f"tensor 'x' size mismatch at index {index}. expected {expected}, actual 99"


def compiling(guards, ranks=(0, 1), ms=2000, step_ms=20, made=None):
    """`guards` has the guard that failed on those ranks, by step. The other ranks wait."""
    made = made or MadeUp()
    made.add(Compilation(name=NAME, number=0, duration_ms=ms), 0)
    for number, (step, guard) in enumerate(guards.items(), start=1):
        made.add(Compilation(name=NAME, number=number, duration_ms=ms, guard=guard), step, ranks)

    def spend(step, rank):
        part = "compile" if rank in ranks or not step else "communication"
        return {"compute": step_ms, part: ms * (step in guards or not step)}

    return timed(spend, steps=40, made=made).load()


def verdicts(run):
    return [(finding.severity, finding.code, finding.ranks) for finding in run.findings]


LENGTHS = {step: size(1, step) for step in (5, 10, 15, 20, 25)}


def test_each_new_length_compiles_again():
    run = compiling(LENGTHS)
    assert verdicts(run) == [("warning", "recompiling", [])] and run.findings[0].step == 5
    for words in (f"{NAME} 6 times", "has not reached its limit", "took 10.0 s", "index 1"):
        assert words in told(run.findings[0])
    assert "mark_dynamic" in run.findings[0].advice


def test_a_rank_that_compiles_alone_is_named_and_is_no_straggler():
    run = compiling(LENGTHS, ranks=[1])
    assert verdicts(run) == [("warning", "recompiling", [1])]
    assert "rank 1 alone" in run.findings[0].summary and "waited" in run.findings[0].summary


def test_a_function_that_is_compiled_anew_has_no_guard():
    [finding] = compiling(dict.fromkeys(LENGTHS)).findings
    assert "no guard" in finding.summary and "outside the loop" in finding.advice


def test_giving_up_is_a_warning_however_little_it_took():
    limit = CompileLimit(name=NAME, compiles=8, limit="recompile_limit", guard="self.layer == 7")
    [finding] = compiling({}, ms=1, made=MadeUp().add(limit, 0)).findings
    assert finding.severity == "warning" and "gave up at step 0" in finding.summary
    assert "self.layer == 7" in finding.summary


def test_a_backward_graph_counts_for_its_time_and_as_no_further_compile():
    def with_backward(steps):
        made = MadeUp()
        for number, step in enumerate(steps, start=1):
            late = Compilation(name=NAME, number=number, duration_ms=1000, is_deferred=True)
            made.add(late, step + 1)
        return compiling({step: LENGTHS[step] for step in steps}, made=made)

    assert "took 15.0 s" in with_backward(list(LENGTHS)).findings[0].summary
    assert verdicts(with_backward([5, 10, 15])) == []


HEALTHY = {
    "warm-up": {1: "self.cache is None", 2: "len(state) == 0"},
    "dynamic shapes": {1: size(1, 8), 9: size(0, 16)},
    "evaluation and short batches": {
        1: size(1, 8),
        9: size(0, 16),
        10: "GLOBAL_STATE changed: grad_mode",
        19: "2 <= x.size()[0]",
        20: "GLOBAL_STATE changed: grad_mode",
    },
}


@pytest.mark.parametrize("name", HEALTHY)
def test_a_few_further_graphs_are_no_fault(name):
    assert verdicts(compiling(HEALTHY[name])) == []


def test_compiles_that_take_little_of_the_time_are_no_fault():
    assert verdicts(compiling(LENGTHS, step_ms=10_000)) == []


def test_layers_that_share_a_function_are_its_warm_up():
    made = MadeUp()
    for number in range(1, 8):
        guard = f"self.layer == {number}"
        made.add(Compilation(name=NAME, number=number, duration_ms=2000, guard=guard), 0)
    assert verdicts(compiling({}, made=made)) == []


def test_one_compile_on_one_rank_is_a_note():
    run = compiling({9: size(0, 16)}, ranks=[1])
    assert verdicts(run) == [("note", "recompiling", [1])]
    assert "at step 9, rank 1 alone compiled" in run.findings[0].summary


def test_it_is_unknown_where_torch_lacks_a_hook():
    lack = Unavailable(hook="convert_frame._compile", reason="gone", integration="torch.compiling")
    checked = examine(Record(compiling({}, made=MadeUp().add(lack)).path)).checked
    assert [one.outcome for one in checked if one.code == "recompiling"] == ["unknown"]


def test_a_module_is_not_named_after_the_wrapper_that_torch_puts_around_it():
    name, site = "external_utils.py:67 in inner", "train.py:77 in main"
    limit = CompileLimit(name=name, compiles=8, limit="recompile_limit", site=site)
    text = told(compiling({}, made=MadeUp().add(limit, 8)).findings[0])
    assert "compiled a module 8 times" in text and site in text
