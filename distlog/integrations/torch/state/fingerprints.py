"""Records the state of the training at each save, and again at the first step after a load.

The second look waits for that step, since only then has the script put the loaded state in place.
"""

import threading
from typing import Any

from distlog.events.resuming import (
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


class _Looks:
    def __init__(self) -> None:
        self.saves = self.loads = 0
        self.unmatched: dict[int, UnmatchedKeys] = {}  # by the module's id, until the next look
        self.passes_at_load: int | None = None  # None unless the look after a load is still due
        self.steps_at_save = 0


_looks = _Looks()


def _attach(torch: Any) -> None:
    subscribe(torch.nn.Module, "load_state_dict", after=_note_keys)
    optimizers.before_step.append(_before_update)
    active().on_fork += [_looks.__init__, schedules.forget]  # type: ignore[misc]


def _attach_schedulers(module: Any) -> None:
    subscribe(module.LRScheduler, "__init__", after=schedules.note_scheduler)


def _can_look() -> bool:
    """Another thread would see the job in the middle of a later step."""
    is_training_thread = active().timeline.thread == threading.get_ident()
    return is_training_thread and not (INTEGRATION.is_disabled or module_calls.is_tracing())


def _is_starting() -> bool:
    """A script may make one step before it loads, to set up its optimizer's state."""
    steps = active().steps
    return steps.count <= 1 or steps.source <= BY_EVALUATION


@guarded
def note_save() -> None:
    """One look does for all the files that are saved after a step."""
    steps = active().steps
    if steps.count != _looks.steps_at_save and steps.source > BY_EVALUATION and _can_look():
        _looks.steps_at_save, _looks.saves = steps.count, _looks.saves + 1
        _record(SAVE, steps.number)


@guarded
def note_saved() -> None:
    """The save has waited for the GPU, so the samples are there, and the job may be killed next."""
    if _can_look():
        readback.drain()


@guarded
def note_load(path: str, loaded: object, keys: Any = None) -> None:
    """`keys` are those that the checkpoint has, where `loaded` may hold others too."""
    if not (_is_starting() and _can_look()):
        return
    look_at_next_step()
    tensors, is_cut, is_only_tensors = contents.of_a_load(loaded)
    _looks.loads += bool(tensors)
    is_last = _looks.loads == _MAX_LOADS
    if _looks.loads > _MAX_LOADS:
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
    _looks.passes_at_load = active().updates.passes
    active().steps.at_next_step.add(_at_step)


def _note_keys(result: Any, module: Any, state_dict: Any, *args: Any, **kwargs: Any) -> None:
    missing, unexpected = result
    is_wanted = _looks.passes_at_load is not None and len(_looks.unmatched) < _MAX_LOADS
    tried = _looks.unmatched.get(id(module))
    if tried and tried.unexpected == tried.given and len(unexpected) < len(state_dict):
        del _looks.unmatched[id(module)]  # the script has tried again with other keys
    if missing and unexpected and is_wanted and sampling.is_recorded_rank():
        event = UnmatchedKeys(
            given=len(state_dict),
            unexpected=len(unexpected),
            first_unexpected=str(unexpected[0]),
            first_missing=str(missing[0]),
        )
        _looks.unmatched.setdefault(id(module), event)


@guarded
def _at_step() -> None:
    recorder = active()
    steps = recorder.steps
    if steps.source == BY_EVALUATION:
        steps.at_next_step.add(_at_step)
    elif _looks.passes_at_load != recorder.updates.passes:  # it has trained since
        _looks.passes_at_load = None
    elif root_model.models() and _can_look():
        _looks.passes_at_load = None
        # A step that begins with its backward pass has had a forward pass, which changes buffers.
        _record(LOAD, steps.number, with_buffers=steps.source != BY_BACKWARD)


def _before_update(optimizer: Any, known: optimizers.Known) -> None:
    """Runs in every step."""
    if known.steps < FIRST_RATES:
        schedules.note_update(optimizer, known.steps)
        # A model with no wrapper is known only now, and the passes have changed all but weights.
        if _looks.passes_at_load is not None and _can_look():
            _looks.passes_at_load = None
            _record(LOAD, active().steps.number, with_buffers=False, with_tables=False)


def _record(op: str, step: int | None, with_buffers: bool = True, with_tables: bool = True) -> None:
    kind = TrainingState if _looks.saves <= _ESSENTIAL_SAVES else FrequentState
    event, is_recorded_rank = kind(op=op), sampling.is_recorded_rank()
    for keys in _looks.unmatched.values():
        active().observe(keys)
    _looks.unmatched.clear()

    def record(found: list[list[Fingerprint]]) -> None:
        event.weights, event.buffers, event.moments, event.copies = found
        if any(found) or is_recorded_rank:
            active().observe(event, step)

    with leaves.unseen():
        live = contents.of_the_job(with_tables, with_buffers)
        if is_recorded_rank:
            event.without_moments, event.optimizers = live.without_moments, live.optimizers
            event.rates, event.schedules = schedules.rates(), schedules.schedules()
            if op == SAVE and passes.state.training:
                event.data = passes.state.training.place
        sampling.take([live.weights, live.buffers, live.moments, live.copies], record)


INTEGRATION = Integration(
    "torch.state.fingerprints", {"torch": _attach, "torch.optim.lr_scheduler": _attach_schedulers}
)
