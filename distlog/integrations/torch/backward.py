"""Tells other integrations of each backward pass that the job runs to train."""

import sys
from collections.abc import Callable
from typing import Any

from distlog.events.timing import COMPUTE
from distlog.recording.guard import survive
from distlog.recording.integration import Integration
from distlog.recording.patching import between_graphs, wrap
from distlog.recording.recorder import active
from distlog.recording.torch_versions import never_compile

before: list[Callable[[Any], None]] = []  # given the tensors that it starts from
after: list[Callable[[Any], None]] = []


def _attach(autograd: Any) -> None:
    # torch itself swaps the two for a while, and then puts the first in the place of both.
    wrap(autograd.graph, "_engine_run_backward", _wrapper)
    autograd._engine_run_backward = autograd.graph._engine_run_backward
    never_compile(_tell)


def _wrapper(original: Any) -> Any:
    torch = sys.modules["torch"]

    def run_backward(*args: Any, **kwargs: Any) -> Any:
        # Not autograd.grad, nor the inner pass of a checkpointed block.
        if not (args and kwargs.get("accumulate_grad")) or torch._C._current_graph_task_id() != -1:
            return original(*args, **kwargs)
        _tell(before, args[0])
        timeline = active().timeline
        outer = timeline.enter(COMPUTE)
        try:
            result = original(*args, **kwargs)
        finally:
            timeline.leave(outer)
        _tell(after, args[0])
        return result

    return between_graphs(run_backward)


def _tell(observers: list[Callable[[Any], None]], tensors: Any) -> None:
    for observe in observers:
        try:
            observe(tensors)
        except Exception as error:
            survive(error, f"observing a backward pass in {observe.__module__}")


INTEGRATION = Integration("torch.backward", {"torch.autograd": _attach})
