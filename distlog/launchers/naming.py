"""Names a run, and has its processes agree on the name."""

from pathlib import Path
from typing import Any

import msgspec

from distlog.settings import Settings
from distlog.store import layout
from distlog.store.layout import Identity


def script_name(command: list[str]) -> str:
    """'train' for `python train.py` and for `python -m pkg.train`."""
    words = [word for word in command if word not in ("-u", "-m")]
    if len(words) > 1 and Path(words[0]).name.startswith("python"):
        words = words[1:]
    name = Path(words[0]).name.removesuffix(".py").rpartition(".")[2] if words else ""
    return "python" if not name or name.startswith("-") else name


def new_identity(settings: Settings, command: list[str]) -> Identity:
    name = settings.name or script_name(command)
    return Identity.new(name.encode(errors="replace").decode())


def agree(store: Any, key: str, mine: Identity) -> Identity:
    """The first to ask names the run, so nobody waits for a peer that has distlog off."""
    first = store.compare_set(f"distlog/{key}", "", msgspec.json.encode(mine).decode())
    agreed = msgspec.json.decode(first, type=Identity)
    return agreed if layout.RUN_ID.fullmatch(agreed.id) else mine
