"""Finds which ranks a hung job waits for, from their collectives or else from their stacks.

On NCCL a host blocks wherever it next needs its device, so its stack never makes a rank the cause.
"""

import collections
import re
from collections.abc import Sequence
from typing import NamedTuple

from distlog.analysis.collectives import describing, habits, transfers, waits
from distlog.analysis.collectives.ledgers import Ledgers
from distlog.analysis.collectives.reading import Difference
from distlog.analysis.collectives.transfers import SendEnd
from distlog.analysis.collectives.waits import Wait
from distlog.analysis.failures.endings import Outcome
from distlog.analysis.failures.positions import Position
from distlog.analysis.findings.failed.collective_mismatch import sides_in_words
from distlog.analysis.wording import agreeing, listing
from distlog.events.collectives import CREATION
from distlog.events.ranks import name_ranks

_SHOWN_WAITS = 4
_SETTLED_SECONDS = 2  # NCCL's watchdog has by then noticed every call that has finished
_JOINED = re.compile(r"(\d+)/(\d+) clients joined")
# These files run only while torch compiles, and never in a compiled graph.
_COMPILER = re.compile(
    r"torch/_dynamo/(convert_frame|symbolic_convert|output_graph)\.py"
    r"|torch/_inductor/(graph|scheduler|async_compile|cpp_builder|select_algorithm)\.py"
)
_COMPILE_AT_ONCE = (
    "Give all ranks the same shapes in the same step, so that they compile at once. Or raise the"
    " process group's timeout and DISTLOG_STALL_SECONDS."
)
_FROZEN = "The process is stopped, swapped out, or in native code that holds the GIL."
_READ_STACK = (
    "Look at that rank's stack above. If the rank is evaluating or saving a checkpoint, raise the"
    " process group's timeout and DISTLOG_STALL_SECONDS."
)
_SAME_CALLS = "Give every rank the same number of batches and the same collectives."
_SEND_FIRST = "Let one side send first and the other receive, or use batch_isend_irecv."
_DEADLOCK = "waited for ranks that were waiting in turn, which is a deadlock"
_DEVICES = "Check each host's GPUs (`dmesg` shows Xid errors) and the network between the hosts."
_TELL_APART = (
    "Check whether the last line of the stack above reads from the GPU. distlog can tell this only"
    " if torch's Flight Recorder is on and TORCH_NCCL_BLOCKING_WAIT is not set."
)


class Blame(NamedTuple):
    ranks: list[int]
    what: str  # what these ranks did, or what is known where no rank is named
    advice: str
    evidence: Sequence[str] = ()
    step: int | None = None  # of the calls at fault, since hosts may have gone on


def with_transfers(positions: dict[int, Position], ledgers: Ledgers) -> dict[int, Position]:
    """Adds the waits in gloo's sends and receives, of which only the ledger knows."""
    waiting = {
        rank: positions[rank]._replace(waiting=True, collective=transfer.call.op)
        for rank, transfer in transfers.waited_for(ledgers).items()
        if rank in positions
    }
    return positions | waiting


def find(
    positions: dict[int, Position],
    unseen: list[int],
    ledgers: Ledgers,
    difference: Difference | None,
    too_late: dict[int, float],
) -> Blame:
    if difference:
        return of_difference(difference)
    if _all_in(tagged := transfers.with_other_tags(ledgers), positions):
        what = "waited in a send and a receive whose tags differ"
        return _of_transfers(tagged, what, "Give a send and its receive the same tag.")
    blame = _of_counts(positions, unseen, ledgers, too_late)
    if blame.ranks:
        return blame
    if _all_in(crossed := transfers.crossed(ledgers), positions):
        return _of_transfers(crossed, _DEADLOCK, _SEND_FIRST)
    return _of_devices(positions, ledgers) or blame


def _of_devices(positions: dict[int, Position], ledgers: Ledgers) -> Blame | None:
    """Names a GPU that alone has not finished a call. Only a stalled rank's count is current."""
    alone = waits.unfinished_alone(ledgers)
    ranks = sorted(r for r in alone if r in positions and positions[r].paused >= _SETTLED_SECONDS)
    if not ranks:
        return None
    group, call = alone[ranks[0]]
    evidence = (
        f"At position {call.position:,} of {group.title}, only the GPU of rank {ranks[0]} has not"
        f" finished {describing.whole(call)}."
    )
    advice = "Check that GPU (`dmesg` on its host shows Xid errors) and its links."
    return Blame(ranks, "did not finish a call that all peers have finished", advice, [evidence])


