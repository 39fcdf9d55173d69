"""Finds every built-in kind of event."""

import importlib
import pkgutil

from distlog import events
from distlog.events.codec import Payload


def built_in_kinds() -> list[type[Payload]]:
    names = (found.name for found in pkgutil.iter_modules(events.__path__, "distlog.events."))
    items = (item for name in names for item in vars(importlib.import_module(name)).values())
    classes = dict.fromkeys(item for item in items if isinstance(item, type))
    return [cls for cls in classes if issubclass(cls, Payload) and "kind" in vars(cls)]
