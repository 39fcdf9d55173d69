"""These events say where a rank's time and memory go."""

import collections
from typing import ClassVar, NamedTuple

from distlog.events.codec import Payload

# What a rank can be doing. A call that is made in one of the last five belongs to it.
PARTS = ("other", "compute", "data", "communication", "evaluation", "checkpoint", "compile")
OTHER, COMPUTE, DATA, COMMUNICATION, EVALUATION, CHECKPOINT, COMPILE = range(len(PARTS))
IN_A_STEP = (DATA, COMMUNICATION, COMPUTE, OTHER)
BESIDE_A_STEP = (EVALUATION, CHECKPOINT, COMPILE)  # a step's length leaves these out
# What can pause a rank in a step.
COLLECTING, COMPILING, PRUNING = "garbage_collection", "compile", "itep_pass"
STARTING_WORKERS = "starting_workers"
HOST, DEVICE = "host", "device"  # whose clock it is
SAVE, LOAD = "save", "load"
MOST_LENGTHS, _MOST_LINES, _MOST_PAUSES = 20, 12, 32  # in one window; the last for each cause
_GOLDEN = 0.6180339887  # its multiples are spread evenly, whatever the period of a pause


class Sampled(NamedTuple):
    """Looks at the stack that found the same. Parts are given by their place in PARTS."""

    measured: int
    told: int  # by the stack
    line: str  # of the user's own code
    looks: int
    ms: float  # the time that they stand for


def folded(samples: list[Sampled]) -> list[Sampled]:
    """Adds up equal looks. The rarer lines lose their name, and keep their part."""
    ms_by_line: dict[str, float] = collections.defaultdict(float)
    for sample in samples:
        ms_by_line[sample.line] += sample.ms
    named = sorted(ms_by_line, key=ms_by_line.__getitem__, reverse=True)[:_MOST_LINES]
    totals: dict[tuple[int, int, str], tuple[int, float]] = {}
    for sample in samples:
        key = sample.measured, sample.told, sample.line if sample.line in named else ""
        looks, ms = totals.get(key, (0, 0.0))
        totals[key] = looks + sample.looks, ms + sample.ms
    return [Sampled(*key, looks, round(ms, 1)) for key, (looks, ms) in totals.items()]


class StepWaits(NamedTuple):
    """How long the rank waited for collectives in one timed step, and what else it did."""

    step: int
    clock: str
    step_ms: float
    groups_ms: dict[str, float]  # by the number of the `torch.group`
    data_ms: float | None = None  # None in runs that have none of the following
    forward_ms: float = 0  # these two are compute, and the second includes the optimizer's
    backward_ms: float = 0
    # The host's clock measures these two, whichever `clock` the others have.
    paused_ms: float = 0  # its `StepPause`s, but for compiling
    cpu_wait_ms: float = 0
    input_values: int = 0  # in the tensors that the root model was given


class StepPause(NamedTuple):
    """Something held the rank up in a step, whether or not that step was timed."""

    step: int
    cause: str
    ms: float
    step_ms: float  # of the whole step, with the pause


def thinned_pauses(pauses: list[StepPause]) -> list[StepPause]:
    """Keeps pauses by their steps' numbers alone, so that the ranks keep the same steps."""
    kept: dict[str, list[StepPause]] = collections.defaultdict(list)
    for pause in sorted(pauses, key=lambda pause: pause.step * _GOLDEN % 1):
        kept[pause.cause].append(pause)
    return sorted(pause for of_cause in kept.values() for pause in of_cause[:_MOST_PAUSES])


class DeviceStep(NamedTuple):
    """One timed step, as a GPU's compute stream spent it."""

    step: int
    spent_ms: list[float]  # in the order of PARTS


class TimeWindow(Payload, kw_only=True):
    """All of a rank's time since its last window, or since its process began.

    A step lasts until the next one begins. The event's step is the window's last.
    """

    kind: ClassVar[str] = "job.time"
    essential: ClassVar[bool] = False
    number: int
    end_us: int
    steps: int
    spent_ms: list[float]  # by the host's clock, in the order of PARTS; older runs lack the last
    # The steps less what is `BESIDE_A_STEP`. Of many, evenly spaced quantiles.
    lengths_ms: list[float] = []
    longest_ms: float = 0  # the longest step, with what is beside it
    phases_ms: dict[str, float] = {}  # such as forward, without what is beside a step
    pipeline_ms: dict[str, float] = {}  # the phases that TorchRec names, in `pipeline_steps` steps
    pipeline_steps: int = 0
    samples: int = 0  # that it trained on
    sampled: list[Sampled] = []
    looks: int = 0  # at the stack, and no more than a few for each step
    waiting_looks: int = 0  # those of the `looks` that found it waiting in a collective
    pauses: list[StepPause] = []  # of many, a sample
    pauses_ms: dict[str, float] = {}  # all of them, by cause
    cpu_wait_ms: float = 0  # for which the training thread could have run, but had no CPU
    workers_cpu_wait_ms: float = 0  # the same for one of its DataLoader's workers
    # A GPU's steps are read late, so these two may be of an earlier window's steps.
    waits: list[StepWaits] = []
    device_steps: list[DeviceStep] = []
    device_ms: list[float] = []  # only format 2 has it: `device_steps`, added up


class Loader(Payload, kw_only=True):
    """A DataLoader has begun its first pass."""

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
    """Tells the running job's console that memory is running out, or no longer is."""

    kind: ClassVar[str] = "job.memory_notice"
    is_rising: bool
    text: str

    @property
    def console_text(self) -> str:
        return f"warning: memory_growth: {self.text}" if self.is_rising else self.text


# What a save holds. One with both weights and an optimizer's state counts as weights.
WEIGHTS, OPTIMIZER, NO_WEIGHTS = "weights", "optimizer", "other"


class Checkpoint(Payload, kw_only=True):
    """Describes a save or load. One that has no second event, with its duration, never ended."""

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
