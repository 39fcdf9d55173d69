"""Condensing loses no value, and never hides one that is not finite."""

import itertools
import math

from hypothesis import given
from hypothesis import strategies as st

from distlog.events.metrics import Point
from distlog.recording import windows


@given(st.lists(st.lists(st.floats(width=32), min_size=1, max_size=90), min_size=1, max_size=4))
def test_every_value_is_counted_and_each_change_of_finiteness_is_exact(batches):
    condenser, steps = windows.Condenser("a", "user"), itertools.count()
    start = [Point(-1 - step, 1, 0.0) for step in range(windows.WHOLE_STEPS + 1)]
    condenser.condense(start, closing=True)
    was_finite, given, stored = True, 0, 0
    for batch in batches:
        points = [Point(next(steps), 1, value) for value in batch]
        part, _ = condenser.condense(points, closing=len(batch) % 3 == 0)
        assert part.serial == len(start) + stored
        given += len(batch)
        stored += len(part.points) + sum(window.values for window in part.windows)
        assert stored + (condenser.open.values if condenser.open else 0) == given
        for point in points:
            assert math.isfinite(point.value) == was_finite or point in part.points
            was_finite = math.isfinite(point.value)
