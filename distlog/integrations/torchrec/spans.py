"""Times stretches of one step: by the host's clock, or on a GPU by CUDA events, with no sync."""

import collections
import sys
from collections.abc import Hashable
from time import perf_counter
from typing import Any, NamedTuple

from distlog.integrations.torch import module_calls, readback
from distlog.recording.guard import guarded
from distlog.recording.recorder import active
from distlog.recording.torch_versions import never_compile


class SpanStart(NamedTuple):
    device: Any
    at: Any  # the host's clock, or a CUDA event


class Spans:
    """Adds up a step's spans by name."""

    def __init__(self) -> None:
        self.ms: dict[Any, float] = collections.defaultdict(float)
        self.unread: set[Any] = set()  # the events that end spans which the GPU has yet to reach
        self.is_whole = True  # no span was left out
        self._hooks: list[Any] = []  # their handles, which hold no node

    def start(self, device: Any) -> SpanStart | None:
        if module_calls.is_tracing():
            self.is_whole = False
            return None
        return SpanStart(device, _event(device) if device.type == "cuda" else _host_seconds())

    def stop(self, name: Hashable, start: SpanStart | None) -> None:
        if not start:
            return
        if start.device.type != "cuda":
            self.ms[name] += max(_host_seconds() - start.at, 0) * 1000
            return
        end = _event(start.device)

        def read() -> None:
            self.ms[name] += start.at.elapsed_time(end)
            self.unread.remove(end)

        self.unread.add(end)
        readback.after(end, read)

    def time_backward(self, name: Hashable, node: Any, device: Any) -> None:
        """Times one node of the autograd graph, if a backward pass comes to it."""
        starts: list[SpanStart | None] = []

        # What a hook returns would replace the gradients.
        def before(*gradients: Any) -> None:
            starts.append(self.start(device))

        def after(*gradients: Any) -> None:
            self.stop(name, starts.pop() if starts else None)

        if node is not None:
            self._hooks.append(node.register_prehook(never_compile(guarded(before))))
            self._hooks.append(node.register_hook(never_compile(guarded(after))))

    def remove_hooks(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()


def _host_seconds() -> float:
    """This clock stands still while the thread waits for a CPU, which is no fault of a table's."""
    return perf_counter() - (active().timeline.delays.read_cpu_wait() or 0)


def _event(device: Any) -> Any:
    cuda = sys.modules["torch"].cuda
    event = cuda.Event(enable_timing=True)
    event.record(cuda.current_stream(device))
    return event
