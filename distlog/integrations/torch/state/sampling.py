"""Takes fingerprints that add up over a tensor's shards, whatever the plan and the world size.

A tensor is sampled along one line of its longest axis, at places that depend on its shape alone.
So few ranks hold any of its samples, and a table of any size costs as little as a bias.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from distlog.events.resuming import Fingerprint, sampled_rows
from distlog.integrations.torch import checksums, holdings
from distlog.recording.recorder import active

_RECORDED_REPLICAS = 8  # the first ranks stand for all, which keeps a large job's record small
_TENSORS_A_CALL = 512  # `checksums.take` would thin out the samples of more


class Held(NamedTuple):
    name: str
    tensor: Any
    # Of a plain tensor: the lowest rank that holds the same values, which on rank 0 are the whole.
    # It is None for a shard whose place in the whole is not known.
    holder: int | None = 0


class _Sample(NamedTuple):
    fingerprint: Fingerprint  # without its figures
    values: Any


def is_recorded_rank() -> bool:
    return (active().where().rank or 0) < _RECORDED_REPLICAS


def take(groups: list[list[Held]], use: Callable[[list[list[Fingerprint]]], None]) -> None:
    """Calls `use` with each group's fingerprints. Call this inside `leaves.unseen()`."""
    samples = [(at, one) for at, group in enumerate(groups) for h in group for one in _samples(h)]
    found: list[list[Fingerprint]] = [[] for _ in groups]

    def add(start: int, sums: list[float], norms: list[float]) -> None:
        for (at, fingerprint), total, norm in zip(described[start:], sums, norms, strict=False):
            found[at].append(fingerprint._replace(sum=total, norm=norm))
        if sum(map(len, found)) == len(described):
            use(found)

    described = [(at, sample.fingerprint) for at, sample in samples]  # `add` may hold no tensor
    if not samples:
        use(found)
    for start in range(0, len(samples), _TENSORS_A_CALL):
        values = [sample.values for _, sample in samples[start : start + _TENSORS_A_CALL]]
        checksums.take(values, functools.partial(add, start))


def _samples(held: Held) -> Iterator[_Sample]:
    tensor, place = held.tensor, active().where()
    own = f"rank {place.rank} of {place.world_size}"
    if holdings.is_a(tensor, "ShardedTensor"):
        for shard in tensor.local_shards():
            shape = tensor.metadata().size
            yield from _of_shard(held.name, shard.tensor, shape, shard.metadata.shard_offsets)
    elif holdings.is_distributed(tensor):
        yield from _of_distributed(held.name, tensor, own)
    elif not is_recorded_rank():
        return
    elif held.holder is None:
        yield from _of_unplaced(held.name, tensor, own)
    elif held.holder:
        yield from _of_unplaced(held.name, tensor, f"like rank {held.holder} of {place.world_size}")
    elif (local := holdings.local(tensor)) is not None:
        yield from _of_shard(held.name, local, local.shape, [0] * local.ndim)


def _of_distributed(name: str, tensor: Any, own: str) -> Iterator[_Sample]:
    mesh, local = tensor.device_mesh, tensor._local_tensor
    if holdings.is_a(local, "LocalShardsWrapper"):  # TorchRec's
        for shard, offsets in zip(local.local_shards(), local.local_offsets(), strict=True):
            yield from _of_shard(name, shard, tensor.shape, offsets)
        return
    sizes, offsets = list(tensor.shape), [0] * tensor.ndim
    axes = zip(tensor.placements, mesh.shape, mesh.get_coordinate() or (), strict=False)
    for placement, ranks, coordinate in axes:
        if type(placement).__name__ == "Shard":
            chunk = math.ceil(sizes[placement.dim] / ranks)
            start = min(chunk * coordinate, sizes[placement.dim])
            offsets[placement.dim] += start
            sizes[placement.dim] = min(chunk, sizes[placement.dim] - start)
        elif not placement.is_replicate():
            sizes = [-1]
            break
        elif coordinate and not is_recorded_rank():
            return
    if sizes == list(local.shape):
        yield from _of_shard(name, local, tensor.shape, offsets)
    elif is_recorded_rank():
        yield from _of_unplaced(name, local, f"{own} in {list(mesh.shape)}")


def _of_unplaced(name: str, tensor: Any, piece: str) -> Iterator[_Sample]:
    if (local := holdings.local(tensor)) is not None:
        for fingerprint, values in _of_shard(name, local, local.shape, [0] * local.ndim):
            yield _Sample(fingerprint._replace(piece=piece, samples=0), values)


def _of_shard(
    name: str, tensor: Any, shape: Sequence[int], offsets: Sequence[int]
) -> Iterator[_Sample]:
    """A shard that lies beside the sampled line has a line of its own, which does not add up."""
    local = holdings.local(tensor)
    if local is None or not local.numel() or local.ndim != len(shape):
        return
    shape, offsets = [int(size) for size in shape], [int(offset) for offset in offsets]
    if not shape:
        local, shape, offsets = local.view(1), [1], [0]
    axis = shape.index(max(shape))
    stride = sampled_rows(shape[axis]).step
    along = slice(-offsets[axis] % stride, None, stride)
    values = local[tuple(along if at == axis else 0 for at in range(local.ndim))]
    if len(values):
        piece = "" if list(local.shape) == shape else f"{list(local.shape)} at {offsets}"
        samples = len(values) if sum(offsets) == offsets[axis] else 0
        yield _Sample(Fingerprint(name, shape, 8 * local.itemsize, piece, samples, 0, 0), values)
