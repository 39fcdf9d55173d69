"""Divides a rank's windows as its GPU's compute stream spent their timed steps."""

import bisect

from distlog.events.timing import (
    CHECKPOINT,
    COMMUNICATION,
    DATA,
    EVALUATION,
    IN_A_STEP,
    OTHER,
    PARTS,
    DeviceStep,
    TimeWindow,
)

_STALL = 1.25  # steps that take this many times as long as the timed ones held a stall


class DeviceClock:
    def __init__(self, windows: list[TimeWindow]) -> None:
        timed = [one for window in windows for one in window.device_steps]
        self.timed = sorted(one for one in timed if len(one.spent_ms) == len(PARTS))
        self._ahead_ms = 0.0  # the host has enqueued this much work that it has yet to wait for

    def divide(self, steps: range, host_ms: list[float]) -> tuple[list[float], list[float]]:
        """Returns the parts of the next window, and its steps' lengths if they were all timed."""
        spent, stepping_ms = host_ms.copy(), sum(host_ms[part] for part in IN_A_STEP)
        begin, end = (
            bisect.bisect_left(self.timed, step, key=lambda one: one.step)
            for step in (steps.start, steps.stop)
        )
        is_whole = end - begin == len(steps)
        timed = self.timed[begin:end] or [self._nearest(begin, stepping_ms / len(steps))]
        for part in IN_A_STEP:
            spent[part] = sum(one.spent_ms[part] for one in timed) * len(steps) / len(timed)
        device_ms = sum(spent[part] for part in IN_A_STEP)
        if device_ms <= 0:
            return host_ms, []
        least_ms = device_ms if is_whole else min(device_ms, stepping_ms)
        true_ms = max(stepping_ms - self._ahead_ms, least_ms)
        self._ahead_ms += true_ms - stepping_ms
        if true_ms > _STALL * device_ms:
            _add_stall(spent, host_ms, true_ms - device_ms)
        else:
            for part in IN_A_STEP:
                spent[part] *= true_ms / device_ms
        for pause in (EVALUATION, CHECKPOINT):  # it begins with a wait for the steps before it
            waited_ms = min(self._ahead_ms, spent[pause])
            spent[pause] -= waited_ms
            self._ahead_ms -= waited_ms
        return spent, [round(sum(one.spent_ms), 3) for one in timed] if is_whole else []

    def _nearest(self, place: int, step_ms: float) -> DeviceStep:
        """Returns the timed step before or after a window, whichever is nearer in length."""
        neighbours = self.timed[max(place - 1, 0) : place + 1]
        return min(neighbours, key=lambda one: abs(sum(one.spent_ms) - step_ms))


def _add_stall(spent: list[float], host_ms: list[float], stalled_ms: float) -> None:
    """The GPU is not known to have worked in a stall, so only the host can say what that was."""
    for part in (DATA, COMMUNICATION):
        seen_ms = min(max(host_ms[part] - spent[part], 0), stalled_ms)
        spent[part] += seen_ms
        stalled_ms -= seen_ms
    spent[OTHER] += stalled_ms
