"""Hashes and samples ids on their device, with no sync. Only samples go to the host."""

import base64
import itertools
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from distlog.events.ids import ROW_BLOCKS, ShardIds
from distlog.integrations.torch import readback
from distlog.integrations.torchrec import jagged

_MAX_WAITING_BATCHES, _MAX_WAITING_IDS_A_SHARD = 64, 1 << 13
_MIXER = 0xBF58476D1CE4E5B9 - (1 << 64)  # SplitMix64's
# How many lookups of a key in a batch are picked for the hottest ids: many at first, then few.
_EARLY_PICKS, _LEAST_PICKS, _MAX_PICKS = 4096, 12, 1 << 18
_MAX_SAMPLED_FROM_A_GPU = 4096  # in a batch; a host cannot keep up with more
_HOT_IDS = 32


class Wrapping(NamedTuple):
    """ITEP's ids may go beyond the row-wise blocks. FBGEMM deals those out by their remainder."""

    block: int
    shards: int
    place: int


class Shard(NamedTuple):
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


class Counter:
    """For the batches of one lookup, whose keys are always the same."""

    def __init__(self, shard_by_key: list[Shard | None]) -> None:
        self._shards = list(dict.fromkeys(filter(None, shard_by_key)))
        # The keys that nobody asked for go to one more place, which is never read.
        places = {shard: place for place, shard in enumerate(self._shards)}
        self._place_by_key = [places[shard] if shard else len(places) for shard in shard_by_key]
        self._waiting: list[tuple[Any, Any]] = []
        self._waiting_ids = self._batches = self._first_level = 0
        self._least_hashes: Any = None
        self._streams: list[Any] = []

    def add(self, features: Any) -> None:
        """Small tensor operations cost more than their work, so batches wait for each other."""
        ids = features.values()
        if not ids.numel() or len(features.keys()) != len(self._place_by_key):
            return
        # A copy, since FBGEMM and ITEP overwrite ids in place.
        self._waiting.append(
            (ids.to(sys.modules["torch"].int64, copy=True), jagged.key_ends(features))
        )
        self._waiting_ids += ids.numel()
        has_enough_ids = self._waiting_ids >= _MAX_WAITING_IDS_A_SHARD * len(self._shards)
        if has_enough_ids or len(self._waiting) >= _MAX_WAITING_BATCHES:
            self._count()

    def summarise(self, use: Callable[[list[ShardIds]], None]) -> None:
        self._count()
        if self._least_hashes is None:
            return
        least = self._least_hashes.view(len(self._shards) + 1, -1)[:-1]

        def summarise(copy: Any) -> None:
            parts = zip(self._shards, self._streams, copy.numpy(), strict=True)
            use(list(itertools.starmap(_summary, parts)))

        # In two stages like the samples, so that it comes after them.
        readback.later(least[0, 0], lambda _: readback.copy_later(least, summarise))

    def _start(self, ids: Any, batches: int) -> None:
        from distlog.sketches import distinct, reuse, stream  # NumPy is imported only if needed

        size = ((len(self._shards) + 1) * distinct.SLOTS,)
        self._least_hashes = ids.new_full(size, distinct.EMPTY, dtype=sys.modules["torch"].int32)
        while not ids.is_cpu and self._first_level < reuse.LEVELS - 1:
            if (
                len(ids) / batches / reuse.THINNING ** (self._first_level + 1)
                <= _MAX_SAMPLED_FROM_A_GPU
            ):
                break
            self._first_level += 1
        self._streams = [
            stream.Stream(shard.id_range, ROW_BLOCKS, self._first_level) for shard in self._shards
        ]

    def _count(self) -> None:
        from distlog.sketches import distinct, reuse, stream

        if not self._waiting:
            return
        torch = sys.modules["torch"]
        waiting, self._waiting, self._waiting_ids = self._waiting, [], 0
        with torch.inference_mode(False):  # the registers outlive an evaluation
            ids = torch.cat([own for own, _ in waiting])
            if self._least_hashes is None:
                self._start(ids, len(waiting))
        # A run is one key's ids in one batch. A batch's last run is what pads its values.
        sizes = readback.to_device([len(own) for own, _ in waiting], ids)[:, None]
        ends = torch.stack([own for _, own in waiting]).clamp(min=0).minimum(sizes)
        ends = ends.cummax(1).values  # the job's bad lengths must not crash a kernel of ours
        runs = torch.cat([torch.zeros_like(sizes), ends, sizes], 1).diff().flatten()
        places = readback.to_device([*self._place_by_key, len(self._shards)] * len(waiting), ids)
        place_of = places.repeat_interleave(runs, output_size=len(ids))

        hashes = ids * stream.GOLDEN
        highest = reuse.highest_sampled_hash(reuse.THINNING ** (self._first_level + 1))
        sampled_so_far = (hashes < highest).cumsum(0, dtype=torch.int32)
        for shift, factor in ((30, _MIXER), (27, stream.GOLDEN)):  # one fails on packed ids
            hashes ^= hashes >> shift
            hashes *= factor
        slots = (hashes >> (64 - distinct.SLOT_BITS)).bitwise_and_(distinct.SLOTS - 1)
        slots.add_(place_of, alpha=distinct.SLOTS)
        hashes >>= 64 - distinct.SLOT_BITS - distinct.HASH_BITS
        self._least_hashes.scatter_reduce_(0, slots, hashes.int() & distinct.EMPTY, "amin")

        self._batches += len(waiting)
        picks = max(min(_EARLY_PICKS // self._batches, _MAX_PICKS // len(runs)), _LEAST_PICKS)
        by_place = ids[_evenly_spaced(runs, picks, self._batches).clamp(0, len(ids) - 1)]

        def pick(sampled: int) -> None:
            """Only now is the sample's size known without a sync."""
            numbers = torch.arange(1, sampled + 1, dtype=torch.int32, device=ids.device)
            by_hash = torch.searchsorted(sampled_so_far, numbers)
            parts = [places, runs, by_place.flatten(), place_of[by_hash], ids[by_hash]]
            sizes = [len(part) for part in parts]
            readback.copy_later(torch.cat(parts), lambda copy: self._share_out(copy.split(sizes)))

        readback.later(sampled_so_far[-1], pick)

    def _share_out(self, parts: Any) -> None:
        import numpy as np

        places, runs, by_place, place_of_sampled, sampled = (part.numpy() for part in parts)
        by_place = by_place.reshape(len(runs), -1)
        picks = by_place.shape[1]
        is_picked = np.arange(picks) < runs[:, None]
        weights = np.broadcast_to(np.maximum(runs / picks, 1)[:, None], by_place.shape)
        shards = len(self._shards)
        order = np.argsort(place_of_sampled.astype(np.uint16), kind="stable")
        ends = np.bincount(place_of_sampled, minlength=shards).cumsum()
        by_hash = np.split(sampled[order], ends)
        for place, (shard, stream) in enumerate(zip(self._shards, self._streams, strict=True)):
            own = np.flatnonzero(places == place)
            picked = is_picked[own]
            ids = shard.whole_ids(by_place[own][picked])
            stream.add(int(runs[own].sum()), by_hash[place], ids, weights[own][picked])


def _evenly_spaced(runs: Any, picks: int, turn: int) -> Any:
    """So many positions in each run, so a light table gets as many. A short run has all of its."""
    torch = sys.modules["torch"]
    numbers = torch.arange(picks, device=runs.device)
    # One in each part of the run, at a place that is in step with no bag's length.
    within = (
        (numbers + torch.arange(turn, turn + len(runs), device=runs.device)[:, None] * 7919)
        * 40503
        % 65536
    )
    spaced = (numbers * 65536 + within) * runs[:, None] // (picks * 65536)
    return (runs.cumsum(0) - runs)[:, None] + torch.where(runs[:, None] > picks, spaced, numbers)


def _summary(shard: Shard, stream: Any, least_hashes: Any) -> ShardIds:
    from distlog.sketches import distinct

    stream.settle()
    registers = distinct.registers(least_hashes)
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
