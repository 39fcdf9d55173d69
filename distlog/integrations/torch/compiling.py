"""Charges torch.compile's work to the part `compile`: tracing, a late backward graph, CUDA graphs.

Dynamo has callbacks for this, but `torch.compiler.reset()` removes them. So what runs them is
wrapped.
"""

import threading
from typing import Any

from distlog.integrations.torch import module_calls
from distlog.recording.integration import Integration
from distlog.recording.patching import after, before, wrap
from distlog.recording.recorder import active
from distlog.recording.torch_versions import never_compile


class _Compiling(threading.local):
    def __init__(self) -> None:
        self.outer_parts: list[int | None] = []  # older versions also report nested compiles


_compiling = _Compiling()


def _begin(*args: Any, **kwargs: Any) -> None:
    _compiling.outer_parts.append(active().core.enter_compile(module_calls.in_backward()))


def _end(*args: Any, **kwargs: Any) -> None:
    if _compiling.outer_parts:
        active().core.leave(_compiling.outer_parts.pop())


def _attach(module: Any) -> None:
    wrap(module.CompilationCallbackHandler, "run_start_callbacks", before(never_compile(_begin)))
    wrap(module.CompilationCallbackHandler, "run_end_callbacks", after(never_compile(_end)))


INTEGRATION = Integration("torch.compiling", {"torch._dynamo.callback": _attach})
