"""Which steps are sampled and timed."""

import pytest

from distlog.recording import schedule


def test_each_sampled_step_is_compared():
    assert all(map(schedule.is_compared, filter(schedule.is_sampled, range(5000))))


@pytest.mark.parametrize(
    ("seconds", "gpu_calls", "timed"),
    [
        (0.1, 0, 16),
        (0.1, 100, 16),
        (0.5, 0, 1024),
        (0.5, 20, 1024),
        (0.5, 100, 128),
        (3, 100, 1024),
    ],
)
def test_slow_steps_are_all_timed_unless_they_have_many_collectives(seconds, gpu_calls, timed):
    counts = range(1024, 2048)
    assert sum(schedule.is_timed(count, 4, seconds, gpu_calls) for count in counts) == timed
