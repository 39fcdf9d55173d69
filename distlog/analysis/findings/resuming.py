"""What a failed run's verdict says of checkpoints: what is left, and why one did not load."""

import re
from pathlib import Path

from distlog.analysis.failures import endings
from distlog.analysis.findings.finding import ERROR, OF_CHECKPOINTS, Finding
from distlog.analysis.plans import current_plan
from distlog.analysis.plans.diff import moves
from distlog.analysis.record import Record
from distlog.analysis.timing import checkpoints
from distlog.analysis.timing.checkpoints import Origin
from distlog.analysis.wording import count, listing
from distlog.interruptions import ignoring
from distlog.store.layout import RunError

_LOADING = re.compile(r" in \w*(load_\w*state_dict|set_\w*state_dict|_load_from_state_dict)\w*$")
_DCP_ERROR = "CheckpointException"


def add_checkpoints(record: Record, findings: list[Finding]) -> None:
    """To the first error of the attempt that ended the job."""
    outcome = record.derived(endings.by_attempt)[-1]
    attempt = outcome.attempt.number
    errors = [one for one in findings if one.severity == ERROR and one.attempt == attempt]
    has_failed = outcome.failed or outcome.stop_signal
    if has_failed and errors:
        told = _failed_load(record, outcome) or _what_is_left(record, outcome)
        errors[0].evidence = [*errors[0].evidence, *(f"{OF_CHECKPOINTS} {text}" for text in told)]


def _what_is_left(record: Record, outcome: endings.Outcome) -> list[str]:
    attempt = outcome.attempt.number
    states = [ending.state for ending in outcome.ranks.values() if ending.state]
    done = min((state.current_step or 0 for state in states), default=None)  # steps
    broken = [
        f"the save of {one.path} on rank {one.rank} did not finish."
        for saves in checkpoints.saves_by_step(record, attempt)[-1:]
        for one in [save for save in saves if not save.is_complete][:1]
    ]
    if saves := checkpoints.last_complete(record, attempt):
        paths = listing(dict.fromkeys(one.path for one in saves), most=3)
        step = saves[0].step
        when = "before the first step" if step is None else f"after step {step}"
        lost = None if done is None else max(done - (0 if step is None else step + 1), 0)
        since = "" if lost is None else f" That loses {count(lost, 'step')}."
        return [f"the last complete one is {paths}, saved {when}.{since}", *broken]
    origin = record.derived(checkpoints.origins).get(attempt)
    touched = {s.path for own in checkpoints.saves_by_step(record, attempt) for s in own}
    if origin and origin.path not in touched:
        since = "" if done is None else f" That loses {count(done, 'step')}."
        return [f"none was completed since it loaded {origin.text}.{since}", *broken]
    return [*broken, "no complete one is left from this attempt."] if broken else []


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
    return [f"it failed to load {origin.text}.", *_changes(record, origin)]


def _changes(record: Record, origin: Origin) -> list[str]:
    writer = None
    with ignoring(RunError, OSError):
        writer = Record(Path(origin.run_path), is_excerpt=True) if origin.run_path else None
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
            changed.append(f"data_parallel has other optimizer keys for {listing(rekeyed)}")
    text = (
        f"since that save, {listing(changed)}."
        if changed
        else "its world size and plan are the same."
    )
    return [f"{text} `distlog diff {origin.run} {record.path.name}` shows all that changed."]
