"""Works out from the lifecycle events which ranks each attempt had, and whose record is whole."""

import collections
from typing import Any

import msgspec

from distlog.events.job import (
    Exit,
    Finish,
    Gather,
    LaunchFailure,
    Node,
    Process,
    ProcessGroup,
    Start,
)
from distlog.merge import upgrade
from distlog.merge.manifest import Attempt, Manifest
from distlog.merge.rows import Rows, Typed
from distlog.merge.unmerged import Unmerged


class _BareExit(Exit, kw_only=True):
    """Its state is not decoded, which for thousands of ranks takes seconds."""

    state: msgspec.Raw = msgspec.Raw()  # type: ignore[assignment]


def describe(manifest: Manifest, rows: Rows | Unmerged, sizes: dict[str, int]) -> None:
    """Fills in the manifest's attempts, command and versions. `sizes` is by segment name."""
    by_attempt: dict[int, list[Typed[Any]]] = {writer.attempt: [] for writer in manifest.writers}
    for event in rows.typed(
        Start, Node, Process, ProcessGroup, _BareExit, Finish, Gather, LaunchFailure
    ):
        by_attempt[event.attempt].append(event)
        if isinstance(event.data, Start) and not manifest.command:
            manifest.command, manifest.versions = event.data.command, event.data.versions
    manifest.attempts = [
        _attempt(number, events, manifest, sizes) for number, events in sorted(by_attempt.items())
    ]


def _attempt(
    number: int, events: list[Typed[Any]], manifest: Manifest, sizes: dict[str, int]
) -> Attempt:
    attempt = Attempt(number=number)
    present = {w.rank for w in manifest.writers if w.attempt == number and w.rank is not None}
    hosts: dict[str, set[int]] = collections.defaultdict(set)
    finished, whole, never_started = set[int](), set[int](), set[int]()
    for event in events:
        match event.data:
            case Start(launcher=launcher, abilities=abilities, world_size=size):
                attempt.world_size = max(attempt.world_size, size)
                if not attempt.launcher_abilities.sees_exit_codes:  # spawn's caller began as a rank
                    attempt.launcher = launcher
                    attempt.abilities = upgrade.abilities(launcher, abilities)
            case ProcessGroup(world_size=size, backend=backend) if backend != "fake":
                attempt.world_size = max(attempt.world_size, size)
            case Node(host=host, ranks=ranks):
                hosts[host].update(ranks)
            case Process(host=host):
                hosts[host].update(event.ranks)
            case LaunchFailure() if not present:
                never_started.update(range(attempt.world_size))
            case Finish() | Gather():
                finished.update(event.ranks)
            case Exit(rank=rank, code=code, segment_bytes=written, stopped_by_launcher=stopped):
                if attempt.exit_codes.get(rank) is None:  # with no agent, several may tell of it
                    attempt.exit_codes[rank] = code
                if stopped and not any(written.values()):  # a peer failed before this rank was up
                    never_started.add(rank)
                if all(sizes.get(name, 0) >= size for name, size in written.items()):
                    whole.add(rank)
    if attempt.launcher_abilities.runs_node_process:  # such a launcher knows the whole job's size
        attempt.stray_ranks = sorted(rank for rank in present if rank >= attempt.world_size)
        present.difference_update(attempt.stray_ranks)
        for on_host in hosts.values():
            on_host.difference_update(attempt.stray_ranks)
    attempt.world_size = max(attempt.world_size, max(present, default=0) + 1)
    # Where no launcher has reported, a rank's own last word, or its latest gather(), has to do.
    whole |= finished - attempt.exit_codes.keys()
    attempt.hosts = {host: sorted(ranks) for host, ranks in hosts.items() if ranks}
    attempt.missing_ranks = sorted(set(range(attempt.world_size)) - present - never_started)
    attempt.partial_ranks = sorted(present - whole)
    return attempt
