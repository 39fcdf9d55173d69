"""Times the wait for a DataLoader's batches, notes when they end, and knows its workers."""

import itertools
import os
import sys
import weakref
from collections.abc import Callable
from threading import get_ident
from time import perf_counter
from typing import Any

from distlog.events.collectives import FrequentLoaderEnd, LoaderEnd
from distlog.events.timing import DATA, STARTING_WORKERS, Loader
from distlog.integrations.process import stacks
from distlog.integrations.torch import passes
from distlog.recording.guard import guarded
from distlog.recording.integration import Integration
from distlog.recording.patching import between_graphs, subscribe, wrap
from distlog.recording.recorder import active
from distlog.recording.torch_versions import never_compile

_MAX_DESCRIBED = 16
_ESSENTIAL_ENDS = 200  # a job of very short passes must not fill the essential lane with them
_ends = itertools.count()
_described: set[tuple[str, int, str | None]] = set()
_with_workers: list["weakref.ref[Any]"] = []
# By iterator: how many steps the rank had made when the iterator's pass began.
_steps_before: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
_starting: weakref.WeakSet[Any] = weakref.WeakSet()  # their new workers have given no batch yet
_pass_began = 0.0
on_workers_started: list[Callable[[], None]] = []


def _attach(module: Any) -> None:
    wrap(module._BaseDataLoaderIter, "__next__", _wrap_next)
    subscribe(module.DataLoader, "__iter__", _note_time, _note_pass, part=DATA)
    active().on_fork.append(_described.clear)


def _wrap_next(original: Any) -> Any:
    torch = sys.modules["torch"]

    def fetch(self: Any, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return original(self, *args, **kwargs)
        core, timeline = active().core, active().timeline
        outer, began = core.enter(DATA), perf_counter()
        try:
            batch = original(self, *args, **kwargs)
        except StopIteration:
            _note_end(self, began)
            passes.note_end(self, began, torch.is_grad_enabled())
            raise
        finally:
            core.leave(outer)
        has_gradients = torch.is_grad_enabled()
        if _starting:
            _note_first_batch(self, began)
        passes.note_batch(self, batch, began, has_gradients)
        if outer is not None and not has_gradients:
            timeline.note_evaluation()
        elif not timeline.batch_size:  # there is no root model, whose inputs would say
            _count_samples(self)
        return batch

    for hook in (_count_samples, _note_first_batch, _note_end, passes.note_batch, passes.note_end):
        never_compile(hook)
    return between_graphs(fetch)


@guarded
def _count_samples(iterator: Any) -> None:
    size = getattr(iterator._index_sampler, "batch_size", None)
    if type(size) is int:
        active().timeline.samples += size


@guarded
def _note_first_batch(iterator: Any, began: float) -> None:
    if iterator in _starting:
        _starting.discard(iterator)
        _charge_to_workers(iterator, began)
        for callback in on_workers_started:
            callback()


@guarded
def _note_end(iterator: Any, began: float) -> None:
    """A pass with no step in it, or with gradients off, was no pass over the training data."""
    _charge_to_workers(iterator, began)  # the last request waits for them to exit
    steps = active().steps.count
    if _steps_before.pop(iterator, steps) < steps and sys.modules["torch"].is_grad_enabled():
        active().observe(LoaderEnd() if next(_ends) < _ESSENTIAL_ENDS else FrequentLoaderEnd())


def _charge_to_workers(iterator: Any, began: float) -> None:
    """Makes the time since `began` a pause, if the loader starts workers for every pass."""
    core = active().core
    is_in_step = get_ident() == core.thread and core.part <= DATA
    if is_in_step and _has_own_workers(iterator):
        active().timeline.delays.add_pause(STARTING_WORKERS, perf_counter() - began)


def _has_own_workers(iterator: Any) -> bool:
    return bool(getattr(iterator, "_num_workers", 0)) and not iterator._persistent_workers


def _note_time(*args: Any, **kwargs: Any) -> None:
    global _pass_began
    _pass_began = perf_counter()


def _note_pass(iterator: Any, loader: Any, *args: Any, **kwargs: Any) -> None:
    _steps_before[iterator] = active().steps.count
    if _has_own_workers(iterator):
        _starting.add(iterator)
        _charge_to_workers(iterator, _pass_began)
    if loader.num_workers:
        alive = [held for held in _with_workers if held() not in (None, iterator)]
        _with_workers[:] = [*alive, weakref.ref(iterator)]
    cls, site = type(loader.dataset), stacks.own_line(sys._getframe())
    key = cls.__name__, int(loader.num_workers), site
    if key not in _described and len(_described) < _MAX_DESCRIBED:
        _described.add(key)
        active().observe(Loader(dataset=key[0], reads_at=_method(cls), workers=key[1], site=site))


def _method(dataset: type) -> str | None:
    for name in ("__getitems__", "__iter__", "__getitem__"):
        code = getattr(getattr(dataset, name, None), "__code__", None)
        if code and stacks.owner_of[code.co_filename] is stacks.OWN:
            return f"{os.path.basename(code.co_filename)}:{code.co_firstlineno} in {name}"
    return None


def worker_pids() -> list[int]:
    pools = (getattr(held(), "_workers", ()) for held in list(_with_workers))
    return [worker.pid for pool in pools for worker in pool if worker.pid]


INTEGRATION = Integration("torch.loaders", {"torch.utils.data.dataloader": _attach})
