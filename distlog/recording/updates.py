"""Finds a job's steps in its passes and updates: a step is all the passes up to an update.

An optimizer is known here by its turn, a number that all optimizers of the same weights share.
The turns of one step predict those of the next, so that a step begins with its first pass.
"""

import collections
from collections.abc import Callable, Sized

from distlog.recording.steps import BY_BACKWARD, BY_FRAMEWORK, BY_MODEL, BY_PIPELINE, StepCounter
from distlog.store.progress import BACKWARD, BETWEEN, FORWARD, OPTIMIZER, RUNNING

# A source has fallen silent after so many updates in one of its steps. PPO makes dozens in one.
_MOST_UPDATES = {BY_PIPELINE: 1, BY_FRAMEWORK: 128}
_MOST_PASSES = 512  # the optimizers have fallen silent once a step has more backward passes
_STEADY_STEPS = 2  # so many steps must repeat a pattern before a break in it means anything
_MOST_SKIPS = 2  # more calls in a row with no backward pass are an evaluation, not skipped steps
_IDLE_UPDATES = 5  # fewer updates with no gradient in sight only set up an optimizer's state


class Updates:
    def __init__(self, steps: StepCounter) -> None:
        self.model = 0  # the id of the first root model that this step called
        self.has_gradients = False  # there are some that no update has used
        self.makes_own_gradients = False  # the job has made some without a backward pass
        self.passes = 0  # all the backward passes so far
        self.passes_at_update = 0  # that count at the last update
        # These are told once the passes so far have been applied or thrown away.
        self.on_settled: list[Callable[[], None]] = []
        self._steps = steps
        steps.before_step.append(self._start_step)
        self._last_model = 0
        self._forwards = self._backwards = 0  # of this step
        self._usual = (0, 0)  # those two counts in the last step that had an update
        self._steady = self._skips = self._unclaimed = 0
        self._is_updating = self._is_late = False
        self._is_silent = self._was_dropped = False
        self._expected: set[int] = set()  # the turns that make a step
        self._taken: set[int] = set()  # the turns of this step
        self._with_passes: set[int] = set()  # those of them that followed passes of their own
        self._kept: set[int] = set()  # the turns whose gradients have not been set to zero
        self._idle: collections.Counter[int] | None = collections.Counter()

    def expect(self, turns: set[int]) -> None:
        """Takes note of new optimizers. Older ones that go on show that by their next update."""
        self._expected = self._kept = turns

    def forward(self, model: int, optimizers: Sized) -> bool:
        """Notes a training call of a root model, and says whether it is the step's first model."""
        if self._steps.is_over or self._ends_with_no_update(model, optimizers):
            self._begin(BY_MODEL, FORWARD)
        else:
            self._steps.enter(FORWARD)
            self._steps.beat()
        self.model, self._last_model = self.model or model, model
        self._forwards += model == self.model
        return model == self.model

    def begin_if_over(self) -> None:
        """Notes training work that is no call of a root model."""
        if self._steps.is_over:
            self._begin(BY_MODEL, FORWARD)

    def is_step_due(self, optimizers: Sized) -> bool:
        """Says whether a backward pass that starts now begins a step."""
        if self._steps.is_over or self._backwards >= _MOST_PASSES:
            return True
        if self.model or not self._backwards:
            return False
        return self._is_silent or not optimizers  # then each pass is a step

    def backward(self, begins_step: bool) -> None:
        if begins_step:
            # Each pass of an optimizer that never updates was a step after all.
            self._is_silent |= self._backwards >= _MOST_PASSES and not self._steps.is_over
            missed = self._backwards - 1 if self._is_silent and self._backwards else 0
            self._begin(BY_BACKWARD, BACKWARD, missed)
        elif not self.model:
            self._steps.beat()
        self.passes += 1
        self._backwards += 1
        self.has_gradients, self._idle, self._kept = True, None, self._expected

    def note_gradients(self) -> None:
        """Notes gradients that no backward pass made, as from `autograd.grad` or a CUDA graph."""
        self.has_gradients = self.makes_own_gradients = True
        self._idle = None

    def before_update(self, turn: int) -> None:
        self._is_updating = True
        if self._idle is not None:
            self._count_idle(turn, self._idle)
        if self.has_gradients and (self._steps.is_over or turn in self._taken):
            self._begin_late()
        elif self._steps.pipeline is None:
            self._steps.enter(OPTIMIZER)

    def after_update(self, turn: int) -> None:
        """Notes an update that was made, or that a scaler skipped."""
        self._is_updating = False
        if self.has_gradients:
            # A closure makes its passes inside the update.
            if self._steps.is_over or turn in self._taken:
                self._begin_late()
            self.has_gradients = self._is_silent = False
            self._with_passes.add(turn)
            self.passes_at_update = self.passes
            self.settle()
        if self._with_passes:
            self._taken.add(turn)
            if not self._steps.is_over and self._taken >= self._expected:
                self._learn_pattern()
                self._steps.is_over = True
        self.leave_optimizer()

    def leave_optimizer(self) -> None:
        if self._steps.source <= BY_MODEL:  # the other sources say where their steps end
            self._steps.enter(BETWEEN if self._steps.is_over else RUNNING)

    def drop_gradients(self, turn: int) -> None:
        """Notes a `zero_grad`. Between a backward pass and its update, it skips the update."""
        if not (self.has_gradients and self._kept) or self._taken:
            return
        self._kept = self._kept - {turn}
        if self._kept:
            return
        self.has_gradients, usual = False, self._usual[1]
        if self._is_updating or self._steps.source > BY_MODEL:
            self.settle()
        elif usual or self._was_dropped:
            if not usual and self._steps.count == 1:  # the first pass was no warm-up after all
                self._begin_late()
            self.settle()
            if self._backwards >= usual:
                self._steps.is_over = True
                self._steps.enter(BETWEEN)
        else:
            self.settle()
        self._was_dropped = True

    def settle(self) -> None:
        for callback in self.on_settled:
            callback()

    def _start_step(self) -> None:
        """Runs as each step begins, whoever counts it."""
        if self.has_gradients and not self._is_late:
            self.settle()
        if self._with_passes:
            self._expected, self._with_passes = self._with_passes, set()
            self._taken.clear()
        self._steps.is_over = False
        self.model = self._last_model = self._forwards = self._backwards = self._unclaimed = 0

    def _ends_with_no_update(self, model: int, optimizers: Sized) -> bool:
        """Says whether this call of a model shows that the step is over without an update."""
        if self._is_silent or not optimizers:
            # Models that take turns share a step. One that has taken over is called again.
            return model == self.model or (model == self._last_model and self._backwards > 0)
        if model != self.model:
            return False
        forwards, backwards = self._usual
        is_regular = self._steady >= _STEADY_STEPS and forwards == backwards and not self._taken
        # The script has left out a backward pass, and with it the update.
        is_skipped = is_regular and self._forwards >= forwards > self._backwards
        self._skips += is_skipped
        return is_skipped and self._skips <= _MOST_SKIPS

    def _learn_pattern(self) -> None:
        pattern = self._forwards, self._backwards
        self._steady = self._steady + 1 if pattern == self._usual and not self._skips else 0
        self._usual, self._skips = pattern, 0

    def _count_idle(self, turn: int, idle: collections.Counter[int]) -> None:
        """An optimizer that goes on updating needs no gradients, or gets them out of sight."""
        idle[turn] += 1
        if idle[turn] == _IDLE_UPDATES and not self._with_passes:
            missed = _IDLE_UPDATES - 1 - (not self._steps.is_over)
            self._begin(BY_BACKWARD, OPTIMIZER, missed)
        self.has_gradients = idle[turn] >= _IDLE_UPDATES

    def _begin_late(self) -> None:
        """Begins the step that the latest passes turn out to belong to, and keeps their loss."""
        self._is_late = True
        try:
            self._begin(BY_MODEL if self.model else BY_BACKWARD, OPTIMIZER)
        finally:
            self._is_late = False

    def _begin(self, source: int, phase: int, missed: int = 0) -> None:
        steps = self._steps
        if steps.source > BY_MODEL:
            unclaimed = self._unclaimed + 1
            is_silent = unclaimed >= _MOST_UPDATES.get(steps.source, float("inf"))
            if steps.pipeline is not None or not is_silent:
                self._start_step()
                self._unclaimed = unclaimed
                if steps.pipeline is None:
                    steps.enter(phase)
                steps.beat()
                return
            missed = unclaimed - 1
        steps.source = min(steps.source, source)
        steps.begin(source, phase, steps.next_number + missed)
