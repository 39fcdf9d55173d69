"""Counts ids in pieces, with no sync. A GPU hashes its large batches, and the host the rest."""

import base64
import functools
import itertools
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from distlog.events.ids import ROW_BLOCKS, ShardIds
from distlog.integrations.torch import readback
from distlog.integrations.torch.tensors import leaves, pieces
from distlog.integrations.torchrec import jagged

_PIECE_IDS = pieces.MAX_VALUES // 2  # the temporaries take 32 bytes an id
_LEAST_IDS_FOR_A_GPU = 1 << 14  # a host hashes fewer in less time than it takes to launch kernels
_MAX_SHARDS_ON_GPUS = 512  # whose slots take 4 MiB; the host hashes the ids of any more
_MAX_WAITING_BATCHES, _MAX_WAITING_IDS_A_SHARD = 64, 1 << 13
_MIXER = 0xBF58476D1CE4E5B9 - (1 << 64)  # SplitMix64's
# How many lookups of a key in a batch are picked for the hottest ids: many at first, then few.
_EARLY_PICKS, _LEAST_PICKS, _MAX_PICKS = 4096, 12, 1 << 18
_MAX_SAMPLED_FROM_A_GPU = 4096  # in a batch; a host cannot keep up with more
_HOT_IDS = 32
_shards_on_gpus = 0


class Wrapping(NamedTuple):
    """ITEP's ids may go beyond the row-wise blocks. FBGEMM deals those out by their remainder."""

    block: int
    shards: int
    place: int


class CountedShard(NamedTuple):
    table: str
    row_offset: int
    first_id: int
    id_range: int | None
    is_replica: bool
    wrapping: Wrapping | None = None

    def whole_ids(self, ids: Any) -> Any:
        """A row-wise shard gets its ids counted from its own first."""
        whole = ids + self.first_id
        if wrapping := self.wrapping:
            beyond = ids >= wrapping.block
            whole[beyond] = ids[beyond] * wrapping.shards + wrapping.place
        return whole


class _Batch(NamedTuple):
    """Holds a batch, or a piece of one. A key's end may lie before or after a piece."""

    ids: Any
    key_ends: Any


