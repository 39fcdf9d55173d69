"""Any job has these events: log lines, its start and end, steps and failures."""

from typing import Any, ClassVar, NamedTuple

from distlog.events.codec import Part, Payload
from distlog.events.metrics import OpenWindow, Waiting

BUILT_IN_PREFIXES = ("job.", "torch.", "torchrec.")
NO_LAUNCHER = "none"
TRACEBACK = "Traceback (most recent call last):"
DEAD_THREAD_STEPS = 10  # a dead producer thread is felt once its queue has run dry


class Log(Payload, kw_only=True):
    kind: ClassVar[str] = "log"
    essential: ClassVar[bool] = False
    level: str
    message: str
    source: str  # logging, loguru, warnings, stdout, stderr or native
    levelno: int | None = None  # only for a level of the user's own
    logger: str | None = None
    site: str | None = None
    traceback: str | None = None
    extra: Any = None


class Span(Payload, kw_only=True):
    kind: ClassVar[str] = "job.span"
    essential: ClassVar[bool] = False
    name: str
    duration_ms: float
    arguments: Any = None
    result: Any = None
    error: str | None = None


class Abilities(Part, kw_only=True):
    """Says what a launcher does for its ranks. Other code asks this, and never for its name."""

    sees_exit_codes: bool = False  # distlog runs in the ranks' parent, and records how each ends
    names_the_run: bool = False  # before its ranks start, so they need not agree on one
    runs_node_process: bool = False  # which watches the ranks, ships their record and ends the job
    restarts_ranks: bool = False
    outlives_ranks: bool = False  # and gives the verdict, though it is not their parent


class SlurmJob(Part, kw_only=True):
    id: str
    nodes: str  # as Slurm writes them: gpu[01-04]
    restarts: int = 0
    started: int | None = None  # this and the next in seconds since 1970
    ends: int | None = None  # its time limit, as that stood when it started


class Start(Payload, kw_only=True):
    """A launcher starts its ranks, or a rank with no launcher opens its record."""

    kind: ClassVar[str] = "job.start"
    launcher: str
    abilities: Abilities | None = None
    command: list[str]
    cwd: str
    world_size: int
    versions: dict[str, str]
    environment: dict[str, str]
    slurm: SlurmJob | None = None


class Node(Payload, kw_only=True):
    kind: ClassVar[str] = "job.node"
    node: int
    nodes: int
    host: str
    ranks: list[int]


class Process(Payload, kw_only=True):
    kind: ClassVar[str] = "job.process"
    host: str
    pid: int
    child: bool = False


class ProcessGroup(Payload, kw_only=True):
    kind: ClassVar[str] = "torch.process_group"
    backend: str
    world_size: int


class Model(Payload, kw_only=True):
    kind: ClassVar[str] = "torch.model"
    name: str
    wrapper: str  # empty if it has none

    @property
    def text(self) -> str:
        return f"{self.name} in {self.wrapper}" if self.wrapper else self.name


class Steps(Payload, kw_only=True):
    """Holds the host times of the `count` steps that end with the event's step."""

    kind: ClassVar[str] = "job.steps"
    essential: ClassVar[bool] = False
    count: int
    total_ms: float
    max_ms: float
    phases_ms: dict[str, float]


class Collectives(Part, kw_only=True):
    """Counts a rank's collectives, summed over its process groups."""

    enqueued: int
    completed: int
    knows_completed: bool = True  # with no Flight Recorder, `completed` only repeats `enqueued`
    waits_on_host: bool = False  # the kernel then showed that the rank does not wait for its GPU
    last: str | None = None
    unfinished: dict[str, int] = {}  # on the GPU, by the number of each group where that is known


class Snapshot(Part, kw_only=True):
    """A snapshot holds what a rank's watchdog thread last saw."""

    us: int = 0
    paused_seconds: float = 0.0
    stack: list[str] = []
    collectives: Collectives | None = None
    positions: dict[str, int] = {}  # how many calls the rank has issued, by its group's number
    waiting: bool = False
    peak_rss_bytes: int = 0
    cuda_allocated_bytes: int | None = None
    cuda_reserved_bytes: int | None = None


class LedgerEntry(NamedTuple):
    site: int
    position: int  # in its group, from 1
    calls: int  # more than 1 for a run of calls that C++ issued
    step: int  # -1 before the first
    us: int
    state: int
    values: int  # what all ranks must agree on, or -1
    received: int  # values, in an all-to-all with split sizes; else -1
    shape: list[int]


class Ledger(Part, kw_only=True):
    """A ledger lists a rank's latest collectives, sends and receives, oldest first."""

    entries: list[LedgerEntry] = []
    older: list[LedgerEntry] = []  # a few calls from before `entries`, with gaps between them
    inside: LedgerEntry | None = None  # the C++ code that it is in, which may issue more
    is_whole: bool = True  # no entry has been overwritten
    pattern_events: int = 0
    digest: str | None = None  # with no entries, it stands for the ledger that has this digest


