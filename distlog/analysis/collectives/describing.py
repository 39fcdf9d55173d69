"""Puts a call into words."""

from distlog.analysis.collectives.rank_calls import Call
from distlog.events.collectives import UNKNOWN_OP

_C10D = "torch.distributed.distributed_c10d"


def what(call: Call) -> str:
    """Returns, for instance, 'all_gather of float32 [7]'."""
    text = "a collective from C++" if call.op == UNKNOWN_OP else call.op
    if call.sizes and call.dtypes:
        text += f" of {call.dtypes[0]} {call.sizes[0] or 'scalar'}"
    if call.made.root is not None:
        text += f" with root {call.made.root}"
    return text


def through(call: Call) -> str:
    """Names what made the call for the user, or nothing if the user's line made it directly."""
    module, _, function = (call.made.via or "").rpartition(".")
    if call.made.issuer or not function:
        return call.made.issuer or ""
    if (module, function) == ("torch._tensor", "backward"):
        return "the backward pass"
    if module != _C10D:
        return f"{function} of {'.'.join(module.split('.')[:3])}"
    return "" if function == call.op else function


def whole(call: Call) -> str:
    """Returns, for instance, 'all_gather of int64 [1] (gather_object, train.py:12 in main)'."""
    where = ", ".join(filter(None, (through(call), call.made.site)))
    return f"{what(call)} ({where})" if where else what(call)
