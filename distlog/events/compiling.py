"""These events say what torch.compile compiled, and why."""

from typing import ClassVar

from distlog.events.codec import Payload


class Compilation(Payload, kw_only=True):
    kind: ClassVar[str] = "torch.compile"
    essential: ClassVar[bool] = False
    name: str  # of the function, as 'train.py:12 in forward'
    number: int  # of its earlier compiles in this process
    duration_ms: float
    guard: str | None = None  # that failed in the function's latest graph, if one did
    site: str | None = None  # the line that called it, if the function is a library's
    is_deferred: bool = False  # this is more work on that compile: a backward or a CUDA graph


class CompileLimit(Payload, kw_only=True):
    """torch has given up on a function, which it had compiled too often."""

    kind: ClassVar[str] = "torch.compile_limit"
    name: str
    compiles: int
    limit: str  # the setting in torch._dynamo.config
    guard: str | None = None
    site: str | None = None
