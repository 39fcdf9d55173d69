"""Events about where a rank's time and memory go."""

from typing import ClassVar, NamedTuple

from distlog.events.codec import Payload

# What a rank can be doing. A call that is made in one of the last four belongs to it.
PARTS = ("other", "compute", "data", "communication", "evaluation", "checkpoint")
OTHER, COMPUTE, DATA, COMMUNICATION, EVALUATION, CHECKPOINT = range(len(PARTS))
SAVE, LOAD = "save", "load"


class Sampled(NamedTuple):
    """Looks at the stack that found the same. Parts are given by their place in PARTS."""

    measured: int
    told: int  # by the stack, where the measured part is `other`
    line: str  # of the user's own code
    looks: int
    ms: float  # the time that they stand for


class TimeWindow(Payload, kw_only=True):
    """All of a rank's time since its last window, or since its process began.

    A step lasts until the next one begins. The event's step is the window's last.
    """

    kind: ClassVar[str] = "job.time"
    essential: ClassVar[bool] = False
    number: int
    end_us: int
    steps: int
    spent_ms: list[float]  # by the host's clock, in the order of PARTS
    # The steps less their own evaluation and checkpoints. Of many, evenly spaced quantiles.
    lengths_ms: list[float] = []
    samples: int = 0  # that it trained on
    sampled: list[Sampled] = []
    device_ms: list[float] = []  # like `spent_ms`, by the GPU's clock, for a few steps


class Loader(Payload, kw_only=True):
    """At a DataLoader's first pass."""

    kind: ClassVar[str] = "torch.loader"
    essential: ClassVar[bool] = False
    dataset: str
    reads_at: str | None = None  # the dataset's own method
    workers: int
    site: str | None = None


class MemoryPoint(NamedTuple):
    us: int
    step: int | None
    host_bytes: int  # without mapped files, which the kernel can drop
    workers_bytes: int  # what DataLoader workers share with no other process
    available_bytes: int  # to all processes under the limit
    cuda_allocated_bytes: int | None
    cuda_reserved_bytes: int | None


class MemorySeries(Payload, kw_only=True):
    kind: ClassVar[str] = "job.memory_series"
    essential: ClassVar[bool] = False
    points: list[MemoryPoint]
    limit_bytes: int
    limited_by: str  # host or cgroup
    cuda_limit_bytes: int | None = None


class MemoryNotice(Payload, kw_only=True):
    """For the console of the running job: memory is running out, or no longer is."""

    kind: ClassVar[str] = "job.memory_notice"
    is_rising: bool
    text: str

    @property
    def console_text(self) -> str:
        return f"warning: memory_growth: {self.text}" if self.is_rising else self.text


# What a save holds. One with both weights and an optimizer's state counts as weights.
WEIGHTS, OPTIMIZER, NO_WEIGHTS = "weights", "optimizer", "other"


class Checkpoint(Payload, kw_only=True):
    """A save or load. One that has no second event, with its duration, never ended."""

    kind: ClassVar[str] = "torch.checkpoint"
    number: int
    op: str
    function: str
    path: str
    is_state: bool  # of the training, and not data or results
    duration_ms: float | None = None
    size_bytes: int | None = None
    modified_ns: int | None = None  # with the size, this tells a file that has been moved
    error: str | None = None
    holds: str | None = None  # None where that is unknown
    keys_digest: int | None = None  # equal for two saves of the same weights
    inode: int | None = None
    is_gone: bool = False  # by the next step, it had been deleted or moved far away
