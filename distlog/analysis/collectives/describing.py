"""Puts a call into words."""

import os

from distlog.analysis.collectives.rank_calls import Call
from distlog.events.collectives import KNOWN_CALLERS, UNKNOWN_OP

_C10D = "torch.distributed.distributed_c10d"
_COMPILER = ("torch._dynamo", "torch._functorch", "torch._inductor", "torch.fx")
_FUNCTIONAL = "torch.distributed._functional_collectives"


def what(call: Call) -> str:
    """Returns, for instance, 'all_gather of float32 [7]'."""
    text = "a collective from C++" if call.op == UNKNOWN_OP else call.op
    if call.sizes and call.dtypes:
        text += f" of {call.dtypes[0]} {call.sizes[0] or 'scalar'}"
    if call.made.root is not None:
        text += f" with root {call.made.root}"
    if call.tag:
        text += f" with tag {call.tag}"
    return text


def through(call: Call) -> str:
    """Names what made the call for the user, or nothing if the user's line made it directly."""
    module, _, function = (call.made.via or "").rpartition(".")
    if call.made.issuer or not function:
        return call.made.issuer or ""
    if (module, function) == ("torch._tensor", "backward"):
        return "the backward pass"
    if module.startswith(_COMPILER):
        return "compiled code"
    if module not in (_C10D, _FUNCTIONAL):
        return f"{function} of {'.'.join(module.split('.')[:3])}"
    return "" if function == call.op else function


def is_users_tensor(call: Call) -> bool:
    """Says whether the user's line chose the tensor, and no library such as FSDP."""
    module, _, function = (call.made.via or "").rpartition(".")
    is_direct = not function or module in (_C10D, _FUNCTIONAL)
    return is_direct and not call.made.issuer and "object" not in function


def differing_frames(one: Call, other: Call) -> tuple[str, str] | None:
    """Returns the innermost frames in which two calls from one line differ, if they do."""
    if not one.made.site or one.made.site != other.made.site:
        return None
    pairs = zip(_known_frames(one), _known_frames(other), strict=False)
    return next((pair for pair in pairs if pair[0] != pair[1]), None)


def _known_frames(call: Call) -> list[str]:
    """Returns them innermost first. Those further out are only those of the site's first call."""
    frames = [os.path.basename(frame) for frame in reversed(call.made.stack)]
    users_line = frames.index(call.made.site) if call.made.site in frames else 0
    return frames[: users_line + KNOWN_CALLERS + 1]


def whole(call: Call) -> str:
    """Returns, for instance, 'all_gather of int64 [1] (gather_object, train.py:12 in main)'."""
    where = ", ".join(filter(None, (through(call), call.made.site)))
    return f"{what(call)} ({where})" if where else what(call)
