"""Finds a schedule or data that begin again after a resume, and a loss that jumps."""

import collections
import math
from typing import NamedTuple

from distlog.analysis.findings.finding import Finding
from distlog.analysis.findings.resumed.lost_state import bad_resume
from distlog.analysis.training.batches import BATCHES
from distlog.analysis.training.metrics import METRICS
from distlog.analysis.training.resumes import Resume, State
from distlog.analysis.wording import count
from distlog.events.metrics import LOSS
from distlog.events.resuming import PlaceInData

_RATE_JUMP = 0.1  # of the higher rate; a schedule moves far less in a few updates
_FIRST_STEPS = 3  # so many are compared after the load, and all of them must show the fault
_SPARE_BATCHES = 2  # a pass that is this near its end has ended
_MANY_PASSES = 10  # after so many, a part of one more does no harm
_RECENT_STEPS = 20  # whose losses are the range that a resumed job should go on in
_LOSS_JUMP = 3  # times the width of that range
_SAVE_SCHEDULER = "Save the scheduler's `state_dict()`, and load it after the scheduler is made."


def schedule(resume: Resume, saved: State) -> Finding | None:
    """A schedule that was changed on purpose has other rates, or another length."""
    if resume.schedule_goes_on or any(
        0 < one.length <= one.position for one in saved.schedules if len(saved.schedules) == 1
    ):
        return None
    for number, first in resume.now.first_rates.items():
        # The first update may still have the rate that was loaded with the optimizer.
        rates, at_save = first.rates[1:], saved.of_first_rank.rates.get(number)
        if not (rates and at_save) or math.isclose(rates[0], at_save, rel_tol=_RATE_JUMP):
            continue
        beginnings = (one.get(number) for one in resume.earlier_beginnings())
        if any(one and one.rates[1:] == rates for one in beginnings):
            how = "warms up again" if rates[-1] > rates[0] else "begins again"
            summary = f"the learning rate {how}: its schedule did not carry on from the checkpoint."
            evidence = (
                f"It was {at_save:.3g} at the save, and is {rates[0]:.3g} at step"
                f" {resume.now.step + 1}. The first rates are those that the training began with."
            )
            return bad_resume(resume, summary, [evidence], _SAVE_SCHEDULER)
    for before in saved.schedules:
        if (
            1 < before.position < before.length
            and before._replace(position=0) in resume.now.schedules
        ):
            summary = "the learning rate's schedule begins again, and did not carry on from the checkpoint."
            evidence = (
                f"{before.name} stood at {before.position:,} of {before.length:,} at the save, and"
                " at 0 after the load."
            )
            return bad_resume(resume, summary, [evidence], _SAVE_SCHEDULER)
    return None


def first_batches(state: State) -> list[int]:
    """Returns the fingerprints of rank 0's first batches, if they are enough to compare."""
    query = f"""SELECT arg_min(fingerprint, place) FROM batches
        WHERE attempt = {state.attempt} AND rank = 0 AND step BETWEEN {state.step} AND {state.step + _FIRST_STEPS}
        GROUP BY step ORDER BY step"""
    found = [fingerprint for (fingerprint,) in state.record.select(BATCHES, query)]
    return found if len(set(found)) >= _FIRST_STEPS else []


def data(resume: Resume, saved: State) -> Finding | None:
    if not (first := first_batches(resume.now)):
        return None
    query = f"""SELECT DISTINCT fingerprint, step FROM batches
        WHERE attempt = {saved.attempt} AND rank = 0 AND step <= {saved.step}"""
    seen = collections.defaultdict(set)
    for fingerprint, step in saved.record.select(BATCHES, query):
        seen[fingerprint].add(step)
    began = min((min(steps) for steps in seen.values()), default=0)
    # A model with no wrapper is not seen in its first step, so the batches may be a step late.
    if not all(fingerprint in seen for fingerprint in first[:_FIRST_STEPS]):
        return None
    steps, place = sorted(seen[first[0]]), saved.of_first_rank.data
    is_repeating = sum(len(of_batch) > 1 for of_batch in seen.values()) > 0
    if place:
        is_from_start = any(step - place.first_step in (0, 1) for step in steps) or steps[0] <= 1
        is_period_over = len(steps) > 1 and saved.step + 1 - place.first_step == steps[1] - steps[0]
        is_again = is_from_start and not (_is_at_boundary(place) or is_period_over)
    else:
        is_again = steps[0] == began and not is_repeating
    if not is_again:
        return None
    summary = f"the data is read again: from step {resume.now.step} on, it trains on the batches of step {steps[-1]} on."
    evidence = []
    if place:
        length = f" of its {place.length:,}" if place.length else ""
        evidence = [
            f"At the save, the loader had delivered {count(place.batches, 'batch')}{length}.".replace(
                "batchs", "batches"
            )
        ]
    advice = (
        "Save the place in the data and go on from it, as torchdata's `StatefulDataLoader` does, or"
        " seed the data by the step."
    )
    return bad_resume(resume, summary, evidence, advice)


def _is_at_boundary(place: PlaceInData) -> bool:
    has_ended = place.length is not None and place.batches >= place.length - _SPARE_BATCHES
    return has_ended or place.passes_before >= _MANY_PASSES


class Losses(NamedTuple):
    low: float  # this and the next are the range around the save
    high: float
    first: list[float]  # after the load

    @property
    def has_jumped(self) -> bool:
        return min(self.first) - self.high > max(
            abs(self.high), _LOSS_JUMP * (self.high - self.low)
        )

    @property
    def text(self) -> str:
        return (
            f"The loss lay between {self.low:.4g} and {self.high:.4g} around the save, and is"
            f" {self.first[0]:.4g} after the load."
        )


def losses(resume: Resume, saved: State) -> Losses | None:
    """The job that saved may have gone on, and then its next steps count too."""
    step = resume.now.step
    before = _losses(saved, saved.step - _RECENT_STEPS, saved.step + _FIRST_STEPS)
    first = [low for low, _ in _losses(resume.now, step, step + _FIRST_STEPS - 1)]
    if not before or len(first) < _FIRST_STEPS:
        return None
    return Losses(min(low for low, _ in before), max(high for _, high in before), first)


def _losses(state: State, first_step: int, last_step: int) -> list[tuple[float, float]]:
    """Returns the lowest and highest loss of each step or window, as means of the ranks."""
    query = f"""SELECT avg(min), avg(max) FROM metrics
        WHERE name = '{LOSS}' AND source = '{LOSS}' AND attempt = {state.attempt} AND isfinite(value)
        AND step >= {first_step} AND first_step <= {last_step} GROUP BY step ORDER BY step"""
    return list(state.record.select(METRICS, query))


def loss_jump(resume: Resume, found: Losses) -> Finding:
    advice = (
        "The compared weights and optimizer's state did carry on. Look for other state that is not"
        " saved, such as a vocabulary or the statistics of the inputs, and for changed data."
    )
    return bad_resume(resume, "the loss jumped at the resume.", [found.text], advice)
