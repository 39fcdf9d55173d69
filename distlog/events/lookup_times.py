"""These events time what the planner's estimators predict: lookups and all-to-alls."""

from typing import ClassVar

from distlog.events.codec import Payload

# These are the planner's own names for the terms of its estimate.
FORWARD, BACKWARD = "fwd_compute", "bwd_compute"
FORWARD_EXCHANGE, BACKWARD_EXCHANGE, ID_EXCHANGE = "fwd_comms", "bwd_comms", "input_dist_comms"
EXCHANGES = (ID_EXCHANGE, FORWARD_EXCHANGE, BACKWARD_EXCHANGE)


class Kernels(Payload, kw_only=True):
    """Lists the tables of each of a rank's kernels. One kernel looks up all its tables at once."""

    kind: ClassVar[str] = "torchrec.kernels"
    call: int  # with `module`, this names the torchrec.sharding event
    module: str
    first: int  # the number of the first kernel; the others follow
    tables: list[list[str]]


class LookupTimes(Payload, kw_only=True):
    """Holds a rank's times in one training step, summed over its passes."""

    kind: ClassVar[str] = "torchrec.lookup_times"
    essential: ClassVar[bool] = False
    call: int  # the rank's latest sharding call
    kernels_ms: list[tuple[int, float, float]]  # a kernel's number, its forward and its backward
    exchanges_ms: dict[str, float]  # spent on starting all-to-alls and waiting for them, by term
