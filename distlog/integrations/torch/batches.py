"""Fingerprints the batches that the root model trains on, whatever yields them."""

import itertools
import sys
import weakref
import zlib
from collections.abc import Iterator
from typing import Any

from distlog.events.layout import WholeBatch
from distlog.events.learning import Batch, Epoch
from distlog.integrations.process import stacks
from distlog.integrations.torch import layout, readback
from distlog.integrations.torch.tensors import leaves, pieces
from distlog.recording.guard import guarded
from distlog.recording.integration import Integration
from distlog.recording.patching import subscribe
from distlog.recording.recorder import active

_MAX_TENSORS, _MAX_VALUES = 8, 1 << 15
_EPOCH_BATCHES, _MAX_EPOCHS = 4, 64
_CALLS_A_BATCH = 4
_SHUFFLING = ("RandomSampler", "SubsetRandomSampler", "WeightedRandomSampler")


class _Epochs:
    def __init__(self) -> None:
        self.is_wanted = False
        self._begun: tuple[Any, Epoch, int] | None = None
        self._loaders: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._count = self._batches = self._loader_count = self._patience = 0

    def begin(self, iterator: Any, loader: Any, *args: Any, **kwargs: Any) -> None:
        sampler = getattr(loader.batch_sampler, "sampler", loader.sampler)
        kinds = {cls.__name__ for cls in type(sampler).__mro__}
        if "DistributedSampler" in kinds:
            shuffles = bool(getattr(sampler, "shuffle", False))
        else:
            shuffles = not kinds.isdisjoint(_SHUFFLING)
        if self._count >= _MAX_EPOCHS or not hasattr(iterator, "_num_yielded"):
            return
        if loader not in self._loaders:
            self._loaders[loader], self._loader_count = self._loader_count, self._loader_count + 1
        event = Epoch(number=0, loader=self._loaders[loader], shuffles=shuffles)
        event.site, event.divisions = stacks.own_line(sys._getframe()), _divisions(loader)
        if _has_torchs_order(sampler):
            event.order = [int(sampler.seed), int(sampler.epoch)]
        self._begun, self._batches = (weakref.ref(iterator), event, iterator._num_yielded), 0
        self.is_wanted, self._patience = True, 1

    def of_this_batch(self) -> int | None:
        """A loader that has ended, or stands still, was for evaluation."""
        if not (self.is_wanted and self._begun):
            return None
        held, event, before = self._begun
        yielded = getattr(held(), "_num_yielded", before)
        if yielded == before:  # a script may call the model twice, or fetch several batches ahead
            self._patience -= 1
            self.is_wanted = self._patience > 0
            return None
        self._begun, self._batches = (held, event, yielded), self._batches + 1
        self._patience = max(yielded - before, _CALLS_A_BATCH)
        self.is_wanted = self._batches < _EPOCH_BATCHES
        if self._batches == 1:
            event.number, self._count = self._count, self._count + 1
            active().observe(event)
        return event.number


def _divisions(loader: Any) -> list[int]:
    found, batches = [], loader.batch_sampler
    if type(batches).__name__ == "BatchSamplerShard":  # Accelerate's
        found, batches = [int(batches.num_processes)], batches.batch_sampler
    sampler = getattr(batches, "sampler", loader.sampler)
    if _has_torchs_order(sampler):
        found.append(int(sampler.num_replicas))
    return found


def _has_torchs_order(sampler: Any) -> bool:
    """A subclass with an order of its own may draw it from anything, and may divide nothing."""
    method = getattr(type(sampler), "__iter__", None)
    return getattr(method, "__qualname__", "") == "DistributedSampler.__iter__"


epochs = _Epochs()
_has_embedding: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()  # by root


def _attach(module: Any) -> None:
    subscribe(module.DataLoader, "__iter__", after=epochs.begin)
    active().on_fork.append(epochs.__init__)  # type: ignore[misc]


@guarded
@leaves.unseen()
def see(root: Any, args: Any, kwargs: Any) -> None:
    epoch, step = epochs.of_this_batch(), active().steps.number
    samples = active().timeline.batch_size = _batch_size([args, kwargs])
    if INTEGRATION.is_disabled:
        return
    event = Batch(fingerprint=0, replicas=layout.built.other_data, epoch=epoch, samples=samples)
    event.tokens = _tokens(root, args, kwargs)
    record_fingerprint([args, kwargs], event, step)


def record_fingerprint(inputs: Any, event: Batch | WholeBatch, step: int | None) -> None:
    """Records the event once the inputs' fingerprint is in it."""
    tensors = list(itertools.islice(_tensors(inputs), _MAX_TENSORS))
    waiting = len(tensors)

    def add(sample: Any) -> None:
        nonlocal waiting
        # A sum, since those on the host come before those on a GPU.
        event.fingerprint += zlib.crc32(sample.numpy())
        waiting -= 1
        if not waiting:
            active().observe(event, step)

    for tensor in tensors:
        readback.on_host(pieces.sample(tensor, _MAX_VALUES), add)


@leaves.unseen()
def fingerprint_on_host(batch: Any) -> int:
    """Leaves out the tensors that are on a GPU."""
    tensors = itertools.islice((one for one in _tensors(batch) if one.is_cpu), _MAX_TENSORS)
    return sum(zlib.crc32(pieces.sample(tensor, _MAX_VALUES).numpy()) for tensor in tensors)


def _tokens(root: Any, args: Any, kwargs: Any) -> int:
    """A model with an embedding is given tokens if its first input is a matrix of integers."""
    torch = sys.modules["torch"]
    inputs = [kwargs.get("input_ids"), args, kwargs]
    _, kind, first = next(leaves.leaves(inputs), ("", "", args))
    if kind != leaves.TENSOR or first.is_nested or first.ndim != 2:
        return 0
    if root not in _has_embedding:
        _has_embedding[root] = any("Embedding" in type(m).__name__ for m in root.modules())
    is_ids = first.dtype in (torch.int32, torch.int64) and _has_embedding[root]
    return first.numel() if is_ids else 0


def _batch_size(inputs: Any) -> int:
    """A KeyedJaggedTensor knows it. Else it is taken to be the first tensor's first dimension."""
    rows = []
    for _, kind, leaf in leaves.leaves(inputs):
        if kind == leaves.KEYED_JAGGED and type(vars(leaf).get("_stride")) is int:
            return leaf._stride
        if kind == leaves.TENSOR and not leaf.is_nested and leaf.ndim:
            rows.append(leaf.size(0))  # a lazy parameter refuses `shape`
    return rows[0] if rows else 0


def _tensors(inputs: Any) -> Iterator[Any]:
    for _, kind, leaf in leaves.leaves(inputs):
        if kind != leaves.LAZY:
            tensor = leaf if kind == leaves.TENSOR else leaf.values()
            if leaves.is_readable(tensor) and tensor.numel():
                yield tensor


INTEGRATION = Integration("torch.batches", {"torch.utils.data.dataloader": _attach})