class Counter:
    """Counts the batches of one lookup, whose keys are always the same."""

    def __init__(self, shard_by_key: list[CountedShard | None]) -> None:
        self._shards = list(dict.fromkeys(filter(None, shard_by_key)))
        # One more place, which is never read, takes the keys that nobody asked for and the padding.
        places = {shard: place for place, shard in enumerate(self._shards)}
        self._place_by_run = [places[s] if s else len(places) for s in (*shard_by_key, None)]
        self._waiting: list[_Batch] = []  # on the host
        self._waiting_ids = self._batches = self._first_level = 0
        self._host_slots: Any = None
        self._gpu_slots: Any = None
        self._last_ends: Any = None
        self._streams: list[Any] = []

    def add(self, features: Any) -> None:
        ids = features.values()
        has_our_keys = len(features.keys()) == len(self._place_by_run) - 1
        if not (ids.numel() and has_our_keys and leaves.is_readable(ids)):
            return
        if self._host_slots is None:
            self._start(ids)
        self._last_ends = ends = jagged.key_ends(features)
        is_for_gpu = self._is_for_gpu(ids)
        for start, piece in pieces.with_starts(ids, _PIECE_IDS):
            batch = _Batch(piece, ends - start if start else ends)
            if is_for_gpu:
                readback.all_on_host(self._hash([batch], self._gpu_slots), self._share_out_of_gpu)
            else:
                readback.all_on_host(list(batch), self._wait)

    def summarise(self, use: Callable[[list[ShardIds]], None]) -> None:
        """Launches no kernel, since it is also called at the exit."""
        if self._host_slots is None:
            return

        def finish(copies: list[Any]) -> None:
            self._count_waiting()
            slots = functools.reduce(sys.modules["torch"].minimum, copies[1:], self._host_slots)
            by_shard = slots.numpy().reshape(len(self._shards) + 1, -1)[:-1]
            parts = zip(self._shards, self._streams, by_shard, strict=True)
            use(list(itertools.starmap(_summary, parts)))

        # Any copy from the batches' device arrives after those of the batches themselves.
        gpu_slots = [] if self._gpu_slots is None else [self._gpu_slots]
        readback.all_on_host([self._last_ends, *gpu_slots], finish)

    def _start(self, ids: Any) -> None:
        from distlog.sketches import reuse, stream  # NumPy is imported only if needed

        while ids.is_cuda and self._first_level < reuse.LEVELS - 1:
            if len(ids) / reuse.THINNING ** (self._first_level + 1) <= _MAX_SAMPLED_FROM_A_GPU:
                break
            self._first_level += 1
        self._streams = [
            stream.Stream(shard.id_range, ROW_BLOCKS, self._first_level) for shard in self._shards
        ]
        self._host_slots = self._empty_slots("cpu")

    def _is_for_gpu(self, ids: Any) -> bool:
        """Makes the slots on the GPU when the first batch needs them."""
        global _shards_on_gpus
        if not ids.is_cuda or len(ids) < _LEAST_IDS_FOR_A_GPU:
            return False
        places = len(self._shards) + 1
        if self._gpu_slots is None and _shards_on_gpus + places <= _MAX_SHARDS_ON_GPUS:
            self._gpu_slots = self._empty_slots(ids.device)
            _shards_on_gpus += places
        return self._gpu_slots is not None

    def _empty_slots(self, device: Any) -> Any:
        from distlog.sketches import distinct

        torch, size = sys.modules["torch"], (len(self._shards) + 1) * distinct.SLOTS
        with torch.inference_mode(False):  # the slots outlive an evaluation
            return torch.full((size,), distinct.EMPTY, dtype=torch.uint8, device=device)

    def _wait(self, copies: list[Any]) -> None:
        """Small tensor operations cost more than their work, so batches wait for each other."""
        ids, key_ends = copies
        if self._waiting_ids + len(ids) > _PIECE_IDS:
            self._count_waiting()
        # Copies, since FBGEMM and ITEP overwrite ids in place, and pinned memory is scarce.
        int64 = sys.modules["torch"].int64
        self._waiting.append(_Batch(ids.to(int64, copy=True), key_ends.to(int64, copy=True)))
        self._waiting_ids += len(ids)
        has_enough_ids = self._waiting_ids >= _MAX_WAITING_IDS_A_SHARD * len(self._shards)
        if has_enough_ids or len(self._waiting) >= _MAX_WAITING_BATCHES:
            self._count_waiting()

    def _count_waiting(self) -> None:
        waiting, self._waiting, self._waiting_ids = self._waiting, [], 0
        if waiting:
            self._share_out(self._hash(waiting, self._host_slots))

    def _hash(self, batches: list[_Batch], slots: Any) -> list[Any]:
        """Updates `slots`. Returns the ids, which of them are sampled, and the runs' lengths."""
        from distlog.sketches import distinct, reuse, stream

        torch = sys.modules["torch"]
        ids = torch.cat([batch.ids for batch in batches]) if batches[1:] else batches[0].ids.long()
        runs = _runs(batches)
        hashes = ids * stream.GOLDEN
        is_sampled = hashes < reuse.highest_sampled_hash(reuse.THINNING ** (self._first_level + 1))
        for shift, factor in ((30, _MIXER), (27, stream.GOLDEN)):  # one fails on packed ids
            hashes ^= hashes >> shift
            hashes *= factor
        hashes >>= 64 - distinct.SLOT_BITS - distinct.HASH_BITS
        as_floats = hashes.int().bitwise_and_((1 << distinct.HASH_BITS) - 1).float()
        exponents = as_floats.view(torch.int32).bitwise_right_shift_(distinct.MANTISSA_BITS).byte()
        del as_floats
        slot_of = hashes.bitwise_right_shift_(distinct.HASH_BITS).bitwise_and_(distinct.SLOTS - 1)
        places = readback.to_device(self._place_by_run * len(batches), ids)
        slot_of.add_(
            places.repeat_interleave(runs.flatten(), output_size=len(ids)), alpha=distinct.SLOTS
        )
        slots.scatter_reduce_(0, slot_of, exponents, "amin")
        return [ids, is_sampled, runs]

    def _share_out_of_gpu(self, hashed: list[Any]) -> None:
        self._count_waiting()  # a cache's misses depend on the order of the batches
        self._share_out(hashed)

    def _share_out(self, hashed: list[Any]) -> None:
        """Hands each shard its samples. A GPU sends all ids, as a sample's size takes a sync."""
        import numpy as np

        ids, is_sampled, by_batch = (tensor.numpy() for tensor in hashed)
        self._batches += len(by_batch)
        filled = np.flatnonzero(by_batch)
        runs = by_batch.ravel()[filled]
        places = np.tile(np.array(self._place_by_run, np.uint16), len(by_batch))[filled]
        room = _MAX_PICKS // max(len(runs), 1)
        picks = max(min(_EARLY_PICKS // self._batches, room), _LEAST_PICKS)
        by_place = ids.take(_evenly_spaced(runs, picks, self._batches), mode="clip")
        is_picked = np.arange(picks) < runs[:, None]
        weights = np.broadcast_to(np.maximum(runs / picks, 1)[:, None], by_place.shape)

        sampled = np.flatnonzero(is_sampled)
        place_of_sampled = places.repeat(np.diff(sampled.searchsorted(runs.cumsum()), prepend=0))
        ends = np.bincount(place_of_sampled, minlength=len(self._shards)).cumsum()
        by_hash = np.split(ids[sampled[np.argsort(place_of_sampled, kind="stable")]], ends)
        for place in np.unique(places[places < len(self._shards)]).tolist():
            of_shard = np.flatnonzero(places == place)
            picked = is_picked[of_shard]
            self._streams[place].add(
                int(runs[of_shard].sum()),
                by_hash[place],
                self._shards[place].whole_ids(by_place[of_shard][picked]),
                weights[of_shard][picked],
            )


def _runs(batches: list[_Batch]) -> Any:
    """A run is one key's ids in one batch. A batch's last run is what pads its values."""
    torch = sys.modules["torch"]
    sizes = readback.to_device([len(batch.ids) for batch in batches], batches[0].ids)[:, None]
    ends = torch.stack([batch.key_ends for batch in batches]).clamp_(min=0).minimum(sizes)
    ends = ends.cummax(1).values  # the job's bad lengths must not crash a kernel of ours
    return torch.cat([torch.zeros_like(sizes), ends, sizes], 1).diff()


def _evenly_spaced(runs: Any, picks: int, turn: int) -> Any:
    """Picks `picks` positions in each run, so a light table gets as many. A short run gives all."""
    import numpy as np

    numbers = np.arange(picks)
    # One in each part of the run, at a place that is in step with no bag's length.
    within = (numbers + np.arange(turn, turn + len(runs))[:, None] * 7919) * 40503 % 65536
    spaced = (numbers * 65536 + within) * runs[:, None] // (picks * 65536)
    return (runs.cumsum() - runs)[:, None] + np.where(runs[:, None] > picks, spaced, numbers)


def _summary(shard: CountedShard, stream: Any, slots: Any) -> ShardIds:
    from distlog.sketches import distinct

    stream.settle()
    registers = distinct.registers(slots)
    ids = min(distinct.estimate(registers), stream.lookups)
    return ShardIds(
        table=shard.table,
        row_offset=shard.row_offset,
        lookups=stream.lookups,
        distinct_ids=round(ids),
        registers=base64.b64encode(registers.tobytes()).decode() if shard.is_replica else "",
        hot_ids=stream.hottest.top(_HOT_IDS),
        misses=stream.reuse.misses(ids, stream.lookups),
        by_lookups=stream.reuse.by_lookups(ids),
        row_blocks=[round(lookups) for lookups in stream.row_blocks.tolist()],
    )
