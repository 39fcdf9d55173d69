"""These events say what a job's loaders delivered, and what became of the batches."""

from typing import ClassVar

from distlog.events.codec import Payload

TRAINING, EVALUATION = "training", "evaluation"
# The loader had no more batches; the job let go of the iterator, began it anew, or exited.
EXHAUSTED, LEFT = "exhausted", "left"


class LoaderPass(Payload, kw_only=True):
    """Describes a pass over a DataLoader, at its first batch and again at its end.

    The event's step is the first that could use one of its batches.
    """

    kind: ClassVar[str] = "torch.loader_pass"
    essential: ClassVar[bool] = False
    serial: int  # the passes that this process began earlier
    loop: int  # a hash of the stack that began it, which is equal on all ranks
    number: int  # the earlier passes of that loop
    dataset: int  # it tells this process's datasets apart
    site: str | None = None
    length: int | None = None  # in batches, where one of torch's own samplers knows it
    workers: int = 0
    is_persistent: bool = False  # its workers outlive a pass
    is_reused: bool = False  # a loop went over an iterator that had already ended
    start_ms: float = 0  # in `iter(loader)`, which starts the workers
    first_batch_ms: float = 0
    loop_start_ms: float = 0  # those two for all passes of the loop so far, recorded or not
    trained_before: int = 0  # the batches of the last training pass over this dataset
    # The rest are known at its end.
    ending: str | None = None
    batches: int = 0
    steps: int = 0
    use: str | None = None  # None if no model worked on its batches
    no_grad: bool = False  # gradients were off when it was last asked for a batch


class WorkerBatches(Payload, kw_only=True):
    """Holds fingerprints of a training pass's first batches, as several workers made them."""

    kind: ClassVar[str] = "torch.worker_batches"
    essential: ClassVar[bool] = False
    workers: int
    fingerprints: list[int]
    dataset: str
    is_iterable: bool
    site: str | None = None


class IdleStop(Payload, kw_only=True):
    """A pipeline that was to train raised StopIteration, with no step since it last did."""

    kind: ClassVar[str] = "torchrec.idle_stop"
    essential: ClassVar[bool] = False
    pipeline: str
    number: int  # the earlier stops of this kind in this process
    is_unread: bool  # it was given an iterator at its start, and took nothing from it
    is_persistent: bool = False  # that iterator is a DataLoader's, whose workers outlive a pass
    has_recovered: bool = False  # this is no further stop: the pipeline has trained after all
    site: str | None = None


class Handover(Payload, kw_only=True):
    """A pipeline went from evaluation to training. The counts are of all such turns so far."""

    kind: ClassVar[str] = "torchrec.handover"
    essential: ClassVar[bool] = False
    turns: int
    # Of the batches that it still held, and went on to train on:
    leaked: int = 0  # those from the data that it was evaluating
    untraced: int = 0  # those that it fetched while it evaluated, from data that cannot be told
    site: str | None = None