def _all_in(stuck: list[SendEnd], positions: dict[int, Position]) -> bool:
    return bool(stuck) and all(transfer.rank in positions for transfer in stuck)


def _of_transfers(stuck: list[SendEnd], what: str, advice: str) -> Blame:
    told = [
        f"rank {rank} waits for rank {peer} in {describing.whole(call)}"
        for rank, peer, _, call in stuck
    ]
    steps = [transfer.call.step for transfer in stuck if transfer.call.step is not None]
    ranks, text = sorted(transfer.rank for transfer in stuck), listing(told, most=_SHOWN_WAITS)
    return Blame(ranks, what, advice, [f"{text[0].upper()}{text[1:]}."], min(steps, default=None))


def _of_counts(
    positions: dict[int, Position], unseen: list[int], ledgers: Ledgers, too_late: dict[int, float]
) -> Blame:
    # The record of a rank that was not seen standing still may be out of date.
    found = [w for w in waits.open_waits(ledgers, too_late) if positions.keys() >= set(w.missing)]
    if found:
        blame = _of_waits(found, positions, unseen, ledgers)
        return blame._replace(evidence=[*blame.evidence, _in_words(found, blame.ranks)])
    if silent := [rank for rank, position in positions.items() if not position.responsive]:
        return Blame(silent, "stopped responding", _FROZEN)
    if ledgers.enqueues and not unseen and any(p.waiting for p in positions.values()):
        return Blame(
            [], "all ranks have issued the same calls, and one call does not finish", _DEVICES
        )
    if ledgers.enqueues and not unseen and any(p.could_wait_unseen for p in positions.values()):
        return Blame(
            [],
            "all ranks have issued the same calls, and may be waiting for one of them",
            _TELL_APART,
        )
    return _of_stacks(positions, unseen, may_blame=not ledgers.enqueues)


def of_difference(difference: Difference) -> Blame:
    clash = difference.clash
    if difference.ran_out and clash:
        what = "ran out of data first, while the others trained on"
        advice = "Give every rank the same number of batches, or train under DDP's `join()`."
        return Blame(difference.ran_out, what, advice, [sides_in_words(clash)])
    return Blame(
        difference.ranks, "made different calls from the other ranks", "Fix the mismatch above."
    )


def of_rendezvous(
    outcome: Outcome, positions: dict[int, Position], unseen: list[int]
) -> Blame | None:
    """Ranks with no record are named only if the rendezvous lacked just that many ranks."""
    for ending in outcome.ranks.values():
        joined = _JOINED.search(ending.failure.data.message) if ending.failure else None
        if joined and int(joined[2]) - int(joined[1]) == len(unseen) > 0:
            advice = (
                "Check that the missing ranks were started, with the same address, port and world"
                " size."
            )
            return Blame(unseen, "never reached the rendezvous", advice)
    return None


def _of_waits(
    found: list[Wait], positions: dict[int, Position], unseen: list[int], ledgers: Ledgers
) -> Blame:
    if not (blamed := waits.holding_up(found)):
        at_work = [rank for rank, position in positions.items() if not position.waiting]
        blamed = waits.in_a_circle(found, at_work)
        if not set(blamed) <= set(at_work):
            return _of_deadlock(found, blamed, ledgers)
    if ledgers.enqueues and all(positions[rank].waiting for rank in blamed):
        behind = agreeing(
            blamed, "is behind only because it waits", "are behind only because they wait"
        )
        return Blame([], f"{behind} for an earlier call to finish", _DEVICES)
    if unseen and all(positions[rank].waiting for rank in blamed):
        return _of_unseen(positions, unseen)
    if ledgers.enqueues:
        blamed = [rank for rank in blamed if not positions[rank].waiting]
        if all(positions[rank].could_wait_unseen for rank in blamed):
            what = f"{agreeing(blamed, 'is', 'are')} behind, and may be stuck or waiting for a GPU"
            return Blame([], what, _TELL_APART)
        blamed = [rank for rank in blamed if not positions[rank].could_wait_unseen]
    if not any(positions[rank].responsive for rank in blamed):
        return Blame(blamed, "stopped responding", _FROZEN)
    for_blamed = _waits_for(blamed, found)
    if all(
        (wait.group.event.holds, wait.group.event.name) == (CREATION, "0") for wait in for_blamed
    ):
        return Blame(blamed, "never reached the rendezvous in init_process_group", _READ_STACK)
    if all(positions[rank].waiting for rank in blamed):
        return Blame(
            blamed,
            "waited in another collective, and did not issue the call that the others wait in",
            _SAME_CALLS,
        )
    return _of_outsiders(blamed, positions)


