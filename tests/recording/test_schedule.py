"""Which steps are sampled and timed."""

import pytest

from distlog.recording import schedule


def test_each_sampled_step_is_compared():
    assert all(map(schedule.is_compared, filter(schedule.is_sampled, range(5000))))


def test_the_compared_and_the_measured_steps():
    powers = (32, 64, 128, 256, 512, 1024)
    doublings = [power + power // 4 * quarter for power in powers for quarter in range(4)]
    compared = [*range(32), *doublings, *range(2048, 5000, 512)]
    assert list(filter(schedule.is_compared, range(5000))) == compared
    measured = [0, 1, 2, 4, 8, 16, 24, *compared[32:]]
    assert list(filter(schedule.is_measured, range(5000))) == measured


def test_no_quick_step_is_timed_before_the_next_burst():
    timed = [count for count in range(2000) if schedule.is_timed(count, 4, 0, 0)]
    for count in set(range(1, 1500)).difference(timed):
        assert schedule.next_burst(count) == next(later for later in timed if later > count)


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
