"""Records the state of the training at each save, and again at the first step after a load.

Only at that step has the script put the loaded state in place. A few weights are also recorded at
the update after a save, which shows whether the training went on from the saved weights. A copy of
the model is followed for a few steps after a load, which shows whether it is a moving average.
"""

import threading
import weakref
from typing import Any

from distlog.events.resuming import (
    AFTER_LOAD,
    AFTER_SAVE,
    FIRST_RATES,
    Fingerprint,
    FrequentState,
    LoadedTensors,
    TrainingState,
    UnmatchedKeys,
)
from distlog.events.timing import LOAD, SAVE
from distlog.integrations.torch import module_calls, optimizers, passes, readback, root_model
from distlog.integrations.torch.state import contents, sampling, schedules
from distlog.integrations.torch.tensors import leaves
from distlog.recording.guard import guarded
from distlog.recording.integration import Integration
from distlog.recording.patching import subscribe
from distlog.recording.recorder import active
from distlog.recording.steps import BY_BACKWARD, BY_EVALUATION

_MAX_LOADS = 16  # a pretrained model may come in hundreds of files
_ESSENTIAL_SAVES = 64
_FOLLOWED_STEPS = 3  # torch's AveragedModel only copies the weights in its first update


class _Progress:
    def __init__(self) -> None:
        self.saves = self.loads = 0
        self.unmatched: dict[int, UnmatchedKeys] = {}  # by the module's id, until recorded
        self.passes_at_load: int | None = None  # set from a load until its state is recorded
        self.steps_at_save = 0
        self.unobserved: weakref.WeakSet[optimizers.Known] = weakref.WeakSet()  # until a save
        self.saved_step: int | None = None  # from a save until the next update
        self.steps_to_follow: list[int] = []  # their counts, while a copy is followed after a load


_progress = _Progress()


def _attach(torch: Any) -> None:
    subscribe(torch.nn.Module, "load_state_dict", after=_note_keys)
    optimizers.before_step.append(_before_update)
    active().on_fork += [_progress.__init__, schedules.forget]  # type: ignore[misc]


def _attach_schedulers(module: Any) -> None:
    subscribe(module.LRScheduler, "__init__", after=schedules.note_scheduler)


def _can_sample() -> bool:
    """Another thread would see the job in the middle of a later step."""
    is_training_thread = active().timeline.thread == threading.get_ident()
    return is_training_thread and not (INTEGRATION.is_disabled or module_calls.is_tracing())


def _is_starting() -> bool:
    """A script may make one step before it loads, to set up its optimizer's state."""
    steps = active().steps
    return steps.count <= 1 or steps.source <= BY_EVALUATION


@guarded
def note_save() -> None:
    """Records the state once for all the files that are saved after one step."""
    steps = active().steps
    if steps.count != _progress.steps_at_save and steps.source > BY_EVALUATION and _can_sample():
        _progress.steps_at_save, _progress.saves = steps.count, _progress.saves + 1
        _record(SAVE, steps.number)
        _progress.saved_step = steps.number
        _observe_next_update()


def _observe_next_update() -> None:
    """Subscribes again, since `_before_update` is dropped after an optimizer's first updates."""
    for known in list(_progress.unobserved):
        known.observers = [*known.observers, _before_update]
    _progress.unobserved.clear()


@guarded
def note_saved() -> None:
    """The save has waited for the GPU, so the samples are there, and the job may be killed next."""
    if _can_sample():
        readback.drain()


@guarded
def note_load(path: str, loaded: object, keys: Any = None) -> None:
    """`keys` are those that the checkpoint has, where `loaded` may hold others too."""
    if not (_is_starting() and _can_sample()):
        return
    look_at_next_step()
    tensors, is_cut, is_only_tensors = contents.of_a_load(loaded)
    _progress.loads += bool(tensors)
    is_last = _progress.loads == _MAX_LOADS
    if _progress.loads > _MAX_LOADS:
        return
    event = LoadedTensors(path=path, tensors=[], is_only_tensors=is_only_tensors)
    event.is_cut, is_recorded_rank = is_cut or is_last, sampling.is_recorded_rank()

    def record(found: list[list[Fingerprint]]) -> None:
        [event.tensors] = found
        if event.tensors or is_recorded_rank:
            active().observe(event)

    with leaves.unseen():
        sampling.take([[one for one in tensors if keys is None or one.name in keys]], record)


