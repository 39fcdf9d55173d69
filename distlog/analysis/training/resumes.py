"""Compares each attempt that loaded a checkpoint with the attempt that saved it."""

import contextlib
import math
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

from distlog.analysis.record import Record
from distlog.analysis.timing import checkpoints
from distlog.analysis.timing.checkpoints import Origin
from distlog.analysis.training.fingerprints import (
    BF16_ROUNDING,
    Figures,
    StateComparison,
    Tensors,
    compare,
    gathered,
)
from distlog.events.resuming import (
    AFTER_LOAD,
    AFTER_SAVE,
    FirstRates,
    LoadedTensors,
    Schedule,
    TrainingState,
)
from distlog.events.timing import LOAD, SAVE
from distlog.merge.excerpt import Extent
from distlog.merge.merged import takes_long
from distlog.merge.spools import Spools
from distlog.store.layout import RunError

_MOST_EARLIER_RUNS = 8  # that are opened to find how the training began
_ARGUMENTS_OF_A_PATH = 2  # as in `--resume PATH`
RATE_JUMP = 0.1  # of the higher rate; a schedule moves far less in a few updates


class State:
    """The state of the training on all ranks, at a save or at the first step after a load."""

    def __init__(self, record: Record, attempt: int, op: str, step: int | None = None) -> None:
        self.record, self.attempt = record, attempt
        where = f"attempt = {attempt} AND (data ->> 'op') = '{op}'"
        where += "" if step is None else f" AND step = {step}"
        events = []
        if TrainingState.kind in record.kinds:
            events = list(record.rows_of(TrainingState.kind).typed(TrainingState, where=where))
        # A script may load again after a first step that only sets up its optimizer.
        self.step = max((event.step or 0 for event in events), default=0)
        self.events = [event for event in events if (event.step or 0) == self.step]

    @cached_property
    def weights(self) -> Tensors:
        return gathered((event.data.weights, event.ranks) for event in self.events)

    @cached_property
    def buffers(self) -> Tensors:
        return gathered((event.data.buffers, event.ranks) for event in self.events)

    @cached_property
    def moments(self) -> Tensors:
        return gathered((event.data.moments, event.ranks) for event in self.events)

    @cached_property
    def copies(self) -> Tensors:
        return gathered((event.data.copies, event.ranks) for event in self.events)

    @property
    def with_moments(self) -> set[str]:
        return {weight_of(name) for (name, _), tensor in self.moments.items() if tensor.figures}

    @property
    def optimized(self) -> set[str]:
        """The sampled weights that are trainable and in an optimizer."""
        without = {name for event in self.events for name in event.data.without_moments}
        return without | {weight_of(name) for name, _ in self.moments}

    @property
    def of_first_rank(self) -> TrainingState:
        return min(self.events, key=lambda event: min(event.ranks, default=0)).data

    @property
    def schedules(self) -> list[Schedule]:
        return self.of_first_rank.schedules

    @property
    def first_rates(self) -> dict[int, FirstRates]:
        return _first_rates(self.record, self.attempt)

    @property
    def world_size(self) -> int:
        return self.record.manifest.attempt(self.attempt).world_size

    @property
    def is_finite(self) -> bool:
        of_weights = (one for event in self.events for one in event.data.weights)
        return all(math.isfinite(one.sum) for one in of_weights)


def weight_of(moment: str) -> str:
    return moment.rpartition(":")[0]


def _first_rates(record: Record, attempt: int) -> dict[int, FirstRates]:
    return {event.data.optimizer: event.data for event in record.typed(FirstRates, attempt)}


