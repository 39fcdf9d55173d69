"""Records each pass over a DataLoader: what it delivered, and what the job did with that.

A batch was for training if a backward pass or an update came before the job's next fetch, and for
evaluation if only a model's call did. Batches that are fetched in a row share their fate.
"""

import sys
import weakref
from time import perf_counter
from typing import Any

from msgspec.structs import replace

from distlog.events.passes import EVALUATION, EXHAUSTED, LEFT, TRAINING, LoaderPass
from distlog.events.resuming import PlaceInData
from distlog.integrations.process import stacks
from distlog.integrations.torch.worker_batches import FirstBatches
from distlog.interruptions import ignoring
from distlog.recording import schedule
from distlog.recording.guard import guarded
from distlog.recording.integration import Integration
from distlog.recording.patching import subscribe
from distlog.recording.recorder import active
from distlog.recording.steps import BY_EVALUATION
from distlog.recording.torch_versions import never_compile
from distlog.store.progress import BETWEEN

_EARLY_PASSES = 64  # of a loop, which are all recorded; of a million, about 2,000 more are
_FINGERPRINTED_PASSES = 2  # of a loop; its first may be only a look at one batch
_MAX_LOOPS = 128  # further ones share one count


class Dataset:
    """Holds what is known of one dataset, whichever loaders read it."""

    def __init__(self, number: int) -> None:
        self.number = number
        self.trained_batches = 0  # in its last training pass
        self.trained_passes = 0  # that have ended
        self.feeds_training = False  # a pipeline that was training has fetched from it
        self.held: Any = None  # a weak reference, which forgets this when the dataset goes


class _Loop:
    def __init__(self) -> None:
        self.passes = self.changes = 0
        self.start_ms = 0.0
        self.last: tuple[object, ...] = ()  # how its last pass went


class OpenPass:
    def __init__(self, iterator: Any, start_seconds: float = 0, is_reused: bool = False) -> None:
        # A frame in a variable of its own would be a cycle, and keep the iterator's workers alive.
        key, stack = id(iterator), stacks.hash_of_lines(sys._getframe())
        is_counted_apart = stack in state.loops or len(state.loops) < _MAX_LOOPS
        self._loop = state.loops.setdefault(stack if is_counted_apart else 0, _Loop())
        self.dataset = _dataset_of(iterator)
        self.event = event = LoaderPass(
            serial=state.passes,
            loop=stack,
            number=self._loop.passes,
            dataset=self.dataset.number,
            site=stacks.own_line(sys._getframe()),
            length=_length(iterator),
            workers=int(iterator._num_workers),
            is_persistent=bool(iterator._persistent_workers),
            is_reused=is_reused,
            start_ms=round(start_seconds * 1000, 1),
            trained_before=self.dataset.trained_batches,
        )
        self.is_asked = False
        self.batches = self.trained = self.evaluated = 0
        self.iterator = weakref.ref(iterator, never_compile(lambda _: _leave(key)))
        self._step, self._passes_before = _coming_step(), self.dataset.trained_passes
        self._is_due = event.number < _EARLY_PASSES or schedule.is_compared(event.number)
        self._first: FirstBatches | None = None
        if event.workers > 1 and event.number < _FINGERPRINTED_PASSES:
            self._first = FirstBatches(iterator, event.site)
        self._loop.passes += 1
        state.passes += 1

    @property
    def use(self) -> str | None:
        if self.trained and self.trained >= self.evaluated:
            return TRAINING
        return EVALUATION if self.evaluated else None

    @property
    def place(self) -> PlaceInData:
        length = self.batches if self.event.ending == EXHAUSTED else self.event.length
        return PlaceInData(self._first_step(), self.batches, length, self._passes_before)

    def _first_step(self) -> int:
        """A pass that began before the job's first step learns its number only later."""
        steps = active().steps
        return (steps.number or 0) + 1 - steps.count if self._step is None else self._step

    def note_request(self, began: float, has_gradients: bool) -> None:
        event = self.event
        event.no_grad = not has_gradients
        if not self.is_asked:
            self.is_asked = True
            event.first_batch_ms = round((perf_counter() - began) * 1000, 1)
            self._loop.start_ms += event.start_ms + event.first_batch_ms
            event.loop_start_ms = round(self._loop.start_ms, 1)

    def note_batch(self, batch: Any) -> None:
        if not self.batches and self._is_due:
            active().observe(replace(self.event), self._step)
        self.batches += 1
        if self._first and not self._first.add(batch) and self.use:
            self._record_first_batches()

    def end(self, ending: str) -> None:
        event, loop = self.event, self._loop
        if event.ending:
            return
        state.settle()
        state.waiting.pop(self, None)
        event.ending, event.batches, event.use = ending, self.batches, self.use
        if event.use == TRAINING:
            steps = active().steps
            if steps.number is not None:
                self._step = self._first_step()
                event.steps = max(steps.number + 1 - self._step, 0)
            self.dataset.trained_batches = self.batches
            self.dataset.trained_passes += 1
            if ending == EXHAUSTED:  # of loaders that are zipped, this one has ended the epoch
                state.training = self
        self._record_first_batches()
        outcome = ending, event.batches, event.use
        is_new = outcome != loop.last and schedule.is_compared(loop.changes)
        loop.changes += outcome != loop.last
        loop.last = outcome
        if self._is_due or is_new:
            active().observe(event, self._step)

    def _record_first_batches(self) -> None:
        first, self._first = self._first, None
        if first and self.use == TRAINING:
            first.record(self._step)


