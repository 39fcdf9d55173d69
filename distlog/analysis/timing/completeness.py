"""Puts a step's saves together as one checkpoint, and says from the record what it lacks."""

import collections
import os
import re
from collections.abc import Iterable
from typing import NamedTuple

from distlog.analysis.failures import endings
from distlog.analysis.record import Record
from distlog.analysis.timing.checkpoints import Transfer, transfers
from distlog.events.timing import NO_WEIGHTS, SAVE

_NUMBER = re.compile(r"\d+")
_NUMBERED_FOLDER = re.compile(r"(checkpoint|ckpt|step|epoch|iter)[-_=]?\d+", re.IGNORECASE)
_SHARD = re.compile(r"(.*)-\d{5}-of-(\d{5})\.\w+")
# Trainer, Accelerate and DeepSpeed write these files, and load the folder that holds them.
_FILE_OF_A_FOLDER = re.compile(r"training_args\.bin|random_states_\d+\.pkl|.*mp_rank_\d+_.*")
_COMPARED_CHECKPOINTS = 2  # a part that both of the last two had is expected again


class SavedPart(NamedTuple):
    """Saves of the same part, such as `best.pt` and `last.pt`, can stand in for each other."""

    rank: int
    has_weights: bool
    identity: int | str  # the digest of the weights' keys, or else the file's name without numbers


class SavedStep(NamedTuple):
    step: int | None
    saves: list[Transfer]
    missing: set[
        SavedPart
    ]  # the job saves these at other steps, and ended before it began them here
    shared_folders: set[str]  # several steps have saved there, so none of them is a checkpoint

    def has_weights(self, usable: Iterable[Transfer]) -> bool:
        """Whether the `usable` ones of its saves hold all of the weights."""
        usable = list(usable)
        needed = {part for part in self._parts() if part.has_weights}
        return bool(needed) and needed <= set(map(_part_of, usable)) and _has_all_shards(usable)

    @property
    def finished(self) -> list[Transfer]:
        return [save for save in self.saves if save.is_complete]

    @property
    def was_completed(self) -> bool:
        return self.has_weights(self.finished) and self._parts() <= set(
            map(_part_of, self.finished)
        )

    def names(self, saves: list[Transfer]) -> list[str]:
        """Returns what a user would load: the weights' files, or the folders that they are in."""
        folders = _checkpoint_folders(saves, self.shared_folders)
        named = [save for save in saves if save.may_hold_weights] or saves
        named.sort(key=lambda save: save.rank)
        return list(dict.fromkeys(folders.get(save.path, save.path) for save in named))

    def _parts(self) -> set[SavedPart]:
        return set(map(_part_of, self.saves)) | self.missing


def _part_of(save: Transfer) -> SavedPart:
    identity = save.keys_digest or _NUMBER.sub("#", os.path.basename(save.path))
    return SavedPart(save.rank, save.may_hold_weights, identity)


def saved_steps(record: Record, attempt: int) -> list[SavedStep]:
    """Returns the steps after which the attempt saved a checkpoint or began to, oldest first."""
    by_step = collections.defaultdict(list)
    for one in record.derived(transfers):
        if (one.attempt, one.op, one.is_state) == (attempt, SAVE, True):
            by_step[one.step].append(one)
    uses = collections.Counter(
        folder
        for saves in by_step.values()
        for folder in {folder for save in saves for folder in _two_folders_above(save.path)}
    )
    shared = {folder for folder, steps in uses.items() if steps > 1}
    last_steps, found = _last_steps(record, attempt), list[SavedStep]()
    for step, all_saves in by_step.items():
        # Arguments, results and data belong to a checkpoint only by lying in its folder.
        folders = _checkpoint_folders(all_saves, shared)
        if saves := [one for one in all_saves if one.holds != NO_WEIGHTS or one.path in folders]:
            # A rank that went on training had saved all that it meant to.
            ended_here = {rank for rank, last in last_steps.items() if last <= (step or 0)}
            expected = _usual_parts(saves, found) if ended_here else set()
            missing = {part for part in expected if part.rank in ended_here}
            found.append(SavedStep(step, saves, missing - set(map(_part_of, saves)), shared))
    return found


def last_completed(record: Record, attempt: int) -> SavedStep | None:
    """Returns the last checkpoint that was completed, and that no later save wrote over."""
    later_paths: set[str] = set()
    for saved in reversed(saved_steps(record, attempt)):
        kept = [save for save in saved.finished if save.path not in later_paths]
        if saved.was_completed and saved.has_weights(kept):
            return saved
        later_paths |= {save.path for save in saved.saves}
    return None


def _last_steps(record: Record, attempt: int) -> dict[int, int]:
    """Returns the last step that each rank is known to have begun."""
    outcome = endings.of_attempt(record, attempt)
    return {rank: (end.state and end.state.step) or 0 for rank, end in outcome.ranks.items()}


def _usual_parts(saves: list[Transfer], earlier: list[SavedStep]) -> set[SavedPart]:
    """Only checkpoints with weights of a like name count: a job may also export its best model."""

    def patterns(saves: list[Transfer]) -> set[str]:
        return {_NUMBER.sub("#", save.path) for save in saves if save.may_hold_weights}

    wanted, alike = patterns(saves), list[set[SavedPart]]()
    for saved in reversed(earlier):
        if wanted & patterns(saved.saves):
            alike.append(set(map(_part_of, saved.saves)))
        if len(alike) == _COMPARED_CHECKPOINTS:
            break
    return set.intersection(*alike) if alike else set()


def _has_all_shards(saves: list[Transfer]) -> bool:
    """A name such as model-00001-of-00003.safetensors says how many files there are."""
    shards = filter(None, map(_SHARD.fullmatch, {save.path for save in saves}))
    counts = collections.Counter((shard[1], int(shard[2])) for shard in shards)
    return all(count >= total for (_, total), count in counts.items())


def _two_folders_above(path: str) -> tuple[str, str]:
    parent = os.path.dirname(path)
    return parent, os.path.dirname(parent)


def _is_numbered(name: str, step: int) -> bool:
    """Any other bare number may be a date, or the id of the job."""
    return bool(_NUMBERED_FOLDER.search(name)) or name.lstrip("0") in (str(step), str(step + 1))


def _checkpoint_folders(saves: list[Transfer], shared: set[str]) -> dict[str, str]:
    """Maps each path that is loaded as a part of a folder to that folder."""
    numbered, others = collections.defaultdict(set), collections.defaultdict(set)
    for save in saves:
        above = _two_folders_above(save.path)
        for folder in above:
            if folder not in shared and _is_numbered(os.path.basename(folder), save.step or 0):
                numbered[folder].add(save.path)
                break
        else:
            others[above[0]].add(save.path)
    found: dict[str, str] = {}
    for folder, paths in (numbered | others).items():
        names = [os.path.basename(path) for path in paths]
        is_a_librarys = any(_FILE_OF_A_FOLDER.fullmatch(n) or _SHARD.fullmatch(n) for n in names)
        # `save_pretrained` puts a configuration, which no hook sees, beside its one file.
        has_several = len(names) > 1 or names[0].endswith(".safetensors")
        if is_a_librarys or (folder in numbered and has_several):
            found |= dict.fromkeys(paths, folder)
    return found
