"""Records what a node runs: its code, arguments, versions and communication settings."""

import hashlib
import os
import platform
import sys
from importlib import metadata
from pathlib import Path

from distlog.events.codec import REDACTED
from distlog.events.secrets import redact_command
from distlog.events.setup import NodeSetup
from distlog.events.urls import public
from distlog.integrations.process.stacks import OWN, owner_of
from distlog.interruptions import ignoring
from distlog.recording.guard import guarded
from distlog.recording.integration import Integration
from distlog.recording.recorder import active
from distlog.settings import ALERT_VARIABLE

_PACKAGES = ("torch-distlog", "torch", "torchrec", "fbgemm-gpu", "fbgemm-gpu-cpu", "torchx")
# These count only where the job has imported them.
_MODULES = ("numpy", "transformers", "accelerate", "lightning", "deepspeed")
# A list of what is recorded, since no list of what is secret could be complete.
_VARIABLES = ("DISTLOG_", "NCCL_", "GLOO_", "TORCH_", "PYTORCH_", "CUDA_VISIBLE_", "OMP_NUM_")
_MAX_FILES = 300
_has_recorded = False


def versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for package in _PACKAGES:
        for installed in metadata.distributions(name=package):
            # An uninstall may leave a bare folder.
            if installed.read_text("METADATA") or installed.read_text("PKG-INFO"):
                found.setdefault(package, installed.version)
    return found


def environment() -> dict[str, str]:
    chosen = [
        f"{name}={public(text)}" for name, text in os.environ.items() if name.startswith(_VARIABLES)
    ]
    found = dict(pair.split("=", 1) for pair in redact_command(chosen))
    return found | {ALERT_VARIABLE: REDACTED} if found.get(ALERT_VARIABLE) else found


def _attach(module: object) -> None:
    active().on_group_made.append(_record)


@guarded
def _record(c10d: object) -> None:
    global _has_recorded
    place = active().place
    local_rank = os.environ.get("LOCAL_RANK") or os.environ.get("SLURM_LOCALID") or "0"
    if _has_recorded or local_rank != "0" or not place or place.world_size == 1:
        return
    _has_recorded = True
    imported = {name: _attribute(name, "__version__") for name in _MODULES}
    event = NodeSetup(
        script=os.path.basename(_attribute("__main__", "__file__") or sys.argv[0]),
        digests=_digests(),
        arguments=redact_command(sys.argv)[1:],
        versions=versions() | {name: version for name, version in imported.items() if version},
        environment=environment(),
    )
    active().emit(event)


def _attribute(module: str, name: str) -> str | None:
    """Past a lazy module's own lookup, which would import it."""
    with ignoring(KeyError, AttributeError):
        value = object.__getattribute__(sys.modules[module], "__dict__")[name]
        return value if isinstance(value, str) else None
    return None


def _digests() -> dict[str, str]:
    """Returns the digests of the script, and of the modules in and below its folder."""
    script = _attribute("__main__", "__file__")
    top = os.path.dirname(os.path.abspath(script)) + os.sep if script else None
    files = {name: _attribute(name, "__file__") for name in list(sys.modules)}
    modules = {
        name: file
        for name, file in files.items()
        if file and top and os.path.abspath(file).startswith(top) and owner_of[file] is OWN
    }
    digests = {}
    for name, file in list(({"__main__": script} | modules).items())[:_MAX_FILES]:
        with ignoring(OSError):
            if file and file.endswith(".py") and name != "__mp_main__":
                source = Path(file).read_bytes().replace(b"\r\n", b"\n")
                digests[name] = hashlib.sha256(source).hexdigest()[:12]
    return digests


INTEGRATION = Integration("process.setup", {"sys": _attach})
