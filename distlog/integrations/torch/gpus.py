"""Names the GPUs that a rank works on, so that its node process knows which to sample.

Only the rank can tell: in a container, NVML lists processes under the host's ids. Nothing here
starts CUDA or makes a context.
"""

import sys
from typing import Any

from distlog.events.hardware import INTEGRATION_NAME, GpusInUse
from distlog.integrations.torch import gpu_memory
from distlog.interruptions import ignoring
from distlog.recording.guard import guarded
from distlog.recording.integration import Integration
from distlog.recording.patching import after, wrap
from distlog.recording.place import CHILD
from distlog.recording.recorder import active
from distlog.store import gpu_notes

_LOOKED_AT_STEPS = 3  # by then a job has put its model and batches where they stay
_LEAST_SHARE = 0.25  # of the rank's fullest GPU; less is a stray tensor, as on GPU 0
_uuids: list[str] = []


def _attach(cuda: Any) -> None:
    if sys.modules["torch.version"].cuda:
        wrap(cuda, "set_device", after(_note_chosen_device))
        active().on_open.append(_tell)
        active().on_fork.append(_look_at_first_steps)
        _look_at_first_steps()


def _look_at_first_steps() -> None:
    active().steps.before_step.append(_note_filled_devices)


def _note_chosen_device(*args: Any, **kwargs: Any) -> None:
    """The first choice stands in until a step begins, since a fault may come before that."""
    cuda = sys.modules["torch.cuda"]
    if not _uuids and cuda.is_initialized():
        _note([cuda.current_device()])


@guarded
def _note_filled_devices() -> None:
    """Asks the allocator, since a job need never call `set_device`."""
    steps = active().steps
    if steps.count + 1 >= _LOOKED_AT_STEPS:
        steps.before_step = [call for call in steps.before_step if call is not _note_filled_devices]
    sizes = [figures.reserved_bytes for figures in gpu_memory.of_each_gpu()]
    if any(sizes):
        _note([at for at, size in enumerate(sizes) if size >= max(sizes) * _LEAST_SHARE])


def _note(devices: list[int]) -> None:
    properties = sys.modules["torch.cuda"].get_device_properties
    uuids = [f"GPU-{properties(device).uuid}" for device in devices]
    if uuids != _uuids:
        _uuids[:] = uuids
        _tell()


@guarded
def _tell() -> None:
    recorder = active()
    if _uuids and recorder.spool and recorder.place and recorder.place.role != CHILD:
        recorder.emit(GpusInUse(uuids=list(_uuids)))
        with ignoring(OSError):  # the spool reports a failing disk
            gpu_notes.write(recorder.spool.folder, recorder.spool.writer, _uuids)


INTEGRATION = Integration(INTEGRATION_NAME, {"torch.cuda": _attach})
