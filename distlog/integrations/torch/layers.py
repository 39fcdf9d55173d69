"""Chooses the updates and the weights whose gradients and changes are measured."""

import itertools
import math
from typing import Any, NamedTuple

from distlog.events.layers import Updated, UpdatedWeights
from distlog.integrations.torch import checksums, holdings, module_calls, optimizers, weights
from distlog.integrations.torch.tensors import leaves
from distlog.integrations.torch.update_norms import Measurement
from distlog.recording.guard import guarded
from distlog.recording.integration import Integration
from distlog.recording.recorder import active
from distlog.recording.schedule import is_measured

_MAX_WEIGHTS, _MAX_OPTIMIZERS = 1024, 16
_MAX_LISTS = 64  # a job may unfreeze other weights in every step
# A step launches a few kernels for each weight. On a GPU, the updates between two measurements
# must come to so many weights, which keeps distlog's kernels near 1% of the job's.
_WEIGHTS_BETWEEN = 128


class _Held(NamedTuple):
    about: Updated
    weight: Any
    local: Any  # this rank's values


class _Turn:
    """What is kept about the optimizers of one set of weights, which a job may make anew."""

    def __init__(self) -> None:
        self.updates = self.lists = 0
        self.next_allowed = 0  # the count of updates
        self.announced: UpdatedWeights | None = None


_turns: dict[int, _Turn] = {}  # by the id of the first weight
_numbers = itertools.count()  # of the lists


def _attach(module: Any) -> None:
    optimizers.before_step.append(_before_update)
    active().on_fork.append(_turns.clear)


def _before_update(optimizer: Any, known: optimizers.Known) -> None:
    """Runs in every step."""
    turn = _turns.get(known.first_weight)
    if turn is None:
        if len(_turns) == _MAX_OPTIMIZERS:
            return
        turn = _turns[known.first_weight] = _Turn()
    count, steps = turn.updates, active().steps
    turn.updates += 1
    is_asked_for = steps.every and (steps.number or 0) % steps.every == 0
    if is_asked_for or (is_measured(count) and count >= turn.next_allowed):
        _begin(optimizer, known, turn)


@guarded
def _begin(optimizer: Any, known: optimizers.Known, turn: _Turn) -> None:
    known.after_this_step = None  # that update raised an error
    if module_calls.is_tracing():
        return
    with leaves.unseen():
        held = _trained_weights(optimizer)
        if not held:
            return
        is_first = not turn.next_allowed
        if held[0].local.is_cuda:
            turn.next_allowed = turn.updates - 1 + _WEIGHTS_BETWEEN // len(held)
        if is_first and checksums.is_costly([one.local for one in held]):
            return  # the checksums of the first steps take all the kernels that there is room for
        if listed := _announce(optimizer, turn, held):
            trained = [one.weight for one in held]
            known.after_this_step = leaves.unseen()(Measurement(optimizer, listed, trained).finish)


def _trained_weights(optimizer: Any) -> list[_Held]:
    """Leaves out what no model holds, such as float32 copies, since that has no name."""
    groups = {
        id(weight): number
        for number, group in enumerate(optimizer.param_groups)
        for weight in group["params"]
        if weight.requires_grad
    }
    named = [one for one in weights.with_names() if id(one[2]) in groups]
    held = []
    # An odd stride does not fall in step with a layer's weight and bias.
    for model, name, weight in named[:: math.ceil(len(named) / _MAX_WEIGHTS) | 1]:
        local = None if holdings.is_fused(weight) else holdings.local(weight)
        if local is not None and local.itemsize > 1 and id(weight) in groups:
            group = groups.pop(id(weight))  # two models may share it
            dtype = str(local.dtype).removeprefix("torch.")
            about = Updated(name, model, group, dtype, local.numel(), _whole_values(weight))
            held.append(_Held(about, weight, local))
    return held


def _whole_values(weight: Any) -> int:
    is_known = holdings.is_distributed(weight) or not holdings.is_piece(weight)
    return holdings.whole_size(weight) if is_known else 0


def _announce(optimizer: Any, turn: _Turn, held: list[_Held]) -> UpdatedWeights | None:
    name = f"{type(optimizer).__module__}.{type(optimizer).__name__}"
    listed, last = [one.about for one in held], turn.announced
    if not last or (last.optimizer, last.weights) != (name, listed):
        if sum(one.lists for one in _turns.values()) == _MAX_LISTS:
            return None
        turn.announced = UpdatedWeights(number=next(_numbers), optimizer=name, weights=listed)
        turn.lists += 1
        active().observe(turn.announced)
    return turn.announced


INTEGRATION = Integration("torch.layers", {"torch.optim.optimizer": _attach})
