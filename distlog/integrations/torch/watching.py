"""`distlog.watch` and DISTLOG_WATCH: picks the modules, and the steps at which they are seen."""

import fnmatch
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from distlog.events.tensors import Watching
from distlog.integrations.torch import holdings, module_calls, readback
from distlog.integrations.torch.tensors import outputs
from distlog.recording import recorder
from distlog.recording.guard import guarded
from distlog.recording.notices import say_once
from distlog.recording.schedule import is_sampled
from distlog.settings import parse_list

ROOT_NAME = "(model)"
_CALLS_A_STEP = 4

_watchers: weakref.WeakKeyDictionary[Any, "_Watcher"] = weakref.WeakKeyDictionary()
_requests: weakref.WeakKeyDictionary[Any, list[tuple[Sequence[str], int | None]]]
_requests = weakref.WeakKeyDictionary()


@guarded
def watch(module: Any, pattern: str | Sequence[str] = "*", every: int | None = None) -> None:
    """Summarises the outputs of `module`'s matching submodules, and their gradients.

    `pattern` is one or more shell patterns for paths, as in "sparse*,top.*". Without `every` or
    DISTLOG_WATCH_EVERY, it looks at the sampled steps.
    """
    if recorder.current is None:
        return
    if not hasattr(module, "named_children") or not (every is None or _is_interval(every)):
        say_once("watch", "watch() is ignored: it takes an nn.Module, and `every` from 1 up.")
        return
    patterns = parse_list(pattern if isinstance(pattern, str) else ",".join(pattern))
    _requests.setdefault(module, []).append((patterns, every))
    _attach(module, patterns, every)


def _is_interval(every: Any) -> bool:
    return hasattr(every, "__index__") and every >= 1


@guarded
def follow(model: Any) -> None:
    """Called for each root model. Sharding has replaced some of the modules watched before."""
    if patterns := recorder.active().settings.watch:
        _attach(model, patterns, None)
    for module in model.modules():
        for patterns, every in _requests.get(module, ()):  # type: ignore[assignment]
            _attach(module, patterns, every)


def _modules(module: Any, path: str, compiled: bool) -> Iterator[tuple[str, Any, bool]]:
    """By the paths that the user's model has, whatever wraps it or its parts."""
    module = holdings.unwrapped(module)
    classes = {cls.__name__ for cls in type(module).__mro__}
    opaque = "ScriptModule" in classes
    yield path, module, compiled or opaque
    if "ShardedModule" in classes:  # its children only hold weights, and are never called
        return
    if "OptimizedModule" in classes:
        module, opaque = module._orig_mod, True
    opaque |= vars(module).get("_compiled_call_impl") is not None
    for name, child in module.named_children():
        yield from _modules(child, f"{path}.{name}" if path else name, compiled or opaque)


@guarded
def _attach(model: Any, patterns: Sequence[str], every: int | None) -> None:
    no_forward = sys.modules["torch"].nn.Module.forward  # as in a ModuleList
    found = [
        (path or ROOT_NAME, module, compiled)
        for path, module, compiled in _modules(model, "", False)
        if compiled or type(module).forward is not no_forward or "forward" in vars(module)
    ]
    paths = {p: {path for path, *_ in found if fnmatch.fnmatchcase(path, p)} for p in patterns}
    chosen = [item for item in found if any(item[0] in matched for matched in paths.values())]
    for path, module, compiled in chosen:
        if not compiled and module not in _watchers:
            _watchers[module] = _Watcher(path, every)
            module_calls.observe(module, _watchers[module])
        elif not compiled and every:
            _watchers[module].every = every
    event = Watching(
        modules=[path for path, _, compiled in chosen if not compiled],
        unmatched=[pattern for pattern, matched in paths.items() if not matched],
        compiled=[path for path, _, compiled in chosen if compiled],
    )
    recorder.active().emit(event)
    place = recorder.active().place
    if place and not place.rank:
        known = ", ".join(path for path, *_ in found[1:9])
        for pattern in event.unmatched:
            say_once(pattern, f"the pattern {pattern!r} matches no module. There are: {known}, ...")


class _Watcher:
    def __init__(self, path: str, every: int | None) -> None:
        self._path, self.every = path, every
        self._step, self._calls = -1, 0

    def __call__(self, module: Any, args: Any, kwargs: Any) -> Callable[[Any], None] | None:
        steps = recorder.active().steps
        step = steps.in_training
        count = steps.count - (step == steps.number)
        every = self.every or recorder.active().settings.watch_every
        if not (step % every == 0 if every else is_sampled(count)):
            return None
        if module_calls.in_backward() or module_calls.is_tracing():  # a checkpoint recomputes
            return None
        self._calls = self._calls + 1 if step == self._step else 0
        self._step, call = step, outputs.WatchedCall(self._path, self._calls, step)
        readback.drain()
        return None if self._calls >= _CALLS_A_STEP else lambda out: outputs.summarise(call, out)
