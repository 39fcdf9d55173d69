"""Where a process records, and how it tells its children."""

import os
from pathlib import Path

import msgspec
from msgspec.structs import replace

from distlog.events.job import Abilities
from distlog.settings import Settings
from distlog.store import layout, staging
from distlog.store.layout import Identity

VARIABLE = "_DISTLOG_PLACE"
LAUNCHER, RANK, CHILD = "launcher", "rank", "child"


class Place(msgspec.Struct, frozen=True, kw_only=True):
    settings: Settings
    identity: Identity
    folder: str
    launcher: str
    abilities: Abilities  # of its launcher
    role: str
    attempt: int = 0
    rank: int | None = None
    world_size: int = 1
    scratch: str | None = None  # a temporary directory that the launcher's processes share
    staging: str | None = None  # the local directory that stands in for DISTLOG_DIR
    redirected: bool = False  # torchrun sends the ranks' output to files
    has_watcher: bool = False  # once it has peers: a process that watches this rank from outside
    is_presumed: bool = False  # its run is a guess from a scheduler's variables, until its group

    @property
    def run(self) -> Path:
        """Where to write. It is on a local disk if there is one."""
        return Path(self.staging or self.settings.dir, self.identity.id)

    @property
    def home(self) -> Path:
        """Where the user finds the run. Using it may mean waiting for a network disk."""
        return Path(self.settings.dir, self.identity.id)

    @property
    def spools(self) -> Path:
        return self.run / layout.SPOOLS / self.folder

    @property
    def share_bytes(self) -> int:
        return self.settings.max_bytes // self.world_size

    @property
    def is_own_launcher(self) -> bool:
        """A rank that has no process of distlog's above it."""
        return self.role == RANK and not self.abilities.sees_exit_codes

    @property
    def looks_after_folder(self) -> bool:
        """With no node process, each folder of spools is up to the process that made it."""
        made_it = self.role == LAUNCHER or self.is_own_launcher
        return made_it and not self.abilities.runs_node_process

    @property
    def speaks_for_job(self) -> bool:
        """Where there is no node process to do so."""
        if self.role == RANK and self.abilities.outlives_ranks:
            return False
        return self.looks_after_folder and (self.role == LAUNCHER or self.rank == 0)

    @property
    def is_watched(self) -> bool:
        """From outside, by a process that also speaks of what it sees."""
        return self.abilities.runs_node_process or (self.has_watcher and self.world_size > 1)

    def of_rank(self, rank: int) -> "Place":
        """Returns a rank's place. A rank that looks after its folder gets a new folder."""
        given = replace(self, role=RANK, rank=rank)
        if given.looks_after_folder:
            return replace(given, folder=layout.new_folder(), staging=None).staged()
        return given

    def staged(self) -> "Place":
        """Returns this place with a staging directory, if DISTLOG_DIR calls for one."""
        directory = staging.choose(self.settings.dir, self.folder)
        return replace(self, staging=directory) if directory else self

    def publish(self) -> None:
        os.environ[VARIABLE] = msgspec.json.encode(self).decode()


def inherited() -> Place | None:
    text = os.environ.get(VARIABLE)
    return msgspec.json.decode(text, type=Place) if text else None


def withdraw() -> None:
    os.environ.pop(VARIABLE, None)
