"""Chooses the core in C where it has been built, and else the one in Python."""

import functools
import importlib.util
from importlib.machinery import ExtensionFileLoader
from types import ModuleType

from distlog.interruptions import ignoring
from distlog.recording.hot import build
from distlog.recording.hot.core import Core


def _load() -> ModuleType | None:
    with ignoring(ImportError, OSError):  # there is no build, or it is for another machine
        path = str(build.SOURCE.with_name(build.file_name()))
        loader = ExtensionFileLoader(f"{__package__}._compiled", path)
        if spec := importlib.util.spec_from_loader(loader.name, loader):
            return importlib.util.module_from_spec(spec)
    return None


extension = _load()


def language() -> str:
    return "C" if extension else "Python"


def new_core(thread: int | None, age_seconds: float) -> Core:
    return (_core_on(extension.Core) if extension else Core)(thread, age_seconds)


@functools.cache
def _core_on(base: type) -> type[Core]:
    """The C type has the fields and the hot methods, and Python's class adds the rest."""
    return type("CompiledCore", (base, Core), {})
