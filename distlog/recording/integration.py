"""An integration is a value: a name, and what to do once the library that it observes is imported.

One that cannot attach says why, and the others work.
"""

import contextvars
import fnmatch
import functools
import importlib
import os
import pkgutil
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import wrapt

from distlog.events.job import Integrations, Unavailable
from distlog.interruptions import pass_on
from distlog.recording import recorder
from distlog.recording.guard import guarded, survive
from distlog.recording.hot import compiled
from distlog.recording.place import CHILD

_MODULE_ENDINGS = (".py", "", ".pyc")
_MOST_OBSERVED = ("torch", "torchrec")  # dozens of integrations attach during their import
_attaching: contextvars.ContextVar[str | None] = contextvars.ContextVar("attaching", default=None)


class Integration(NamedTuple):
    name: str  # follows its folder and file, such as torchrec.planner
    # By the module that each function waits for, and is given. Of a tuple, any one will do.
    attach: Mapping[str | tuple[str, ...], Callable[[Any], object]]

    @classmethod
    def called_by_others(cls, name: str, library: str) -> "Integration":
        """One with no hook of its own. Those that call it ask `is_disabled` first."""
        return cls(name, {library: lambda module: None})

    def matches(self, pattern: str) -> bool:
        """A folder's name stands for all that is in it."""
        return fnmatch.fnmatchcase(self.name, pattern) or self.name.startswith(f"{pattern}.")

    @property
    def is_disabled(self) -> bool:
        return any(map(self.matches, recorder.active().settings.disable))


def values_in(package: str, name: str) -> list[Any]:
    """The value called `name` of each module below `package` that has one."""
    paths = importlib.import_module(package).__path__
    modules = (importlib.import_module(m.name) for m in pkgutil.walk_packages(paths, f"{package}."))
    return [getattr(module, name) for module in modules if hasattr(module, name)]


@functools.cache
def all_integrations() -> list[Integration]:
    packages = ("distlog.launchers", "distlog.integrations")
    return [found for package in packages for found in values_in(package, "INTEGRATION")]


class _Status:
    """What this process has attached and left out. `distlog show` lists it."""

    def __init__(self) -> None:
        self.attached: list[str] = []
        self.waiting: list[str] = []
        self.disabled: list[str] = []
        self.unavailable: list[Unavailable] = []
        # For each library whose import has not ended, what has attached during that import.
        self._untold: dict[str, list[str]] = {}

    @guarded
    def record_all(self) -> None:
        waiting = [name for name in self.waiting if name not in self.attached]
        listed = Integrations(attached=self.attached, waiting=waiting, disabled=self.disabled)
        listed.hot_core = compiled.language()
        self._record(listed)
        for event in self.unavailable:
            self._record(event)

    def add_attached(self, name: str, library: str) -> None:
        if name in self.attached:
            return
        self.attached.append(name)
        if library in self._untold:
            self._untold[library].append(name)
        else:
            self._record(Integrations(attached=[name]))

    def join_events_of_import(self, library: str) -> None:
        """An event for each would be most of the lines that a verdict reads of every rank."""

        @guarded
        def tell(module: Any) -> None:
            if names := self._untold.pop(library, None):
                self._record(Integrations(attached=names))

        self._untold.setdefault(library, [])
        wrapt.register_post_import_hook(tell, library)

    def add_unavailable(self, event: Unavailable) -> None:
        self.unavailable.append(event)
        self._record(event)

    def _record(self, event: Integrations | Unavailable) -> None:
        """A rank speaks for its children. Before the run opens, `record_all` is still to come."""
        current = recorder.active()
        if current.place and current.place.role != CHILD:
            current.emit(event)


_status = _Status()


def install(integrations: Iterable[Integration]) -> None:
    recorder.active().on_open.append(_status.record_all)
    for integration in integrations:
        if integration.is_disabled:
            _status.disabled.append(integration.name)
            continue
        _status.waiting.append(integration.name)
        for modules, attach in integration.attach.items():
            _wait_for((modules,) if isinstance(modules, str) else modules, attach, integration.name)
    for library in _MOST_OBSERVED:  # last, since hooks run in the order of their registration
        _status.join_events_of_import(library)


def unavailable(hook: str, reason: object, integration: str | None = None) -> None:
    name = integration or _attaching.get()
    _status.add_unavailable(Unavailable(hook=hook, reason=str(reason), integration=name))


def _wait_for(modules: tuple[str, ...], attach: Callable[[Any], object], name: str) -> None:
    library = modules[0].partition(".")[0]

    def hook(module: Any) -> None:
        # An exception here would fail the user's import.
        token = _attaching.set(name)
        try:
            attach(module)
            _status.add_attached(name, library)
        except (AttributeError, ImportError) as error:
            pass_on(error)
            unavailable(name, error)
        except Exception as error:
            unavailable(name, error)
            survive(error, f"attaching {name}")
        finally:
            _attaching.reset(token)

    @guarded
    def check_that_one_exists(package: Any) -> None:
        # Waiting for a module that a later version has moved would fail in silence.
        if not any(_has_module(package, module) for module in modules):
            unavailable(modules[0], "this version has no such module", name)

    for module in modules:
        wrapt.register_post_import_hook(hook, module)
    if "." in modules[0]:
        wrapt.register_post_import_hook(check_that_one_exists, library)


def _has_module(package: Any, module: str) -> bool:
    """Without importing it. A stand-in for a package has no files to look at, and passes."""
    paths = [os.path.join(top, *module.split(".")[1:]) for top in getattr(package, "__path__", ())]
    return not paths or any(os.path.exists(p + end) for p in paths for end in _MODULE_ENDINGS)