def look_at_next_step() -> None:
    _progress.passes_at_load = active().updates.passes
    active().steps.at_next_step.add(_at_step)


def _note_keys(result: Any, module: Any, state_dict: Any, *args: Any, **kwargs: Any) -> None:
    missing, unexpected = result
    is_wanted = _progress.passes_at_load is not None and len(_progress.unmatched) < _MAX_LOADS
    tried = _progress.unmatched.get(id(module))
    if tried and tried.unexpected == tried.given and len(unexpected) < len(state_dict):
        del _progress.unmatched[id(module)]  # the script has tried again with other keys
    if missing and unexpected and is_wanted and sampling.is_recorded_rank():
        event = UnmatchedKeys(
            given=len(state_dict),
            unexpected=len(unexpected),
            first_unexpected=str(unexpected[0]),
            first_missing=str(missing[0]),
        )
        _progress.unmatched.setdefault(id(module), event)


@guarded
def _at_step() -> None:
    recorder = active()
    steps = recorder.steps
    if steps.source == BY_EVALUATION:
        steps.at_next_step.add(_at_step)
    elif _progress.passes_at_load != recorder.updates.passes:  # it has trained since
        _progress.passes_at_load = None
    elif root_model.models() and _can_sample():
        _progress.passes_at_load = None
        # A step that begins with its backward pass has had a forward pass, which changes buffers.
        _record(LOAD, steps.number, with_buffers=steps.source != BY_BACKWARD)


def _before_update(optimizer: Any, known: optimizers.Known) -> bool:
    if _progress.saved_step is not None or _progress.steps_to_follow:
        _follow_up()
    if known.steps < FIRST_RATES:
        schedules.note_update(optimizer, known.steps)
        # A model with no wrapper is known only now, and the passes have changed all but weights.
        if _progress.passes_at_load is not None and _can_sample():
            _progress.passes_at_load = None
            _record(LOAD, active().steps.number, with_buffers=False, with_tables=False)
    if is_done := known.steps >= FIRST_RATES and not _progress.steps_to_follow:
        _progress.unobserved.add(known)
    return is_done


def _follow_up() -> None:
    steps, saved_step, _progress.saved_step = active().steps, _progress.saved_step, None
    is_followed = steps.count in _progress.steps_to_follow
    _progress.steps_to_follow = [
        count for count in _progress.steps_to_follow if count > steps.count
    ]
    if not _can_sample():
        return
    with leaves.unseen():
        if saved_step is not None:
            _observe(_new_state(AFTER_SAVE), saved_step, [contents.few_dense_weights(), [], [], []])
        if is_followed:
            groups = [contents.dense_weights(), [], [], list(contents.copied_weights())]
            _observe(_new_state(AFTER_LOAD), steps.number, groups)


def _new_state(op: str) -> TrainingState:
    return TrainingState(op=op) if _progress.saves <= _ESSENTIAL_SAVES else FrequentState(op=op)


def _record(op: str, step: int | None, with_buffers: bool = True, with_tables: bool = True) -> None:
    event = _new_state(op)
    for keys in _progress.unmatched.values():
        active().observe(keys)
    _progress.unmatched.clear()
    with leaves.unseen():
        live = contents.of_the_job(with_tables, with_buffers)
        if op == LOAD and live.copies:
            following = active().steps.count + 1
            _progress.steps_to_follow = list(range(following, following + _FOLLOWED_STEPS))
        if sampling.is_recorded_rank():
            event.without_moments, event.optimizers = live.without_moments, live.optimizers
            event.rates, event.schedules = schedules.rates(), schedules.schedules()
            if op == SAVE and passes.state.training:
                event.data = passes.state.training.place
        _observe(event, step, [live.weights, live.buffers, live.moments, live.copies])


def _observe(event: TrainingState, step: int | None, groups: list[list[sampling.Held]]) -> None:
    """`groups` has the event's weights, buffers, moments and copies."""
    is_recorded_rank = sampling.is_recorded_rank()

    def record(found: list[list[Fingerprint]]) -> None:
        event.weights, event.buffers, event.moments, event.copies = found
        if any(found) or is_recorded_rank:
            active().observe(event, step)

    sampling.take(groups, record)


INTEGRATION = Integration(
    "torch.state.fingerprints", {"torch": _attach, "torch.optim.lr_scheduler": _attach_schedulers}
)
