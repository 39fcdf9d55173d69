"""These events hold the state of the training at a save and after a load, to be compared later."""

from typing import ClassVar, NamedTuple

from distlog.events.codec import Payload

FIRST_RATES = 5  # enough to tell one warm-up from another
# The `op` of a state that follows a save or a load, and holds only weights and their copies.
AFTER_SAVE, AFTER_LOAD = "after_save", "after_load"
_FEW_SAMPLES, _MANY_SAMPLES = 64, 1024
_LONG_ROWS = 1 << 16  # in a longer table, training may have touched few of the rows


def sampled_rows(length: int) -> range:
    """Returns where a tensor is sampled along its longest axis, however it is sharded."""
    most = _MANY_SAMPLES if length > _LONG_ROWS else _FEW_SAMPLES
    return range(0, length, length // most + 1)


class Fingerprint(NamedTuple):
    """Sums up the sampled values in one rank's piece of a tensor."""

    name: str
    shape: list[int]  # of the whole tensor, if the piece's place in it is known
    bits: int  # of one value
    piece: str  # equal for pieces that hold the same part of the tensor
    samples: int  # how many of the whole tensor's it has; 0 if it does not add up with others
    sum: float
    norm: float


class Schedule(NamedTuple):
    """A learning-rate scheduler of torch's."""

    name: str
    position: int  # how often it has been stepped
    length: int  # the position at which it ends, or 0 if it does not say
    period: int = 0  # of one that lowers the rate at fixed distances


class PlaceInData(NamedTuple):
    """Says how far the latest training pass over a DataLoader has got."""

    first_step: int
    batches: int
    length: int | None  # once the pass has run out, this is `batches`
    passes_before: int


class TrainingState(Payload, kw_only=True):
    """Describes the live job as a save begins, or as the first step after a load does."""

    kind: ClassVar[str] = "torch.training_state"
    op: str
    weights: list[Fingerprint] = []
    buffers: list[Fingerprint] = []
    moments: list[Fingerprint] = []  # each is named by its weight, a colon and its own key
    copies: list[Fingerprint] = []  # some weights of the model's untrained copies, such as averages
    without_moments: list[str] = []  # weights whose optimizer has no state for them
    optimizers: list[str] = []  # their classes
    rates: dict[int, float] = {}  # by the optimizer's number
    schedules: list[Schedule] = []
    data: PlaceInData | None = None


class FrequentState(TrainingState, kw_only=True):
    """A job that saves very often must not fill the essential lane."""

    essential: ClassVar[bool] = False


class LoadedTensors(Payload, kw_only=True):
    """Describes what a load before the first step returned, without an optimizer's state."""

    kind: ClassVar[str] = "torch.loaded_tensors"
    path: str
    tensors: list[Fingerprint]
    is_cut: bool = False  # it had more tensors than these
    is_only_tensors: bool = False


class UnmatchedKeys(Payload, kw_only=True):
    """A `load_state_dict` before the first step left both keys and tensors without a partner."""

    kind: ClassVar[str] = "torch.unmatched_keys"
    given: int
    unexpected: int
    first_unexpected: str
    first_missing: str


class FirstRates(Payload, kw_only=True):
    """Holds an optimizer's highest rate in each of its first updates."""

    kind: ClassVar[str] = "torch.first_rates"
    optimizer: int  # they are numbered in the order of their first updates
    rates: list[float]
    base: float  # before any scheduler changed it
