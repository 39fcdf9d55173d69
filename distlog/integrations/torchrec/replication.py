"""Records 2D sharding: a DMPCollection's settings, its `sync()`, and checksums of its tables."""

import sys
import time
import weakref
from collections.abc import Callable
from typing import Any

from distlog.events.sharding import Sharding
from distlog.events.tables import ShardSum, Sync, TableSums, TwoDimensions
from distlog.integrations.torch import checksums, module_calls, readback
from distlog.integrations.torch.tensors import leaves
from distlog.integrations.torchrec import allocation, describe
from distlog.recording.guard import guarded
from distlog.recording.integration import Integration
from distlog.recording.patching import Nesting, wrap_family
from distlog.recording.recorder import active
from distlog.recording.schedule import is_compared, is_sampled


class _Replicated:
    """Holds the state of one DMPCollection."""

    def __init__(self, call: int) -> None:
        self.call = call
        self.modules: list[ReplicatedModule] = []
        self.syncs = self.recorded_syncs = self.batches_at_sync = 0

    @property
    def batches(self) -> int:
        return max((module.batches for module in self.modules), default=0)

    @guarded
    def record_last_sync(self) -> None:
        if self.syncs > self.recorded_syncs:
            active().observe(Sync(call=self.call, syncs=self.syncs, batches=self.batches_at_sync))


class ReplicatedModule:
    """Takes the checksums of one sharded module."""

    def __init__(self, sharded: Any, event: Sharding, model: _Replicated) -> None:
        self._sharded, self._path, self._model = weakref.ref(sharded), event.module, model
        # ZCH gives an id another row in each replica.
        self._left_out = {table.name for table in event.tables if table.remapped_by == "zch"}
        self.batches = self._batches_at_sync = 0

    def before_lookup(self, sharded: Any, evaluating: bool) -> None:
        if evaluating:
            return
        is_unsynced = self.batches > self._batches_at_sync
        if is_unsynced and is_compared(self.batches) and not module_calls.is_tracing():
            self._record_sums(is_after_sync=False)
        self.batches += 1

    def after_sync(self, is_due: bool) -> None:
        self._batches_at_sync = self.batches
        if is_due:
            self._record_sums(is_after_sync=True)

    def _record_sums(self, is_after_sync: bool) -> None:
        if (sharded := self._sharded()) is None:
            return
        model, step, weights, shards = self._model, active().steps.number, [], []
        with leaves.unseen():
            for table, weight in allocation.readable_weights(sharded):
                if table.name not in self._left_out:
                    weights.append(weight)
                    shards.append((table.name, describe.shard_offsets(table), weight.numel()))
            event = TableSums(
                call=model.call,
                batches=self.batches,
                syncs=model.syncs,
                is_after_sync=is_after_sync,
                shards=[],
            )

            def record(sums: list[float], norms: list[float]) -> None:
                event.shards = [
                    ShardSum(module=self._path, table=name, offsets=at, values=n, sum=s, norm=norm)
                    for (name, at, n), s, norm in zip(shards, sums, norms, strict=True)
                ]
                active().observe(event, step)

            if weights:
                checksums.take(weights, record)


_being_built: dict[int, _Replicated] = {}  # by the number of the sharding call
_models: weakref.WeakKeyDictionary[Any, _Replicated] = weakref.WeakKeyDictionary()
_syncing = Nesting()  # a subclass calls its base


def watcher(sharded: Any, event: Sharding) -> ReplicatedModule | None:
    if not event.global_ranks or INTEGRATION.is_disabled:
        return None
    # Fully sharded replicas are averaged in every step, and their memory is freed in between.
    if any(_is_fully_sharded(vars(module).get("_env")) for module in sharded.modules()):
        return None
    model = _being_built.setdefault(event.call, _Replicated(event.call))
    model.modules.append(ReplicatedModule(sharded, event, model))
    return model.modules[-1]


def _is_fully_sharded(holder: Any) -> bool:
    return describe.value(getattr(holder, "sharding_strategy", None)) == "fully_sharded"


@guarded
def follow(root: Any, call: int) -> None:
    """Is given each DistributedModelParallel once it is built."""
    held = vars(root)
    if not hasattr(held.get("_env"), "sharding_pg") or INTEGRATION.is_disabled:
        return
    model = _models[root] = _being_built.pop(call, _Replicated(call))
    active().on_finish.append(model.record_last_sync)
    names = ("sharding_strategy", "node_group_size", "use_inter_host_allreduce")
    settings = {name: describe.value(vars(root._env).get(name)) for name in names}
    settings["custom_all_reduce"] = held.get("_custom_all_reduce") is not None
    settings["use_sharded_relay"] = held.get("_use_sharded_relay")
    active().emit(TwoDimensions(call=call, settings={k: v for k, v in settings.items() if v}))


def _attach(module: Any) -> None:
    if hasattr(module, "DMPCollection"):  # TorchRec 1.0 has no 2D sharding
        wrap_family(module.DMPCollection, "sync", _wrap_sync)


def _wrap_sync(original: Any) -> Any:
    def sync(self: Any, *args: Any, **kwargs: Any) -> Any:
        with _syncing as outermost:
            finish = _begin_sync(self, (*args, *kwargs.values())) if outermost else None
            result = original(self, *args, **kwargs)
        if finish:
            finish()
        return result

    return sync


@guarded
def _begin_sync(root: Any, arguments: tuple[Any, ...]) -> Callable[[], object] | None:
    if not (model := _models.get(root)):
        return None
    is_due = is_sampled(model.syncs) and not module_calls.is_tracing()
    stop_clock = _start_clock(root._device) if is_due else None

    @guarded
    def finish() -> None:
        model.syncs, model.batches_at_sync = model.syncs + 1, model.batches
        if stop_clock:
            model.recorded_syncs, step = model.syncs, active().steps.number
            event = Sync(call=model.call, syncs=model.syncs, batches=model.batches)
            event.synced_bytes = _synced_bytes(root, with_optimizer=arguments[:1] != (False,))

            def record(duration_ms: float) -> None:
                event.duration_ms = round(duration_ms, 3)
                active().observe(event, step)

            stop_clock(record)
        # The script's own all-reduce may still be running on another stream of a GPU.
        is_over = root._device.type == "cpu" or not vars(root).get("_custom_all_reduce")
        for module in model.modules:
            module.after_sync(is_due and is_over)

    return finish


def _start_clock(device: Any) -> Callable[[Callable[[float], None]], None]:
    """Returns a function that stops the clock. On a GPU the host only enqueues the work."""
    if device.type != "cuda":
        began = time.perf_counter()
        return lambda use: use((time.perf_counter() - began) * 1000)
    cuda = sys.modules["torch"].cuda
    stream = cuda.current_stream(device)
    start, end = cuda.Event(enable_timing=True), cuda.Event(enable_timing=True)
    start.record(stream)

    def stop(use: Callable[[float], None]) -> None:
        end.record(stream)
        readback.after(end, lambda: use(start.elapsed_time(end)))

    return stop


def _synced_bytes(root: Any, with_optimizer: bool) -> int | None:
    """Returns None for an older TorchRec, which keeps no list of these tensors."""
    names = ["weights_by_dtype", *(["optimizer_tensors_by_dtype"] if with_optimizer else [])]
    held = [getattr(context, name, {}) for context in vars(root).get("_ctxs", ()) for name in names]
    return sum(t.nbytes for by_dtype in held for same in by_dtype.values() for t in same) or None


INTEGRATION = Integration("torchrec.replication", {"torchrec.distributed.model_parallel": _attach})
