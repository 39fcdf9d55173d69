"""Records managed-collision (ZCH) modules: their evictions, and the ids that find no slot."""

import sys
import threading
import weakref
from typing import Any

from distlog.events.sharding import UNBOUNDED_ROWS
from distlog.events.training import Remapping, ShardEviction, Unmapped, Zch, ZchEviction
from distlog.integrations.torch import module_calls, readback
from distlog.integrations.torch.tensors import pieces
from distlog.integrations.torchrec import describe
from distlog.recording.guard import guarded
from distlog.recording.integration import Integration
from distlog.recording.patching import after, wrap, wrap_family
from distlog.recording.recorder import active

_SIZES = ("zch_size", "total_num_buckets", "max_probe", "input_hash_size", "input_hash_func")
_EVICTION = ("eviction_interval", "eviction_policy_name", "eviction_config")


class _Pass(threading.local):
    table = ""
    replaced = 0  # slots given to new ids, empty ones included


_pass = _Pass()
_remaps: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()


def _attach(module: Any) -> None:
    # A sharded collection calls these one by one, not through `forward`.
    wrap(module.MCHManagedCollisionModule, "profile", _wrap_profile)
    wrap(module.MCHManagedCollisionModule, "remap", _wrap_remap)
    # Looked up first, since without it every pass would seem to evict nothing.
    scores = module.MCHEvictionPolicy.update_metadata_and_generate_eviction_scores
    wrap_family(module.MCHEvictionPolicy, scores.__name__, _wrap_policy)
    wrap(module.MCHManagedCollisionModule, "_update_and_evict", _wrap_evict)
    wrap(module.ManagedCollisionCollection, "__init__", after(_record_settings))


def _record_settings(result: object, collection: Any, *args: Any, **kwargs: Any) -> None:
    modules = collection._managed_collision_modules
    active().observe(Zch(tables={name: _settings(zch) for name, zch in modules.items()}))


def _settings(zch: Any) -> dict[str, Any]:
    found = {k: v for k, v in describe.settings(zch).items() if k in (*_SIZES, *_EVICTION)}
    if policy := vars(zch).get("_eviction_policy"):
        found["eviction_policy"] = type(policy).__name__
        found |= describe.settings(policy, skip=("metadata_info",))
    if found.get("input_hash_size", 0) >= UNBOUNDED_ROWS:
        del found["input_hash_size"]
    return {name: value for name, value in found.items() if value is not None}


@guarded
def _name(zch: Any, features: Any) -> str:
    """A collection passes the features under their table's name."""
    return zch._name or "+".join(features)


def _wrap_profile(original: Any) -> Any:
    def profile(self: Any, *args: Any, **kwargs: Any) -> Any:
        features = args[0] if args else kwargs.get("features")
        if not module_calls.is_tracing() and isinstance(features, dict):
            _pass.table = _name(self, features) or ""
        return original(self, *args, **kwargs)

    return profile


def _wrap_policy(original: Any) -> Any:
    def choose(*args: Any, **kwargs: Any) -> Any:
        chosen = original(*args, **kwargs)
        if not module_calls.is_tracing():
            _note_choice(chosen)
        return chosen

    return choose


@guarded
def _note_choice(chosen: Any) -> None:
    _pass.replaced = chosen[0].numel()


@guarded
def _open_slots(zch: Any) -> Any:
    return zch.open_slots()


def _wrap_evict(original: Any) -> Any:
    def update_and_evict(self: Any, *args: Any, **kwargs: Any) -> Any:
        open_before = None if module_calls.is_tracing() else _open_slots(self)
        result = original(self, *args, **kwargs)
        if open_before is not None:
            _record_pass(self, open_before)
        return result

    return update_and_evict


@guarded
def _record_pass(zch: Any, open_before: Any) -> None:
    replaced, step, iteration = _pass.replaced, active().steps.number, zch._current_iter
    shard = ShardEviction(
        table=_pass.table,
        row_offset=zch._output_global_offset,
        rows=zch._zch_size,
        logical_rows=zch._input_hash_size if zch._input_hash_size < UNBOUNDED_ROWS else None,
        evicted_rows=0,
        buffer_bytes=sum(buffer.nbytes for buffer in zch.buffers()),
    )

    def record(open_slots: list[int]) -> None:
        was_open, is_open = (max(count, 0) for count in open_slots)
        shard.evicted_rows = max(replaced - (was_open - is_open), 0)
        shard.used_rows = shard.rows - 1 - is_open  # the last row is for the overflow
        active().observe(ZchEviction(method="zch", iteration=iteration, shards=[shard]), step)

    active().open()
    readback.later(sys.modules["torch"].cat([open_before, zch.open_slots()]), record)


def _wrap_remap(original: Any) -> Any:
    def remap(self: Any, *args: Any, **kwargs: Any) -> Any:
        remapped = original(self, *args, **kwargs)
        if not module_calls.is_tracing():
            _count_overflow(self, remapped)
        return remapped

    return remap


@guarded
def _count_overflow(zch: Any, remapped: Any) -> None:
    calls = _remaps[zch] = _remaps.get(zch, -1) + 1
    rows = (
        [feature.values() for feature in remapped.values()] if active().steps.is_due(calls) else []
    )
    if not rows:
        return
    last_row, step = zch._output_global_offset + zch._zch_size - 1, active().steps.number
    name, ids, iteration = _name(zch, remapped), sum(map(len, rows)), zch._current_iter

    def record(overflow: int) -> None:
        tables = [Unmapped(table=name or "", ids=ids, unmapped=overflow)]
        active().observe(Remapping(method="zch", iteration=iteration, tables=tables), step)

    active().open()
    counts = (pieces.count(lambda piece: piece == last_row, values) for values in rows)
    readback.later(sum(counts), record)


INTEGRATION = Integration("torchrec.zch", {"torchrec.modules.mc_modules": _attach})