def _of_outsiders(ranks: list[int], positions: dict[int, Position]) -> Blame:
    what = "stayed outside the collective that the others wait in"
    if all(any(map(_COMPILER.search, positions[rank].stack)) for rank in ranks):
        return Blame(ranks, f"{what}, while compiling", _COMPILE_AT_ONCE)
    return Blame(ranks, what, _READ_STACK)


def _of_deadlock(found: list[Wait], circle: list[int], ledgers: Ledgers) -> Blame:
    departed = {rank: turn for rank in circle if (turn := habits.departure(ledgers, rank))}
    if departed and len(departed) <= len(circle) / 2:
        rank, (usual, instead) = next(iter(departed.items()))
        evidence = (
            f"Rank {rank} went on to {instead.op} ({instead.site}), where in earlier steps it had"
            f" called {usual.op} ({usual.site})."
        )
        what = "left the usual order of calls, and the ranks are in a deadlock"
        return Blame(
            sorted(departed),
            what,
            "Find the condition that sent that rank into another branch.",
            [evidence],
        )
    advice = (
        "Create the groups in the same order on all ranks, including non-members, and issue their"
        " collectives in the same order."
    )
    if all(wait.group.is_pair for wait in found):
        advice = _SEND_FIRST
    return Blame(circle, _DEADLOCK, advice)


def _waits_for(ranks: list[int], found: list[Wait]) -> list[Wait]:
    wanted = set(ranks)
    return [wait for wait in found if not wanted.isdisjoint(wait.missing)]


def _in_words(found: list[Wait], blamed: list[int]) -> str:
    wanted = set(blamed)

    def relevance(wait: Wait) -> tuple[bool, int]:
        return not wanted.isdisjoint(wait.missing), len(wait.waiting)

    lines = []
    for wait in sorted(found, key=relevance, reverse=True)[:_SHOWN_WAITS]:
        call = describing.whole(wait.call) if wait.call else "a call"
        place = wait.group.title
        if not wait.group.is_creation:
            place = f"position {wait.position:,} of {place}"
        lines.append(
            f"For {place}, {name_ranks(wait.waiting)} issued {call}; {name_ranks(wait.missing)} did"
            " not."
        )
    return " ".join(lines)


def _of_unseen(positions: dict[int, Position], unseen: list[int]) -> Blame:
    advice = (
        "Check the ranks that were not seen. They may still be working, may have died, or may have"
        " their record on another node."
    )
    return Blame(
        [],
        f"{name_ranks(positions)} stopped, and the state of {name_ranks(unseen)} is unknown",
        advice,
    )


def _of_stacks(positions: dict[int, Position], unseen: list[int], may_blame: bool) -> Blame:
    outside = [rank for rank, p in positions.items() if not p.waiting]
    if len(outside) == len(positions):
        advice = (
            "If the job is only loading, evaluating or saving a checkpoint, raise"
            " DISTLOG_STALL_SECONDS."
        )
        return Blame([], "no rank is waiting in a collective", advice)
    if outside and may_blame:
        return _of_outsiders(outside, positions)
    steps = {rank: -1 if p.begun is None else p.begun for rank, p in positions.items()}
    if may_blame:
        for values in (steps, {rank: p.enqueued for rank, p in positions.items()}):
            furthest = max(values.values())
            if behind := [rank for rank, value in values.items() if value < furthest]:
                ahead = name_ranks(values.keys() - behind)
                what = f"fell behind {ahead}, and waited in an earlier collective"
                return Blame(behind, what, _SAME_CALLS)
    if unseen:
        return _of_unseen(positions, unseen)
    places = collections.Counter(p.stack for p in positions.values()).most_common()
    advice = "Make all ranks take the same branch."
    if len(places) > 1 and places[0][1] > len(positions) / 2:
        odd = [rank for rank, p in positions.items() if p.stack != places[0][0]]
        return Blame(odd, "called a different collective from the other ranks", advice)
    if len(places) > 1:
        return Blame([], "the ranks wait in different collectives", advice)
    return Blame(
        [], "all ranks wait in the same collective", "Check the network between the hosts."
    )
