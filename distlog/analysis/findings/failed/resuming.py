"""Adds to a failure which checkpoint to resume from, or why a checkpoint did not load."""

import contextlib
import re
from pathlib import Path

from distlog.analysis.failures import endings
from distlog.analysis.findings.failed.spoilt_saves import Harm
from distlog.analysis.findings.finding import ERROR, OF_CHECKPOINTS, Finding
from distlog.analysis.plans import current_plan
from distlog.analysis.plans.diff import moves
from distlog.analysis.record import Record
from distlog.analysis.timing import checkpoints
from distlog.analysis.timing.checkpoints import Origin
from distlog.analysis.timing.remains import CHANGED, GONE, THERE, UNSEEN, Remains, remains
from distlog.analysis.training.steps import first_step
from distlog.analysis.wording import count, listing
from distlog.events.timing import WEIGHTS
from distlog.merge.excerpt import Extent
from distlog.store.layout import RunError

_LOADING = re.compile(r" in \w*(load_\w*state_dict|set_\w*state_dict|_load_from_state_dict)\w*$")
_DCP_ERROR = "CheckpointException"
_SHOWN_PATHS = 3


def add_checkpoints(record: Record, findings: list[Finding]) -> None:
    """Adds what is known of checkpoints to the first error of the job's last attempt."""
    outcome = record.derived(endings.by_attempt)[-1]
    attempt = outcome.attempt.number
    errors = [one for one in findings if one.severity == ERROR and one.attempt == attempt]
    harm = Harm(record, attempt, findings)
    if errors and (outcome.failed or outcome.stop_signal or harm.is_known):
        told = _failed_load(record, outcome) or _what_is_left(record, outcome, harm)
        errors[0].evidence = [*errors[0].evidence, *(f"{OF_CHECKPOINTS} {text}" for text in told)]


def _what_is_left(record: Record, outcome: endings.Outcome, harm: Harm) -> list[str]:
    attempt = outcome.attempt.number
    states = [ending.state for ending in outcome.ranks.values() if ending.state]
    done = min((state.current_step or 0 for state in states), default=None)  # steps
    found = remains(record, attempt, harm.to_save)
    newest = next((one for one in found if one.is_complete), None)
    if newest and (fault := harm.to_save(newest.saved.step)):
        spoilt = f"{_names(newest, newest.left)} {fault}, so do not resume from it."
        if found[-1].is_complete and not harm.to_save(found[-1].saved.step):
            return [_describe(found[-1], done, "healthy one"), spoilt]
        return ["no healthy one is left from this attempt.", spoilt]
    if found and found[-1].is_complete:
        *newer, last = found
        return [_describe(last, done), *filter(None, map(_fault, [last, *newer[:1]]))]
    faults = [fault for fault in map(_fault, found[:1]) if fault]
    if partial := next((one for one in found if one.has_weights), None):
        weights = f"{_names(partial, partial.left)}, saved {_when(partial)}"
        return [*faults, f"no complete one is left, but the weights were written to {weights}."]
    origin = record.derived(checkpoints.origins).get(attempt)
    touched = {save.path for one in found for save in one.saved.saves}
    if origin and origin.path not in touched:
        made = max((done or 0) - first_step(record, attempt), 0)
        since = "" if done is None else f" Resuming from it loses {count(made, 'step')}."
        none = "no complete one is left" if found else "no save was completed"
        return [f"{none} since the job loaded {origin.text}.{since}", *faults]
    if not any(save.may_hold_weights for one in found for save in one.saved.saves):
        # The job may write its weights in a way that no hook sees.
        return ["no save of this attempt was seen to hold the weights."] if found else []
    return [*faults, "no complete one is left from this attempt."]


def _describe(last: Remains, steps_done: int | None, what: str = "complete one") -> str:
    holds_weights = any(save.holds == WEIGHTS for save in last.left)
    what = what if holds_weights else "finished save"
    text = f"the last {what} is {_names(last, last.left)}, saved {_when(last)}."
    if steps_done is not None:
        steps_kept = 0 if last.saved.step is None else last.saved.step + 1
        text += f" Resuming from it loses {count(max(steps_done - steps_kept, 0), 'step')}."
    if not holds_weights:
        text += " Whether it holds the weights was not recorded."
    if last.saves(UNSEEN):
        unseen = "Some of it" if last.saves(THERE) else "It"
        text += f" {unseen} cannot be reached from this machine, so it may no longer exist."
    return text


def _fault(one: Remains) -> str | None:
    """Says why a step's saves, or some of them, cannot be used."""
    for save in one.saved.saves:
        if not save.is_complete:
            return f"the save of {save.path} on rank {save.rank} did not finish."
    left = {save.path for save in one.left}
    for state, words in ((GONE, "is no longer there"), (CHANGED, "has been overwritten")):
        for save in one.saves(state):
            if save.path not in left:
                return f"{save.path}, saved {_when(one)}, {words}."
    if one.saved.was_completed:
        return None
    names = _names(one, one.left)
    if not any(save.may_hold_weights for save in one.left):
        return f"no weights were seen to be saved with {names}."
    return f"{names} is incomplete: the job ended before all of its parts were saved."


def _names(one: Remains, saves: list[checkpoints.Transfer]) -> str:
    return listing(one.saved.names(saves), most=_SHOWN_PATHS)


def _when(one: Remains) -> str:
    return "before the first step" if one.saved.step is None else f"after step {one.saved.step}"


def _failed_load(record: Record, outcome: endings.Outcome) -> list[str]:
    attempt = outcome.attempt.number
    failures = [ending.failure.data for ending in outcome.ranks.values() if ending.failure]
    loads = [t for t in record.derived(checkpoints.transfers) if t.attempt == attempt and t.error]
    origin = record.derived(checkpoints.origins).get(attempt)
    failed_in_load = any(
        failure.type.endswith(_DCP_ERROR)
        or any(map(_LOADING.search, failure.stack))
        or (failure.state.step is None and any(failure.type == load.error for load in loads))
        for failure in failures
    )
    is_before_training = any(not failure.state.step for failure in failures)
    if not (origin and failed_in_load and is_before_training):
        return []
    return [f"the job failed to load {origin.text}.", *_changes(record, origin)]


def _changes(record: Record, origin: Origin) -> list[str]:
    writer = None
    with contextlib.suppress(RunError, OSError):
        writer = Record(Path(origin.run_path), Extent.ENDS) if origin.run_path else None
    then = writer and next(
        (a for a in writer.manifest.attempts if a.number == origin.attempt), None
    )
    if not (writer and then):
        return []
    changed, size = [], record.manifest.attempts[-1].world_size
    if then.world_size != size:
        changed.append(f"the world size was {then.world_size} and is now {size}")
    old, new = current_plan(writer), current_plan(record)
    if old and new and (moved := moves(old.plan, new.plan)):
        changed.append(f"the sharding plan differs for {listing(move.name for move in moved)}")
        if rekeyed := [move.name for move in moved if move.changes_optimizer_keys]:
            changed.append(
                "a move to or from data_parallel renamed the optimizer's state of"
                f" {listing(rekeyed)}"
            )
    text = (
        f"since that save, {listing(changed)}."
        if changed
        else "the world size and the plan have not changed since the save."
    )
    return [f"{text} `distlog diff {origin.run} {record.path.name}` shows all that changed."]
