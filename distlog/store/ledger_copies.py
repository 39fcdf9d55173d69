"""Stores a ledger once for all the ranks of a node that have it.

The ranks of a job that hangs or ends have mostly made the same calls. The first of their events
holds the ledger with its digest, and the later ones hold only the digest.
"""

import collections
import hashlib
from collections.abc import Iterable
from typing import TypeVar

from msgspec.structs import replace

from distlog.events.codec import encode
from distlog.events.job import Exit, Ledger, RankState, Stall

E = TypeVar("E", Exit, Stall)
# A verdict asks whether a rank's latest call came before or after a peer's failure. A rank whose
# latest call is further than this from a stored ledger's therefore keeps its own times.
_SAME_TIME_US = 50_000
_REMEMBERED = 16  # ledgers for each kind of event, which is more than most nodes have ranks


class StoredLedgers:
    """Remembers the ledgers that one writer has stored in full."""

    def __init__(self) -> None:
        # Each kind stands alone, since a pause may be dropped where an exit is kept.
        self._by_kind: dict[str, collections.deque[Ledger]] = {}

    def fold(self, event: E) -> E:
        """Returns the event as it is to be stored."""
        if not (event.state and (ledger := event.state.ledger) and ledger.entries):
            return event
        stored = self._by_kind.setdefault(event.kind, collections.deque(maxlen=_REMEMBERED))
        if same := next((one for one in stored if _are_alike(one, ledger)), None):
            ledger = Ledger(digest=same.digest, is_whole=False)
        else:
            ledger = replace(ledger, digest=hashlib.sha256(encode(ledger)).hexdigest()[:16])
            stored.append(ledger)
        return replace(event, state=replace(event.state, ledger=ledger))


def _are_alike(first: Ledger, second: Ledger) -> bool:
    latest_us = [(ledger.inside or ledger.entries[-1]).us for ledger in (first, second)]
    is_same_time = abs(latest_us[0] - latest_us[1]) <= _SAME_TIME_US
    return is_same_time and _without_times(first) == _without_times(second)


def _without_times(ledger: Ledger) -> Ledger:
    return replace(
        ledger,
        digest=None,
        entries=[entry._replace(us=0) for entry in ledger.entries],
        older=[entry._replace(us=0) for entry in ledger.older],
        inside=ledger.inside and ledger.inside._replace(us=0),
    )


def by_digest(states: Iterable[RankState | None]) -> dict[str | None, Ledger]:
    """Returns the ledgers that these states hold in full, for others to refer to."""
    ledgers = (state.ledger for state in states if state and state.ledger)
    return {ledger.digest: ledger for ledger in ledgers if ledger.digest and ledger.entries}
