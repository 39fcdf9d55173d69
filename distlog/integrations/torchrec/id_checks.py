"""Checks a sharded module's batches: their ids, their lengths and the layout of the features."""

import itertools
import sys
from typing import Any

from distlog.events.job import Limit
from distlog.events.sharding import UNBOUNDED_ROWS, Sharding, TableConfig
from distlog.events.tables import BadLengths
from distlog.events.tensors import BadIds, Features, FrequentOutOfRange, OutOfRange
from distlog.integrations.torch import module_calls, readback
from distlog.integrations.torch.tensors import leaves, pieces
from distlog.integrations.torchrec import describe, jagged
from distlog.recording.recorder import active

_MAX_EVENTS = 30  # of one kind for a module, so that a fault in every batch cannot fill the disk
_PIECE_IDS = pieces.MAX_VALUES // 2  # the temporaries take over 16 bytes an id


def _limit(table: TableConfig) -> int:
    return (table.logical_rows or UNBOUNDED_ROWS) if table.remapped_by else table.rows


class IdChecks:
    def __init__(self, event: Sharding) -> None:
        self._event = event
        # Where tables share a feature, the smallest decides.
        by_size = sorted(event.tables, key=_limit, reverse=True)
        self._tables = {f: t for t in by_size for f in t.features if _limit(t) < UNBOUNDED_ROWS}
        self._keys: list[str] | None = None
        self._dtypes: tuple[Any, ...] = ()
        self._features = {feature for table in event.tables for feature in table.features}
        self._layouts = self._reports = self._bad_lengths = 0

    def layout_changed(self, features: Any) -> bool:
        """Runs for every batch, since TorchRec works out its permutation only from the first."""
        lengths, weights = features._lengths, features._weights
        dtypes = (
            features._values.dtype,
            (features._offsets if lengths is None else lengths).dtype,
            None if weights is None else weights.dtype,
        )
        is_unchanged = features._keys == self._keys and dtypes == self._dtypes
        if is_unchanged or self._layouts > _MAX_EVENTS:
            return False
        self._keys, self._dtypes = list(features._keys), dtypes
        self._layouts += 1
        return True

    def record_layout(self, step: int | None) -> None:
        named = zip(("values", "lengths", "weights"), self._dtypes, strict=True)
        event = Features(
            call=self._event.call,
            module=self._event.module,
            first=self._layouts == 1,
            keys=self._keys or [],
            dtypes={name: describe.value(dtype) for name, dtype in named if dtype},
        )
        active().observe(event, step)
        if self._layouts > _MAX_EVENTS:
            active().observe(Limit(what="changes of a sharded module's keys or dtypes"), step)

    def check_lengths(self, keys: list[str], ends: list[int], ids: int, step: int | None) -> None:
        """Ids beyond the lengths are padding, and keys that the module skips do it no harm."""
        pairs = zip(keys, ends, strict=True)
        is_bad = any(end > ids for key, end in pairs if key in self._features)
        if is_bad and self._bad_lengths < _MAX_EVENTS:
            self._bad_lengths += 1
            event = BadLengths(module=self._event.module, claimed_ids=max(ends), ids=ids)
            active().observe(event, step)

    def check_range(self, features: Any, ends: Any, step: int | None) -> None:
        """Records ids outside their table, for which FBGEMM reads row 0 and names no table."""
        ids, keys = features.values(), list(features.keys())
        if not ids.numel() or ids.is_floating_point() or not leaves.is_readable(ids):
            return
        limits = [_limit(self._tables[key]) if key in self._tables else -1 for key in keys]
        if ids.is_cpu and _all_within(ids, ends, limits):
            return

        def record(found: list[list[int]]) -> None:
            bad = [
                BadIds(table=self._tables[k].name, feature=k, limit=limit, count=count, example=id_)
                for k, limit, count, id_ in zip(keys, limits, *found, strict=True)
                if count
            ]
            if bad:
                self._reports += 1
                kind = OutOfRange if self._reports <= _MAX_EVENTS else FrequentOutOfRange
                active().observe(kind(module=self._event.module, features=bad), step)

        readback.later(_count_bad(ids, ends, limits), record)


def suspect_ends(features: Any) -> list[int] | None:
    """Returns the keys' ends if they lie beyond the ids. It runs for every batch, with no sync.

    TorchRec has brought each key's total to the host by now, to size its all-to-all. Those totals
    are stale if the lengths were written to later.
    """
    totals, lengths, ids = features._length_per_key, features._lengths, features._values.numel()
    if totals and sum(totals) > ids:
        return list(itertools.accumulate(totals))
    may_be_stale = lengths is not None and lengths.is_cpu and not lengths.is_inference()
    if may_be_stale and lengths._version and not module_calls.is_tracing():
        with leaves.unseen():
            if lengths.sum().item() > ids:
                return list(jagged.key_ends(features).tolist())
    return None


def _all_within(ids: Any, ends: Any, limits: list[int]) -> bool:
    """Settles the usual case, where every id fits, in one pass. NumPy comes with TorchRec."""
    numpy, edges = sys.modules["numpy"], [0, *ends.tolist()]
    used = [i for i in range(len(limits)) if edges[i] < edges[i + 1] <= len(ids)]
    unsigned = ids.numpy()[: edges[-1]].view(f"u{ids.itemsize}")
    least_negative = 1 << (8 * ids.itemsize - 1)  # as an unsigned number
    largest = numpy.maximum.reduceat(unsigned, [edges[i] for i in used]).tolist() if used else []
    pairs = zip(used, largest, strict=True)
    return all(top < min(limits[i], least_negative) or limits[i] < 0 for i, top in pairs)


def _count_bad(ids: Any, ends: Any, limits: list[int]) -> Any:
    """Returns each key's count of bad ids and its first bad id, with no read from the device."""
    torch = sys.modules["torch"]
    edges = torch.nn.functional.pad(ends, (1, 0))
    limit_by_key = readback.to_device([*limits, -1], ids)  # the last is for padding
    counts = examples = ends.new_zeros(len(ends))
    for start, piece in pieces.with_starts(ids, _PIECE_IDS):
        more, firsts = _count_bad_in_piece(piece, edges - start, limit_by_key)
        examples = torch.where(counts > 0, examples, firsts)
        counts = counts + more
    return torch.stack([counts, examples])


def _count_bad_in_piece(ids: Any, edges: Any, limit_by_key: Any) -> tuple[Any, Any]:
    torch = sys.modules["torch"]
    limit = limit_by_key[
        torch.bucketize(torch.arange(len(ids), device=ids.device), edges[1:], right=True)
    ]
    is_bad = ((ids < 0) | (ids >= limit)) & (limit >= 0)
    running, before_edges = pieces.running_totals(is_bad, edges)
    first = torch.searchsorted(running, before_edges[:-1] + 1).clamp_(max=len(ids) - 1)
    return before_edges.diff(), ids[first]