class RankState(Part, kw_only=True):
    """Holds what was read from a rank's progress record."""

    step: int | None = None
    phase: str = "setup"
    beats: int = 0
    dropped_to_seq: int = 0
    snapshot: Snapshot | None = None
    ledger: Ledger | None = None  # only at a stall and at the end
    metrics: list[Waiting] = []  # only at the end
    open_windows: list[OpenWindow] = []  # their values came before those of `metrics`

    @property
    def current_step(self) -> int | None:
        """Returns the step being worked on. Once a step is complete, that is the next one."""
        return self.step + 1 if self.step is not None and self.phase == "between" else self.step


class Failure(Payload, kw_only=True):
    kind: ClassVar[str] = "job.exception"
    # uncaught, thread, exiting: in hand at sys.exit, or handling: in an `except` or `finally` block
    origin: str
    type: str
    message: str
    traceback: str
    stack: list[str]
    causes: list[str] = []
    thread: str | None = None
    state: RankState


class Stall(Payload, kw_only=True):
    kind: ClassVar[str] = "job.stall"
    rank: int
    idle_seconds: float
    responsive: bool
    state: RankState


class Pause(Stall, kw_only=True):
    """A rank on another node stands still. Its peers may time out before that counts as a stall."""

    kind: ClassVar[str] = "job.pause"
    essential: ClassVar[bool] = False


class Overdue(Stall, kw_only=True):
    """A rank has stood still for nearly its NCCL timeout. It may go on before its abort."""

    kind: ClassVar[str] = "job.overdue"


class Resumed(Payload, kw_only=True):
    kind: ClassVar[str] = "job.resumed"
    rank: int
    after: str  # pause, stall or exception


class ExitCall(Payload, kw_only=True):
    """The rank called sys.exit or os._exit with a code other than 0."""

    kind: ClassVar[str] = "job.exit_call"
    function: str
    stack: list[str]


class Waits(Payload, kw_only=True):
    """Counts how often the rank was found waiting in a collective, and where it was otherwise."""

    kind: ClassVar[str] = "job.waits"
    essential: ClassVar[bool] = False
    steps: int
    samples: int
    waiting: int
    busy_at: dict[str, int]


class MemorySample(Part, kw_only=True):
    us: int
    rss_bytes: int
    limit_bytes: int
    available_bytes: int
    limited_by: str  # host or cgroup


class Memory(Payload, kw_only=True):
    kind: ClassVar[str] = "job.memory"
    rank: int
    samples: list[MemorySample]
    oom_kills: int


class Finish(Payload, kw_only=True):
    """The process reached the end of its Python code."""

    kind: ClassVar[str] = "job.finish"
    phase: str


class Exit(Payload, kw_only=True):
    """Says how a rank's process ended, as its launcher or its watcher saw it."""

    kind: ClassVar[str] = "job.exit"
    rank: int
    code: int | None = None  # negative for a signal, and None where it is not known
    stopped_by_launcher: bool = False
    state: RankState | None = None
    writer: str | None = None  # whose state that is
    fault_stack: list[str] = []
    abort_message: str | None = None  # what native code printed before a SIGABRT
    segment_bytes: dict[str, int] = {}


class Stopped(Payload, kw_only=True):
    """The launcher itself got a signal. With no agent, a watcher or Lightning's handler did."""

    kind: ClassVar[str] = "job.stopped"
    signal: str
    first_rank: int  # of its node


class SlurmStop(Payload, kw_only=True):
    """Slurm said that it was ending the job."""

    kind: ClassVar[str] = "job.slurm_stop"
    cause: str | None = None  # time limit or preemption


class LaunchFailure(Payload, kw_only=True):
    """The launcher gave up before it had started a rank."""

    kind: ClassVar[str] = "job.launch_failure"
    type: str
    message: str
    traceback: str
    host: str
    nodes: int  # that it needed
    ranks_per_node: int
    node: int | None = None  # its own number, if that is fixed
    arrived: list[str] = []  # the hosts that it saw at the rendezvous, one for each node


class End(Payload, kw_only=True):
    """The job is over, and no attempt follows."""

    kind: ClassVar[str] = "job.end"


class Gather(Payload, kw_only=True):
    kind: ClassVar[str] = "job.gather"


class Clock(Payload, kw_only=True):
    """Adding `offset_us` to these ranks' times gives the time on rank 0's node."""

    kind: ClassVar[str] = "job.clock"
    ranks: list[int]
    offset_us: int


class Integrations(Payload, kw_only=True):
    """A rank lists all integrations when it starts to record, and later each one that attaches."""

    kind: ClassVar[str] = "job.integrations"
    attached: list[str] = []
    waiting: list[str] = []  # for their library to be imported
    disabled: list[str] = []
    hot_core: str | None = None  # its language


class Unavailable(Payload, kw_only=True):
    kind: ClassVar[str] = "job.unavailable"
    hook: str
    reason: str
    integration: str | None = None


class Interrupted(Payload, kw_only=True):
    """Stands in for an event whose recording a signal handler cut short by raising."""

    kind: ClassVar[str] = "job.interrupted"


class Limit(Payload, kw_only=True):
    """Something happened too often for each time to be recorded."""

    kind: ClassVar[str] = "job.limit"
    what: str


class InternalError(Payload, kw_only=True):
    kind: ClassVar[str] = "job.error"
    where: str
    error: str
    traceback: str
