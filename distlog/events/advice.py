"""Defines the file of `replan --save` and DISTLOG_CONSTRAINTS, and the event for its use."""

from typing import Annotated, Any, ClassVar, Literal

import msgspec
from msgspec import Meta

from distlog.events.codec import Part, Payload

_Positive = Annotated[int, Meta(gt=0)]
_Numbers = Annotated[list[Annotated[float, Meta(gt=0, lt=1e12)]], Meta(min_length=1)]
_Names = Annotated[list[str], Meta(min_length=1)]

# What a script says in these fields is a guess about its data, which the file replaces.
ESTIMATES = ("pooling_factors", "num_poolings", "batch_sizes")


class _Strict(msgspec.Struct, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    """Rejects unknown fields, since a misspelt one would be ignored in silence."""


class TableAdvice(_Strict):
    """These fields go into one table's ParameterConstraints."""

    pooling_factors: _Numbers | None = None
    num_poolings: _Numbers | None = None
    batch_sizes: Annotated[list[_Positive], Meta(min_length=1)] | None = None
    sharding_types: _Names | None = None
    compute_kernels: _Names | None = None
    min_partition: _Positive | None = None
    cache_load_factor: Annotated[float, Meta(gt=0, le=1)] | None = None


class Prediction(_Strict):
    """A balance is the busiest rank's lookups over the mean."""

    run: str
    balance_before: float
    balance_after: float
    step_ms_before: float | None = None  # as measured
    step_ms_after: float | None = None


class ConstraintsFile(_Strict):
    format: Literal[1] = 1
    predicted: Prediction | None = None
    override: bool = False  # the file also outranks what the script requires
    # Its sharding types say which tables are data_parallel, in place of the script's own plan.
    sets_replicas: bool = False
    batch_size: _Positive | None = None
    tables: dict[str, TableAdvice] = {}


class Overruled(Part, kw_only=True):
    table: str
    field: str
    reason: str


class GivenConstraints(Payload, kw_only=True):
    """A planner got the file. Its own event follows, with the constraints that resulted."""

    kind: ClassVar[str] = "torchrec.given_constraints"
    path: str
    digest: str
    file: ConstraintsFile
    of_script: dict[str, dict[str, Any]]
    unknown_tables: list[str] = []
    overruled: list[Overruled] = []
