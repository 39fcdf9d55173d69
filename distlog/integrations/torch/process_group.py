"""Notices the default process group being made and destroyed."""

import sys
from typing import Any

from distlog.events.job import ProcessGroup
from distlog.integrations.torch import collectives
from distlog.recording.guard import guarded
from distlog.recording.integration import Integration
from distlog.recording.patching import after, wrap
from distlog.recording.recorder import active

_C10D = "torch.distributed.distributed_c10d"


def _attach(c10d: Any) -> None:
    # Inside init_process_group and destroy_process_group, however the script imported those.
    wrap(c10d, "_update_default_pg", after(_changed))
    if c10d.is_initialized():
        guarded(_changed)()


def _changed(*args: Any, **kwargs: Any) -> None:
    recorder, c10d = active(), sys.modules[_C10D]
    if not c10d.is_initialized():
        for on_destroyed in recorder.on_group_destroyed:
            on_destroyed()
        return
    for on_made in recorder.on_group_made:
        on_made(c10d)
    group = c10d._get_default_group()
    backend = str(c10d.get_backend(group))
    collectives.track(group)
    recorder.emit(ProcessGroup(backend=backend, world_size=group.size()))


INTEGRATION = Integration("torch.process_group", {_C10D: _attach})
