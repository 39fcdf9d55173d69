"""Tells other integrations of each backward pass that the job runs to train."""

import functools
import sys
from collections.abc import Callable
from typing import Any, Protocol

from distlog.events.timing import COMPUTE
from distlog.integrations.torch import module_calls, optimizers
from distlog.integrations.torch.tensors import leaves
from distlog.recording.guard import guarded, survive
from distlog.recording.integration import Integration
from distlog.recording.patching import between_graphs, wrap
from distlog.recording.recorder import active
from distlog.recording.torch_versions import is_autograd_compiled, never_compile
from distlog.recording.updates import Updates


class Pass:
    """A backward pass that is about to run."""

    __slots__ = ("endings", "tensors")

    def __init__(self, tensors: Any) -> None:
        self.tensors = tensors  # those that it starts from
        # As soon as it ends, these are told whether it has returned. The last is told first.
        self.endings: list[Callable[[bool], object]] = []

    def at_start(self, callback: Callable[[], object]) -> bool:
        """Calls back inside the pass, on the stream of its loss. Returns False if it cannot."""
        with sys.modules["torch"]._C.DisableTorchFunction():
            node = getattr(self.tensors[0], "grad_fn", None) if self.tensors else None
        if node is None or is_autograd_compiled() or module_calls.is_tracing():
            return False
        handle = node.register_prehook(functools.partial(_call_as_hook, callback))
        self.endings.append(lambda has_returned: handle.remove())
        return True


before: list[Callable[[Pass], None]] = []
before_sampled: list[Callable[[Pass], None]] = []  # these are told only in the sampled steps
after: list[Callable[[Pass], None]] = []


class PassFollower(Protocol):
    """Reads tensors around the passes of a few steps. It is called inside `leaves.unseen()`."""

    def before_pass(self) -> None: ...

    def after_pass(self) -> None: ...


followers: list[PassFollower] = []  # mostly empty, so that the other steps pay nothing


@guarded
def _call_as_hook(callback: Callable[[], object], gradients: Any) -> None:
    callback()  # what a hook returns would replace the gradients


def _attach(autograd: Any) -> None:
    # torch itself swaps the two for a while, and then puts the first in the place of both.
    wrap(autograd.graph, "_engine_run_backward", _wrapper)
    autograd._engine_run_backward = autograd.graph._engine_run_backward
    never_compile(Pass.__init__)
    never_compile(_tell)
    never_compile(_count)
    never_compile(_tell_followers)
    active().on_fork.append(followers.clear)


def _wrapper(original: Any) -> Any:
    torch = sys.modules["torch"]

    def run_backward(*args: Any, **kwargs: Any) -> Any:
        if torch._C._current_graph_task_id() != -1:  # the inner pass of a checkpointed block
            return original(*args, **kwargs)
        trains = bool(args and kwargs.get("accumulate_grad"))  # autograd.grad does not by itself
        recorder = active()
        _count(recorder.updates, trains)
        if not trains:
            return original(*args, **kwargs)
        core, this_pass, has_returned = recorder.core, Pass(args[0]), False
        outer = core.enter(COMPUTE)
        try:
            _tell(before + before_sampled if recorder.steps.sampled else before, this_pass)
            if followers:
                _tell_followers(has_run=False)
            result = original(*args, **kwargs)
            has_returned = True
        finally:
            _tell(this_pass.endings[::-1], has_returned)
            core.leave(outer)
        _tell(after, this_pass)
        if followers:
            _tell_followers(has_run=True)
        return result

    return between_graphs(run_backward)


def _count(updates: Updates, trains: bool) -> None:
    try:
        if updates.has_gradients:
            optimizers.count_compiled_updates()
        if not trains:
            updates.note_gradients()
        elif not updates.is_step_due(optimizers.updating):
            updates.backward(begins_step=False)
        elif not module_calls.is_tracing():
            updates.backward(begins_step=True)
        if optimizers.new:
            optimizers.announce_new()
    except Exception as error:
        survive(error, "counting backward passes")


def _tell(observers: list[Any], argument: Any) -> None:
    for observe in observers:
        try:
            observe(argument)
        except Exception as error:
            survive(error, f"observing a backward pass in {observe.__module__}")


@guarded
def _tell_followers(has_run: bool) -> None:
    if not module_calls.is_tracing():
        with leaves.unseen():
            for follower in list(followers):
                if has_run:
                    follower.after_pass()
                else:
                    follower.before_pass()


INTEGRATION = Integration("torch.backward", {"torch.autograd": _attach})
