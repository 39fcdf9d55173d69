"""The charts of time and memory, and their comparison."""

import pytest
from browsing import chart, opened, overflows, plotted, report
from made_up_times import timed, with_memory


@pytest.mark.slow
def test_the_split_the_memory_and_the_comparison_are_drawn():
    before = timed(lambda step, rank: {"compute": 20, "data": 2}).load()
    made = timed(lambda step, rank: {"compute": 20, "data": 100 if step >= 100 else 2})
    after = with_memory(lambda place, rank: 8 * place * rank, made).load()
    with opened(report(after.path, "--against", before.path), width=390) as page:
        split = plotted(chart(page, "The split of time"))
        assert (split["data"][0], split["data"][-1], set(split["compute"])) == (2, 100, {20})
        memory = plotted(chart(page, "Memory over the steps"))
        assert (memory["rank 0"][-1], memory["rank 1"][-1]) == (1, pytest.approx(1.77, abs=0.01))
        assert plotted(chart(page, "Time and memory"))["data"] == [2, pytest.approx(51, abs=1)]
        assert not overflows(page)
