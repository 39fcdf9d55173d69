"""Finds a schedule or data that begin again after a resume, and a loss that jumps."""

import math
from typing import NamedTuple

from distlog.analysis.findings.finding import Finding
from distlog.analysis.findings.resumed.lost_state import bad_resume
from distlog.analysis.timing import checkpoints
from distlog.analysis.training.batches import BATCHES
from distlog.analysis.training.metrics import METRICS
from distlog.analysis.training.resumes import RATE_JUMP, Resume, State
from distlog.analysis.training.steps import first_step, last_step
from distlog.events.metrics import LOSS, RATE
from distlog.events.resuming import PlaceInData
from distlog.events.timing import SAVE

_FIRST_STEPS = 3  # so many are compared after the load, and all of them must show the fault
_SPARE_BATCHES = 2  # a pass that is this near its end has ended
_FETCHED_AHEAD = 4  # batches of the next pass, which a wrapper may hold at the end of an epoch
_MANY_PASSES = 10  # after so many, a part of one more does no harm
_RECENT_STEPS = 20  # whose losses are the range that a resumed job should go on in
_LOSS_JUMP, _LEAST_JUMP = 3, 0.25  # times the width of that range, and times its upper end
_RATE_CHANGES = 2  # so many must repeat those of the beginning, since one may do so by chance
_SAVE_SCHEDULER = "Save the scheduler's `state_dict()`, and load it after the scheduler is created."


def schedule(resume: Resume, saved: State) -> Finding | None:
    """Finds a schedule that began again. One that was changed on purpose has other rates."""
    has_ended = bool(saved.schedules) and all(0 < s.length <= s.position for s in saved.schedules)
    if resume.schedule_goes_on or has_ended:
        return None
    return _first_rates_again(resume, saved) or _scheduler_at_zero(resume, saved)


def _first_rates_again(resume: Resume, saved: State) -> Finding | None:
    for number, first in resume.now.first_rates.items():
        # The first update may still have the rate that was loaded with the optimizer.
        rates, at_save = first.rates[1:], saved.of_first_rank.rates.get(number)
        if not (rates and at_save) or math.isclose(rates[0], at_save, rel_tol=RATE_JUMP):
            continue
        beginnings = (one.get(number) for one in resume.earlier_beginnings())
        is_repeated = any(one and one.rates[1:] == rates for one in beginnings)
        if is_repeated and not _is_cyclic(saved, rates):
            how = "warms up again" if rates[-1] > rates[0] else "begins again"
            summary = f"the learning rate {how}: its schedule was not restored from the checkpoint."
            evidence = (
                f"The rate was {at_save:.3g} at the save, and is {rates[0]:.3g} at step"
                f" {resume.now.step + 1}. The first rates after the load repeat the first rates of"
                " the training."
            )
            return bad_resume(resume, summary, [evidence], _SAVE_SCHEDULER)
    return None


def _is_cyclic(saved: State, rates: list[float]) -> bool:
    """The job that saved came to these rates more than once by itself, as warm restarts do."""
    query = f"""SELECT name FROM (
            SELECT name, value, lead(value) OVER (PARTITION BY name ORDER BY place) AS next
            FROM metrics WHERE source = '{RATE}' AND attempt = {saved.attempt} AND rank = 0
        ) WHERE abs(value / '{rates[0]}'::DOUBLE - 1) < 1e-6
            AND abs(next / '{rates[1]}'::DOUBLE - 1) < 1e-6
        GROUP BY name HAVING count(*) > 1"""
    return any(saved.record.select(METRICS, query))


def _scheduler_at_zero(resume: Resume, saved: State) -> Finding | None:
    """Some schedulers go on from the optimizer's loaded rate, so that the rate does not jump."""
    earlier, now = saved.first_rates, resume.now.first_rates
    if any(earlier[number].base != now[number].base for number in earlier.keys() & now.keys()):
        return None  # the script has begun a new schedule, from another rate
    for before in saved.schedules:
        if before.position <= 1 or before._replace(position=0) not in resume.now.schedules:
            continue
        if before.length:
            matters = before.position < before.length
        elif before.period:
            matters = before.position % before.period > 1
        else:  # it may be another function on purpose, so only the rates can tell
            matters = _changes_as_at_first(resume.now, saved)
        if matters:
            summary = "the learning rate's schedule was not restored from the checkpoint."
            length = f" of {before.length:,}" if before.length else ""
            evidence = (
                f"{before.name} was at step {before.position:,}{length} at the save, and at 0 after"
                " the load."
            )
            return bad_resume(resume, summary, [evidence], _SAVE_SCHEDULER)
    return None


