"""Where a process records, and how it tells its children."""

import os
from pathlib import Path

import msgspec

from distlog.settings import Settings
from distlog.store import layout
from distlog.store.layout import Identity

_VARIABLE = "_DISTLOG_PLACE"
LAUNCHER, RANK, CHILD = "launcher", "rank", "child"


class Place(msgspec.Struct, frozen=True, kw_only=True):
    settings: Settings
    identity: Identity
    folder: str
    launcher: str
    role: str
    attempt: int = 0
    rank: int | None = None
    world_size: int = 1
    scratch: str | None = None  # a temporary directory that the launcher's processes share
    redirected: bool = False  # torchrun sends the ranks' output to files

    @property
    def run(self) -> Path:
        return Path(self.settings.dir, self.identity.id)

    @property
    def spools(self) -> Path:
        return self.run / layout.SPOOLS / self.folder

    @property
    def share_bytes(self) -> int:
        return self.settings.max_bytes // self.world_size

    def publish(self) -> None:
        os.environ[_VARIABLE] = msgspec.json.encode(self).decode()


def inherited() -> Place | None:
    text = os.environ.get(_VARIABLE)
    return msgspec.json.decode(text, type=Place) if text else None


def withdraw() -> None:
    os.environ.pop(_VARIABLE, None)
