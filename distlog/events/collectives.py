"""These events give meaning to the numbers in a rank's ledger of collectives."""

from typing import ClassVar

from distlog.events.codec import Part, Payload

# What a numbered `Group` holds.
COLLECTIVES, CREATION, PAIR, ANY_SENDER = "collectives", "creation", "pair", "any_sender"
SPLITS = "splits"  # the making of groups by splitting this one, in which all its ranks take part
UNKNOWN_OP = "unknown"  # C++ issued it, and only the group's sequence number shows that
UNKNOWN_PATTERN = -1
DDP_REDUCTION = "DDP's reduction of gradients"  # a call site's issuer
KNOWN_CALLERS = 3  # calls share a site if the user's line and this many of its callers are the same
_BLOCKING_BACKENDS = ("gloo", "mpi")


def only_enqueues(backend: str) -> bool:
    """Tells whether a call returns at once, as with NCCL, so that the host blocks later."""
    return backend not in _BLOCKING_BACKENDS


class Group(Payload, kw_only=True):
    """A group is one series of calls that its ranks must all make, in one order.

    A process group has one for each of its backends, one for its creation, one for its splits, and
    one for each direction in which two of its ranks send.
    """

    kind: ClassVar[str] = "torch.group"
    number: int  # it may differ between the ranks, unlike the other fields
    name: str
    ranks: str
    backend: str
    holds: str = COLLECTIVES
    sender: int | None = None
    generation: int = 0  # names repeat after destroy_process_group
    timeout_seconds: float | None = None
    mesh_axis: str | None = None  # what a DeviceMesh calls it


class CallSite(Payload, kw_only=True):
    """A call site holds what stays the same each time that one line makes one kind of call."""

    kind: ClassVar[str] = "torch.call_site"
    number: int
    group: int
    op: str
    dtype: str | None = None
    first_values: int | None = None  # in the tensor of its first call
    root: int | None = None
    issuer: str | None = None  # what makes the call from C++, such as DDP's gradient reduction
    site: str | None = None  # the innermost line of the user's code
    via: str | None = None  # the library function that this line called
    stack: list[str] = []  # without torch's frames
    in_handler: bool = False  # first made in an `except` or `finally` block
    in_thread: bool = False
    joined: bool = False  # by a rank that has run out of data under `join()`
    blocking: bool = False  # a send or receive that must end before the rank's next call begins
    batched: bool = False  # a send or receive that starts together with others


class Patterns(Payload, kw_only=True):
    """Lists the steps at which a rank began to make other calls than in the step before."""

    kind: ClassVar[str] = "torch.collective_patterns"
    serial: int
    changes: list[tuple[int, int]]  # the step, and its pattern's number
    new: dict[str, list[tuple[int, int]]] = {}  # by number: each call site and its count


class FrequentPatterns(Patterns, kw_only=True):
    essential: ClassVar[bool] = False


class Loop(Payload, kw_only=True):
    """The lines of the training loop. Only runs of format 2 have it, and no finding uses it."""

    kind: ClassVar[str] = "job.loop"
    file: str
    first_line: int
    last_line: int


class DataEnd(Payload, kw_only=True):
    """A pipeline, which reads ahead of its steps, found its iterator empty."""

    kind: ClassVar[str] = "torchrec.data_end"


class FrequentDataEnd(DataEnd, kw_only=True):
    essential: ClassVar[bool] = False


class LoaderEnd(Payload, kw_only=True):
    """A DataLoader had no more batches, at the end of a pass in which steps were made."""

    kind: ClassVar[str] = "torch.loader_end"


class FrequentLoaderEnd(LoaderEnd, kw_only=True):
    essential: ClassVar[bool] = False


class FlightEntry(Part, kw_only=True):
    position: int
    op: str
    sizes: list[list[int]]
    dtypes: list[str]


class FlightEntries(Payload, kw_only=True):
    """Holds what the Flight Recorder knows of a group's latest calls, if C++ issued them."""

    kind: ClassVar[str] = "torch.flight_entries"
    essential: ClassVar[bool] = False
    group: int
    entries: list[FlightEntry]


class WaitTimes(Payload, kw_only=True):
    """Says how long the rank waited in collectives, in some of its steps."""

    kind: ClassVar[str] = "torch.wait_times"
    essential: ClassVar[bool] = False
    clock: str  # host or device
    steps: list[tuple[int, float, float]]  # the step, its length and the wait, in ms