def _changes_as_at_first(now: State, saved: State) -> bool:
    """A scheduler that is stepped once an epoch shows its fresh start only after an epoch."""
    rates = _first_changes(now)
    is_repeated = len(rates) == _RATE_CHANGES and rates == _first_changes(saved)
    return is_repeated and not _is_cyclic(saved, rates)


def _first_changes(state: State) -> list[float]:
    query = f"""SELECT value FROM metrics
        WHERE name = 'lr' AND source = '{RATE}' AND attempt = {state.attempt} AND rank = 0
        ORDER BY place LIMIT {_RATE_CHANGES} OFFSET 1"""
    return [rate for (rate,) in state.record.select(METRICS, query)]


def _first_batches(state: State) -> list[int]:
    """Returns the fingerprints of rank 0's first batches, if they are enough to compare."""
    query = f"""SELECT arg_min(fingerprint, place) FROM batches
        WHERE attempt = {state.attempt} AND rank = 0
        AND step BETWEEN {state.step} AND {state.step + _FIRST_STEPS}
        GROUP BY step ORDER BY step LIMIT {_FIRST_STEPS}"""
    found = [fingerprint for (fingerprint,) in state.record.select(BATCHES, query)]
    return found if len(set(found)) == _FIRST_STEPS else []


def has_new_batches(resume: Resume, saved: State) -> bool:
    first, seen = _first_batches(resume.now), _seen_batches(saved)
    is_comparable = bool(first and seen) and saved.world_size == resume.now.world_size
    return is_comparable and seen.keys().isdisjoint(first)


def _seen_batches(saved: State) -> dict[int, list[int]]:
    """Returns the steps of each fingerprint of rank 0's, up to the save."""
    query = f"""SELECT fingerprint, list(DISTINCT step ORDER BY step) FROM batches
        WHERE attempt = {saved.attempt} AND rank = 0 AND step <= {saved.step}
        GROUP BY fingerprint"""
    return dict(saved.record.select(BATCHES, query))


def data(resume: Resume, saved: State) -> Finding | None:
    if not _repeats_data(resume, saved):
        return None
    evidence, step = [], _seen_batches(saved)[_first_batches(resume.now)[0]][-1]
    if place := saved.of_first_rank.data:
        length = f" of its {place.length:,}" if place.length else ""
        evidence = [f"At the save, the loader had delivered {place.batches:,}{length} batches."]
    summary = (
        "the data is read again: the first batches after the load were already trained on, from"
        f" step {step} on."
    )
    advice = (
        "Save and restore the position in the data, as torchdata's `StatefulDataLoader` does, or"
        " seed the data with the step."
    )
    return bad_resume(resume, summary, evidence, advice)


def doubt(resume: Resume, saved: State) -> str | None:
    if _repeats_data(resume, saved) is not None:
        return None
    return (
        "the first batches after the load are the ones that the training began with, which is right"
        " only if the checkpoint was saved at the end of an epoch"
    )


def _repeats_data(resume: Resume, saved: State) -> bool | None:
    """Returns None if a second epoch and a lost position in the data would look the same."""
    first, seen = _first_batches(resume.now), _seen_batches(saved)
    if not first or not all(fingerprint in seen for fingerprint in first):
        return False
    steps = seen[first[0]]
    if place := saved.of_first_rank.data:
        return _is_within_a_pass(place, steps, saved.step)
    # With no DataLoader, only a batch that comes twice shows that the data has epochs.
    has_epochs = any(len(of_batch) > 1 for of_batch in seen.values())
    if has_epochs or steps != min(seen.values()):
        return False
    if repeats := _repeats_an_epoch_later(resume, saved, seen):
        return not any(repeats)
    return True if _saves_within_the_data(saved) else None


