"""Makes torch.compile build the same graphs, with the same breaks, as it does without distlog.

While Dynamo traces, a front calls its target and no wrapper. Between two graphs the wrappers run,
and Dynamo leaves them alone.
"""

import functools
import inspect
import sys
from collections.abc import Callable
from types import MethodType
from typing import Any

import wrapt

from distlog.recording import signatures
from distlog.recording.guard import guarded
from distlog.recording.torch_versions import keep_dynamo_out_of_callees, never_compile


def hide(function: Callable[..., Any]) -> None:
    """After a graph break, Dynamo would compile the function by itself, and break once more."""
    skip = guarded(lambda dynamo: never_compile(function, nor_callees=False))
    wrapt.register_post_import_hook(skip, "torch._dynamo")


@guarded
def attach(dynamo: Any) -> None:
    signatures.DYNAMO.is_tracing = sys.modules["torch"].compiler.is_dynamo_compiling
    keep_dynamo_out_of_callees()
    is_skipped = dynamo.trace_rules.check

    @functools.wraps(is_skipped)
    def check(obj: Any, *args: Any, **kwargs: Any) -> Any:
        """`torch.compile(f)` asks this, and traces a function of torch's own in a special way."""
        return is_skipped(_without_front(obj), *args, **kwargs)

    dynamo.trace_rules.check = check


def _without_front(function: Any) -> Any:
    if inspect.ismethod(function):
        return MethodType(signatures.target_of(function.__func__), function.__self__)
    return signatures.target_of(function)
