"""A replayed CUDA graph runs no Python, so its replay is the only sign that the rank is alive."""

from typing import Any

from distlog.recording.integration import Integration
from distlog.recording.patching import before, wrap
from distlog.recording.recorder import active


def _attach(module: Any) -> None:
    wrap(module.CUDAGraph, "replay", before(_note_replay))


def _note_replay(*args: Any, **kwargs: Any) -> None:
    active().steps.beat()
    active().updates.note_gradients()  # the graph may hold the backward pass


INTEGRATION = Integration("torch.cuda_graphs", {"torch.cuda.graphs": _attach})
