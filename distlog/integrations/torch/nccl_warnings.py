"""Has NCCL write its warnings to a file that the node process reads, if they would go nowhere.

NCCL is silent unless NCCL_DEBUG is set. A job with any setting for NCCL's log keeps it as it is.
"""

import os
import sys
from pathlib import Path
from typing import Any

from distlog.integrations.process import environment
from distlog.interruptions import ignoring
from distlog.recording.integration import Integration
from distlog.recording.patching import before, wrap
from distlog.recording.recorder import active
from distlog.store import gpu_notes

_LEVEL, _FILE = "NCCL_DEBUG", "NCCL_DEBUG_FILE"
_FIRST_QUIET_VERSION = (2, 26)  # older ones may print their version to stdout at this level
_is_diverted = False


def _attach(c10d: Any) -> None:
    if sys.modules["torch.version"].cuda and c10d.is_nccl_available():
        wrap(c10d, "init_process_group", before(_divert))
        environment.before_change(_give_way)


def _divert(backend: object, *args: Any, **kwargs: Any) -> None:
    """Runs as late as it can, since NCCL reads its settings at its first use."""
    global _is_diverted
    place = active().place
    if _is_diverted or not (place and place.scratch and place.is_watched) or place.rank is None:
        return
    if backend == "gloo" or _has_log_settings():
        return
    if sys.modules["torch"].cuda.nccl.version() < _FIRST_QUIET_VERSION:
        return
    with ignoring(OSError):  # with no file to write, NCCL would print to stdout
        folder = gpu_notes.nccl_log(place.scratch, place.attempt, place.rank)
        folder.mkdir(exist_ok=True)
        # This goes past os.environ, so the job still sees only its own settings.
        os.putenv(_FILE, str(folder / "%p"))
        os.putenv(_LEVEL, "WARN")
        _is_diverted = True


def _has_log_settings() -> bool:
    if any(name.startswith(_LEVEL) for name in os.environ):
        return True
    for path in (os.environ.get("NCCL_CONF_FILE") or "~/.nccl.conf", "/etc/nccl.conf"):
        with ignoring(OSError):
            if _LEVEL.encode() in Path(os.path.expanduser(path)).read_bytes():
                return True
    return False


def _give_way(name: Any, value: Any) -> None:
    """A script may choose its own settings after it has made its group."""
    global _is_diverted
    if _is_diverted and os.fsdecode(name).startswith((_LEVEL, "NCCL_CONF_FILE")):
        _is_diverted = False
        os.unsetenv(_LEVEL)
        os.unsetenv(_FILE)


INTEGRATION = Integration("torch.nccl_warnings", {"torch.distributed.distributed_c10d": _attach})
