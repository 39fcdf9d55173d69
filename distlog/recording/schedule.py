"""Picks the steps at which costly observations are made. `count` steps came before this one."""

_SHORTEST_GAP_STEPS, _LONGEST_GAP_STEPS = 8, 512  # between compared steps, after the early ones
_EARLY_STEPS = 32  # a short job has these and no others
_OFTEN_CHECKED_STEPS = 256
_BURST_STEPS = 8  # steps in a row, since gradients may be reduced in only some
_STEPS_OF_A_WINDOW = 4
SLOW_STEP_SECONDS = 0.2  # timing each of these costs nothing to speak of
# Unless it has many collectives on a GPU: timing one takes the host up to 1% of this many seconds.
_SECONDS_A_CALL = 0.02
_SLOW_GAP_STEPS = 64  # between two bursts of such steps
_SPOT_CHECK_SECONDS = 20.0  # with a round of live checks, parted replicas are told within a minute


def is_sampled(count: int) -> bool:
    """The first ten steps are sampled, then the powers of two, then every 512th.

    Each of them is also compared.
    """
    return count < 10 or count % _LONGEST_GAP_STEPS == 0 or count & (count - 1) == 0


def is_compared(count: int) -> bool:
    """Ranks are compared at the early steps, then four times to a doubling, then every 512th."""
    if count < _EARLY_STEPS:
        return True
    if count % _SHORTEST_GAP_STEPS:  # most steps, which need no more arithmetic
        return False
    return count % min(1 << (count.bit_length() - 3), _LONGEST_GAP_STEPS) == 0


def is_measured(count: int) -> bool:
    """Updates are measured at the powers of two, and at the compared counts that 8 divides."""
    return count in (1, 2, 4) if count % 8 else is_compared(count)


def spot_check_gap(step_seconds: float) -> int:
    """Returns a power of two, so that ranks whose clocks disagree still share most of the steps."""
    steps = int(_SPOT_CHECK_SECONDS / max(step_seconds, _SPOT_CHECK_SECONDS / _LONGEST_GAP_STEPS))
    return 1 << max(steps.bit_length() - 1, 0)


def is_checked(count: int, number: int) -> bool:
    """The loss is one number, so it is checked at every 4th step, and later at every 16th."""
    return number % (4 if count < _OFTEN_CHECKED_STEPS else 16) == 0


def next_burst(count: int) -> int:
    """After a step that is not timed, this is the next count that is timed in any case."""
    return count - count % _LONGEST_GAP_STEPS + _LONGEST_GAP_STEPS


def is_timed(count: int, steps_in_window: int, last_step_seconds: float, gpu_calls: int) -> bool:
    """A timed step's waits are kept, and on a GPU it is divided by CUDA events."""
    if not count:  # the first step also builds communicators, so its waits mean nothing
        return False
    on_every_rank = count <= _EARLY_STEPS or count % _LONGEST_GAP_STEPS < _BURST_STEPS
    if on_every_rank or steps_in_window < _STEPS_OF_A_WINDOW:
        return True
    if last_step_seconds <= SLOW_STEP_SECONDS:
        return False
    is_cheap = gpu_calls * _SECONDS_A_CALL < last_step_seconds
    return is_cheap or count % _SLOW_GAP_STEPS < _BURST_STEPS