def _repeats_an_epoch_later(resume: Resume, saved: State, seen: dict[int, list[int]]) -> list[bool]:
    """Supposes that the save ended the first epoch, and tests each later batch of both jobs."""
    begun = first_step(saved.record, saved.attempt)
    epoch = max(saved.step + 1 - begun, 1)
    sampled = {step for steps in seen.values() for step in steps}
    repeats = []
    for state, start in ((saved, begun), (resume.now, resume.now.step)):
        query = f"""SELECT step, fingerprint FROM batches
            WHERE attempt = {state.attempt} AND rank = 0 AND step >= {start + epoch}"""
        for step, fingerprint in state.record.select(BATCHES, query):
            if fingerprint in seen or begun + (step - start) % epoch in sampled:
                repeats.append(fingerprint in seen)
    return repeats


def _saves_within_the_data(saved: State) -> bool:
    """A job that saved earlier and trained on afterwards saves by steps, and not by epochs."""
    transfers = saved.record.derived(checkpoints.transfers)
    saves = (t for t in transfers if (t.attempt, t.op) == (saved.attempt, SAVE) and t.is_state)
    has_saved_before = any(0 < (save.step or 0) < saved.step for save in saves)
    return has_saved_before and (last_step(saved.record, saved.attempt) or 0) > saved.step


def _is_within_a_pass(place: PlaceInData, steps: list[int], saved_step: int) -> bool:
    """Says whether the batch of these steps began a pass, and the save came before an end."""
    # A model with no wrapper is first seen in its second step.
    began_a_pass = steps[0] <= 1 or any(step - place.first_step in (0, 1) for step in steps)
    is_at_end = place.length is not None and place.batches >= place.length - _SPARE_BATCHES
    ahead = min(_FETCHED_AHEAD, (place.length or math.inf) / 4)
    is_at_start = place.passes_before > 0 and place.batches <= ahead
    # A script may cut each of its passes short, or make one endless pass of all its epochs.
    period = math.gcd(*(step - steps[0] for step in steps))
    is_at_usual_end = period > 0 and (saved_step + 1 - place.first_step) % period == 0
    is_at_edge = is_at_end or is_at_start or is_at_usual_end
    return began_a_pass and not is_at_edge and place.passes_before < _MANY_PASSES


class Losses(NamedTuple):
    low: float  # this and the next are the range around the save
    high: float
    first: list[float]  # after the load

    @property
    def has_jumped(self) -> bool:
        margin = max(_LEAST_JUMP * abs(self.high), _LOSS_JUMP * (self.high - self.low))
        return min(self.first) - self.high > margin

    @property
    def text(self) -> str:
        return (
            f"The loss was between {self.low:.4g} and {self.high:.4g} around the save, and is"
            f" {self.first[0]:.4g} after the load."
        )


def losses(resume: Resume, saved: State) -> Losses | None:
    """Returns the losses around the save and after the load, if there are enough of both."""
    step = resume.now.step
    before = _losses(saved, saved.step - _RECENT_STEPS, saved.step + _FIRST_STEPS)
    first = [low for low, _ in _losses(resume.now, step, step + _FIRST_STEPS - 1)]
    if not before or len(first) < _FIRST_STEPS:
        return None
    return Losses(min(low for low, _ in before), max(high for _, high in before), first)


def _losses(state: State, start: int, end: int) -> list[tuple[float, float]]:
    """Returns the lowest and highest loss of each step or window, as means of the ranks."""
    query = f"""SELECT avg(min), avg(max) FROM metrics
        WHERE name = '{LOSS}' AND source = '{LOSS}' AND attempt = {state.attempt}
        AND isfinite(value) AND step >= {start} AND first_step <= {end}
        GROUP BY step ORDER BY step"""
    return list(state.record.select(METRICS, query))


def loss_jump(resume: Resume, found: Losses) -> Finding:
    advice = (
        "The compared weights and optimizer state were restored. Look for other state that is not"
        " saved, such as a vocabulary or the statistics of the inputs, and for changed data."
    )
    return bad_resume(resume, "the loss jumped at the resume.", [found.text], advice)