class Resume:
    """An attempt has loaded a checkpoint, and then trained. It may be no more than fine-tuning."""

    def __init__(self, now: State, origin: Origin) -> None:
        self.now, self.origin = now, origin
        self.loads = now.record.typed(LoadedTensors, now.attempt)

    @cached_property
    def saved(self) -> State | None:
        origin, writer = self.origin, _writer(self.now.record, self.origin)
        if not writer or origin.attempt is None or origin.step is None:
            return None
        state = State(writer, origin.attempt, SAVE, origin.step)
        return state if state.events else None

    @cached_property
    def loaded(self) -> dict[Figures, str]:
        """The key under which the files hold each tensor's figures."""
        found: dict[Figures, str] = {}
        for path in dict.fromkeys(event.data.path for event in self.loads):
            of_file = ((e.data.tensors, e.ranks) for e in self.loads if e.data.path == path)
            for (key, _), tensor in gathered(of_file).items():
                found |= dict.fromkeys(tensor.figures, key)
        return found

    @property
    def knows_all_loaded(self) -> bool:
        return bool(self.loaded) and not any(event.data.is_cut for event in self.loads)

    @cached_property
    def weights(self) -> StateComparison:
        return compare(self.saved.weights if self.saved else {}, self.now.weights, set(self.loaded))

    @cached_property
    def buffers(self) -> StateComparison:
        return compare(self.saved.buffers if self.saved else {}, self.now.buffers, set(self.loaded))

    @cached_property
    def moments(self) -> StateComparison:
        """A script may save its moments with fewer bits, to make the checkpoint smaller."""
        saved = self.saved.moments if self.saved else {}
        return compare(saved, self.now.moments, set(), BF16_ROUNDING)

    @cached_property
    def after_save(self) -> Tensors:
        """Some weights at the update after the save, if the job that saved got that far."""
        if not (saved := self.saved):
            return {}
        return State(saved.record, saved.attempt, AFTER_SAVE, saved.step).weights

    @cached_property
    def after_load(self) -> list[State]:
        """The weights and their untrained copies in the few steps after the first one."""
        record, attempt = self.now.record, self.now.attempt
        where = f"attempt = {attempt} AND (data ->> 'op') = '{AFTER_LOAD}'"
        steps = {event.step or 0 for event in record.rows.typed(TrainingState, where=where)}
        return [State(record, attempt, AFTER_LOAD, step) for step in sorted(steps)]

    @property
    def schedule_goes_on(self) -> bool:
        """A script may step its scheduler just before the save or just after it."""
        saved = max((one.position for one in self.saved.schedules), default=0) if self.saved else 0
        now = max((one.position for one in self.now.schedules), default=0)
        return saved > 0 and now >= max(saved - 1, 1)

    @cached_property
    def is_meant_to_go_on(self) -> bool:
        """Tells a resume from fine-tuning: by state that did carry on, or as the same job again."""
        if not (saved := self.saved):
            return False
        if self.moments.filled or self.schedule_goes_on:
            return True
        if self._loads_a_teacher or not _is_set_up_alike(saved, self.now):
            return False
        has_more_than_weights = any(not load.data.is_only_tensors for load in self.loads)
        return saved.record is self.now.record or (has_more_than_weights and self.has_same_command)

    @property
    def _loads_a_teacher(self) -> bool:
        """The loaded values went into a copy that is not trained, and not into the model."""
        copies = self.now.copies.values()
        is_in_copy = any(len(one.shape) > 1 and one.figures & self.loaded.keys() for one in copies)
        return is_in_copy and bool(self.weights.changes)

    @property
    def has_same_command(self) -> bool:
        """Says whether the command is that of the save, apart from naming the checkpoint."""
        if not self.saved:
            return False
        before, now = self.saved.record.manifest.command, self.now.record.manifest.command
        return (
            bool(before)
            and set(before) <= set(now)
            and len(now) <= len(before) + _ARGUMENTS_OF_A_PATH
        )

    def earlier_beginnings(self) -> Iterator[dict[int, FirstRates]]:
        """Yields the first rates of the attempt that saved, then of the one that it resumed."""
        record: Record | None = self.saved.record if self.saved else None
        attempt = self.origin.attempt
        for _ in range(_MOST_EARLIER_RUNS):
            if not record or attempt is None:
                return
            yield _first_rates(record, attempt)
            if not (origin := record.derived(checkpoints.origins).get(attempt)):
                return
            record, attempt = _writer(record, origin), origin.attempt


def _trains_the_same_weights(saved: State, now: State) -> bool:
    """Fine-tuning often freezes a part of the model, or gives it a head of another shape."""
    names = [{name for name, _ in state.weights} for state in (saved, now)]
    is_reshaped = any(one.parts and key not in now.weights for key, one in saved.weights.items())
    is_frozen = not (saved.optimized & names[0]) <= now.optimized
    return names[0] <= names[1] and not (is_reshaped or is_frozen)


def _is_set_up_alike(saved: State, now: State) -> bool:
    bases = [[rates.base for rates in state.first_rates.values()] for state in (saved, now)]
    has_same_optimizers = saved.of_first_rank.optimizers == now.of_first_rank.optimizers
    # A script that sets each step's rate by hand has no base rate, but may go on where it was.
    at_save = saved.of_first_rank.rates
    goes_on = bool(now.first_rates) and all(
        math.isclose(first.rates[0], at_save.get(number, 0), rel_tol=RATE_JUMP)
        for number, first in now.first_rates.items()
    )
    has_same_rates = bases[0] == bases[1] or goes_on
    return _trains_the_same_weights(saved, now) and has_same_optimizers and has_same_rates


def _writer(record: Record, origin: Origin) -> Record | None:
    """Opens the run that saved, without waiting for a long merge."""
    if not origin.run_path:
        return None
    if (path := Path(origin.run_path)) == record.path:
        return record
    with contextlib.suppress(RunError, OSError):
        return Record(path, Extent.RECENT if takes_long(Spools(path)) else Extent.WHOLE)
    return None


def resumes(record: Record) -> list[Resume]:
    """Returns the resumes of all attempts, the latest attempt first."""
    origins = record.derived(checkpoints.origins)
    states = (State(record, attempt, LOAD) for attempt in sorted(origins, reverse=True))
    return [Resume(state, origins[state.attempt]) for state in states if state.events]