class _State:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.by_iterator: dict[int, OpenPass] = {}
        self.datasets: dict[int, Dataset] = {}  # by id, since their `__hash__` is the user's code
        self.loops: dict[int, _Loop] = {}
        self.waiting: dict[OpenPass, int] = {}  # their batches that no model has worked on yet
        self.newest: OpenPass | None = None  # the last that began
        self.delivering: OpenPass | None = None  # the last that gave a batch
        self.training: OpenPass | None = None  # the last whose batch was trained on
        self.passes, self.began = 0, 0.0
        self._work = 0, 0, 0

    def settle(self) -> None:
        """Says what became of the batches that were fetched last, if anything has."""
        recorder = active()
        steps = recorder.steps
        work = recorder.updates.passes, steps.count, recorder.core.beats
        before, self._work = self._work, work
        if work == before:
            return
        # A replayed CUDA graph makes steps in which no backward pass is seen.
        has_updated = work[1] > before[1] and steps.is_over and steps.source != BY_EVALUATION
        waiting, self.waiting = self.waiting, {}
        for one, batches in list(waiting.items()):
            if work[0] > before[0] or has_updated:
                one.trained += batches
                self.training = one
            else:
                one.evaluated += batches


state = _State()


def _attach(module: Any) -> None:
    subscribe(module.DataLoader, "__iter__", before=_note_time, after=_begin)
    subscribe(module._BaseDataLoaderIter, "__iter__", before=_note_reuse)
    active().on_finish.append(_leave_all)
    active().on_fork.append(state.reset)


def _note_time(*args: Any, **kwargs: Any) -> None:
    state.began = perf_counter()


def _begin(iterator: Any, *args: Any, **kwargs: Any) -> None:
    _new_pass(iterator, perf_counter() - state.began)


def _note_reuse(iterator: Any) -> None:
    last = state.by_iterator.get(id(iterator))
    if last and last.event.ending == EXHAUSTED:
        _new_pass(iterator, is_reused=True)


def _new_pass(iterator: Any, start_seconds: float = 0, is_reused: bool = False) -> OpenPass | None:
    """A loader inside a worker feeds no model, and a subclass may have iterators of its own."""
    is_in_worker = sys.modules["torch.utils.data"].get_worker_info() is not None
    if is_in_worker or INTEGRATION.is_disabled or not hasattr(iterator, "_persistent_workers"):
        return None
    _leave(id(iterator))  # persistent workers keep their iterator
    state.newest = state.by_iterator[id(iterator)] = OpenPass(iterator, start_seconds, is_reused)
    return state.newest


@guarded
def note_batch(iterator: Any, batch: Any, began: float, has_gradients: bool) -> None:
    one = state.by_iterator.get(id(iterator))
    if not one or one.event.ending:  # a subclass such as StatefulDataLoader began it unseen
        one = _new_pass(iterator)
    if one:
        state.settle()
        one.note_request(began, has_gradients)
        one.note_batch(batch)
        state.delivering, state.waiting[one] = one, state.waiting.get(one, 0) + 1


@guarded
def note_end(iterator: Any, began: float, has_gradients: bool) -> None:
    one = state.by_iterator.get(id(iterator)) or _new_pass(iterator)
    if one and not one.event.ending:
        one.note_request(began, has_gradients)
        one.end(EXHAUSTED)


@guarded
def _leave(key: int) -> None:
    if one := state.by_iterator.pop(key, None):
        one.end(LEFT)


def _leave_all() -> None:
    for key in list(state.by_iterator):
        _leave(key)


def _coming_step() -> int | None:
    """The first step has no number yet, since the job may still load a checkpoint."""
    steps = active().steps
    if steps.number is None or steps.source == BY_EVALUATION:
        return None
    is_between = steps.pipeline is None and (steps.is_over or steps.phase == BETWEEN)
    return steps.number + is_between


def _dataset_of(iterator: Any) -> Dataset:
    # A list has no weak references. Its loader's sampler lives as long as the loader does.
    is_weak = hasattr(type(iterator._dataset), "__weakref__")
    owner = iterator._dataset if is_weak else iterator._index_sampler
    key, datasets = id(owner), state.datasets
    if known := datasets.get(key):
        return known
    dataset = Dataset(state.passes)
    with ignoring(TypeError):
        dataset.held = weakref.ref(owner, never_compile(lambda _: datasets.pop(key, None)))
        datasets[key] = dataset
    return dataset


def _length(iterator: Any) -> int | None:
    """Another sampler's `__len__` may be slow, or draw random numbers."""
    batches = iterator._index_sampler
    for sampler in (batches, getattr(batches, "sampler", batches)):
        owner = getattr(getattr(type(sampler), "__len__", None), "__module__", "")
        if not owner.startswith("torch.utils.data."):
            return None
    return len(batches)


INTEGRATION = Integration("torch.passes", {"torch.utils.data.dataloader": _attach})
