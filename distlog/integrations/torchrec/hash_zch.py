"""Records Hash-ZCH from the counts that its own ScalarLogger keeps, where the script has one."""

import weakref
from dataclasses import dataclass
from typing import Any

from distlog.events.training import Remapping, ShardEviction, Unmapped, ZchEviction
from distlog.integrations.torch import readback
from distlog.integrations.torch.tensors import pieces
from distlog.recording.guard import guarded
from distlog.recording.integration import Integration
from distlog.recording.patching import wrap
from distlog.recording.recorder import active


@dataclass
class _Seen:
    calls: int = 0
    counted: tuple[int, int, int] = (0, 0, 0)  # the logger's own counts at its last call
    ids: int = 0  # this and the next two are since the last event
    collisions: int = 0
    evictions: int = 0


_seen: weakref.WeakKeyDictionary[Any, _Seen] = weakref.WeakKeyDictionary()


def _attach(module: Any) -> None:
    if hasattr(module, "ScalarLogger"):
        wrap(module.ScalarLogger, "forward", _wrap_forward)


def _wrap_forward(original: Any) -> Any:
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        _add_batch(self, args[1] if len(args) > 1 else kwargs.get("identities"))
        result = original(self, *args, **kwargs)
        _note_counts(self)  # after a report, it starts from 0 again
        return result

    return forward


def _counts(logger: Any) -> tuple[int, int, int]:
    return logger._total_cnt, logger._collision_cnt, logger._eviction_cnt


@guarded
def _note_counts(logger: Any) -> None:
    _seen.setdefault(logger, _Seen()).counted = _counts(logger)


@guarded
def _add_batch(logger: Any, identities: Any) -> None:
    seen = _seen.setdefault(logger, _Seen())
    ids, collisions, evictions = (a - b for a, b in zip(_counts(logger), seen.counted, strict=True))
    seen.ids += ids
    seen.collisions += collisions
    seen.evictions += evictions
    if active().steps.is_due(seen.calls) and identities is not None:
        _record(logger, seen, identities)
        seen.ids = seen.collisions = seen.evictions = 0
    seen.calls += 1


def _record(logger: Any, seen: _Seen, identities: Any) -> None:
    name, step, iteration = str(logger._name), active().steps.number, seen.calls
    bucket_rows = logger._zch_size // getattr(logger, "_num_buckets_per_rank", 1)
    shard = ShardEviction(
        table=name,
        row_offset=logger._start_bucket * bucket_rows,
        rows=logger._zch_size,
        evicted_rows=seen.evictions,
    )
    # The logger counts an id that took an evicted slot as a collision too.
    unmapped = Unmapped(table=name, ids=seen.ids, unmapped=max(seen.collisions - seen.evictions, 0))

    def record(used_rows: int) -> None:
        shard.used_rows = used_rows
        active().observe(ZchEviction(method="hash_zch", iteration=iteration, shards=[shard]), step)
        active().observe(Remapping(method="hash_zch", iteration=iteration, tables=[unmapped]), step)

    active().open()
    readback.later(pieces.count(lambda ids: ids != -1, identities[:, 0]), record)


# An older TorchRec has only the second module and no Hash-ZCH, so nothing is missed there.
_MODULES = ("torchrec.modules.hash_mc_metrics", "torchrec.modules.mc_modules")
INTEGRATION = Integration("torchrec.hash_zch", {_MODULES: _attach})
