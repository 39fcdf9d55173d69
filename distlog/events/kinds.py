"""Every built-in kind of event."""

from distlog.events import (
    advice,
    collectives,
    ids,
    job,
    measured,
    setup,
    sharding,
    tensors,
    training,
)
from distlog.events.codec import Payload


def built_in_kinds() -> list[type[Payload]]:
    modules = (advice, collectives, ids, job, measured, setup, sharding, tensors, training)
    classes = [
        item for module in modules for item in vars(module).values() if isinstance(item, type)
    ]
    return [cls for cls in classes if issubclass(cls, Payload) and "kind" in vars(cls)]
