"""Finds sends and receives that are stuck although both ends have issued them."""

import collections
from collections.abc import Callable
from typing import NamedTuple

from distlog.analysis.collectives.ledgers import GroupCalls, Ledgers
from distlog.analysis.collectives.rank_calls import Call
from distlog.store.ring import CALLING, WAITING

_BUFFERED_BYTES = 4 * 2**20  # a send that fits NCCL's default buffer may end with no receive


class SendEnd(NamedTuple):
    """One rank's end of a send."""

    rank: int
    peer: int
    group: GroupCalls
    call: Call

    @property
    def key(self) -> tuple[int, int]:
        """Returns what its two ends have in common."""
        return id(self.group), self.call.position


def _transfers(ledgers: Ledgers, enqueued: bool) -> list[SendEnd]:
    """Returns those of the training threads, in the order in which they were issued."""
    found = [
        SendEnd(rank, sum(group.ranks) - rank, group, call)
        for group in ledgers.groups
        if group.is_pair and len(group.ranks) == 2 and group.enqueues == enqueued
        for rank, calls in group.calls.items()
        for call in calls.values()
        if not call.made.in_thread
    ]
    return sorted(found, key=lambda transfer: transfer.call.time)


def waited_for(ledgers: Ledgers) -> dict[int, SendEnd]:
    """Returns the send or receive on gloo in which each rank waits, if it does."""
    return {
        one.rank: one
        for one in _transfers(ledgers, enqueued=False)
        if one.call.state in (CALLING, WAITING) and one.call.step in (None, ledgers.steps[one.rank])
    }


def with_other_tags(ledgers: Ledgers) -> list[SendEnd]:
    """Returns a send and a receive that wait for each other with different tags, or nothing."""
    waiting = waited_for(ledgers)
    for send in (one for one in waiting.values() if one.call.op == "send"):
        receive = waiting.get(send.peer)
        if receive and receive.group is send.group and receive.call.tag != send.call.tag:
            return [send, receive]
    return []


def crossed(ledgers: Ledgers) -> list[SendEnd]:
    """Returns the calls of a circle of ranks whose devices each wait for the next one's.

    On NCCL all hosts issue their calls, so only their order shows such a deadlock.
    """
    by_rank = collections.defaultdict(list)
    by_two_ranks: dict[object, dict[int, list[SendEnd]]] = collections.defaultdict(dict)
    for one in _transfers(ledgers, enqueued=True):
        if one.call.position in one.group.calls.get(one.peer, ()):
            by_rank[one.rank].append(one)
            between = one.group.event.name, one.group.event.ranks
            by_two_ranks[between].setdefault(one.rank, []).append(one)
    circle = _harmful_circle(by_rank, lambda call: call.made.blocking, ledgers)
    # The calls between two ranks share a stream, on which even `isend` and `irecv` run in order.
    for queues in by_two_ranks.values():
        circle = circle or _harmful_circle(queues, lambda call: not call.made.batched, ledgers)
    return sorted(circle, key=lambda transfer: transfer.rank)


def _harmful_circle(
    queues: dict[int, list[SendEnd]], holds_up_the_next: Callable[[Call], bool], ledgers: Ledgers
) -> list[SendEnd]:
    """Small sends may cross in every step and do no harm, so they count only if that is new."""

    def is_recent(one: SendEnd) -> bool:
        if one.call.step is None:
            return one.call.position == one.group.issued[one.rank]
        return one.call.step >= ledgers.steps[one.rank] - 1

    def surely_holds_up(call: Call) -> bool:
        return holds_up_the_next(call) and (call.op == "recv" or call.values > _BUFFERED_BYTES)

    circle = _first_circle(queues, holds_up_the_next)
    return circle if all(map(is_recent, circle)) else _first_circle(queues, surely_holds_up)


def _first_circle(
    queues: dict[int, list[SendEnd]], holds_up_the_next: Callable[[Call], bool]
) -> list[SendEnd]:
    """Plays each rank's calls as far as they go, and follows those that are left to their peers."""
    left = {rank: collections.deque(queue) for rank, queue in queues.items()}
    unstarted = {(one.rank, one.key) for queue in queues.values() for one in queue}
    may_move = list(left)
    while may_move:
        queue = left[may_move.pop()]
        while queue:
            rank, peer, _, call = head = queue[0]
            if (rank, head.key) in unstarted:
                unstarted.remove((rank, head.key))
                may_move += left.keys() & {peer}
            if (peer, head.key) in unstarted and holds_up_the_next(call):
                break
            queue.popleft()
    stuck = {rank: queue[0] for rank, queue in left.items() if queue}
    if not stuck:
        return []
    path, rank = [], min(stuck)
    while rank not in path:
        path.append(rank)
        rank = stuck[rank].peer
    return [stuck[member] for member in path[path.index(rank) :]]
