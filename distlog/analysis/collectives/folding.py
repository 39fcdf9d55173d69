"""Lists each group's latest calls, and folds the ranks that made the same one together."""

import collections

import msgspec

from distlog.analysis.collectives import describing
from distlog.analysis.collectives.ledgers import GroupCalls, Ledgers
from distlog.analysis.collectives.rank_calls import Call
from distlog.analysis.collectives.reading import Difference

_AFTER = 3  # positions shown after a difference


class FoldedCall(msgspec.Struct, kw_only=True):
    position: int
    ranks: list[int]
    step: int | None
    op: str
    sizes: list[list[int]] | None  # None where C++ issued it
    dtypes: list[str] | None
    site: str | None
    through: str | None
    returned: bool
    text: str


class FoldedGroup(msgspec.Struct, kw_only=True):
    title: str
    name: str
    backend: str
    ranks: list[int]
    differs_at: int | None  # the first position with different calls, or that some have not reached
    behind: list[int]  # the ranks that have issued fewer calls than another
    calls: list[FoldedCall]


def fold(ledgers: Ledgers, difference: Difference | None, most: int | None) -> list[FoldedGroup]:
    """Lists `most` positions of each group near its difference. Groups that differ come first."""
    clash = difference.clash if difference else None
    folded = []
    for group in ledgers.groups:
        counts = set(group.issued.values())
        is_open = len(counts) > 1
        differs_at = min(counts) + 1 if is_open else None
        if clash and clash.group is group:
            differs_at = clash.position
        if group.calls and (is_open or not group.is_creation):
            folded.append((not (clash and clash.group is group), _fold(group, differs_at, most)))
    folded.sort(key=lambda pair: (pair[0], pair[1].differs_at is None, -len(pair[1].ranks)))
    return [group for _, group in folded]


def _fold(group: GroupCalls, differs_at: int | None, most: int | None) -> FoldedGroup:
    positions = sorted(set().union(*(calls for calls, _ in group.distinct())))
    if most:
        near = [at for at in positions if differs_at is None or at <= differs_at + _AFTER]
        positions = near[-most:] or positions[:most]
    furthest = max(group.issued.values(), default=0)
    return FoldedGroup(
        title=group.title,
        name=group.event.name,
        backend=group.event.backend,
        ranks=group.ranks,
        differs_at=differs_at,
        behind=sorted(rank for rank, count in group.issued.items() if count < furthest),
        calls=[call for position in positions for call in _fold_position(group.at(position))],
    )


def _fold_position(calls: dict[int, Call]) -> list[FoldedCall]:
    alike = collections.defaultdict(list)
    for rank, call in sorted(calls.items()):
        alike[call.step, describing.whole(call), call.has_returned].append(rank)
    return [
        _folded(ranks, calls[ranks[0]]) for ranks in sorted(alike.values(), key=len, reverse=True)
    ]


def _folded(ranks: list[int], call: Call) -> FoldedCall:
    return FoldedCall(
        position=call.position,
        ranks=ranks,
        step=call.step,
        op=call.op,
        sizes=call.sizes,
        dtypes=call.dtypes,
        site=call.made.site,
        through=describing.through(call) or None,
        returned=call.has_returned,
        text=describing.what(call),
    )


def columns(group: FoldedGroup, most: int) -> list[list[int]]:
    """Returns the sets of ranks that made one call at the first difference, smallest first."""
    at = group.differs_at
    sets = [call.ranks for call in group.calls if call.position == at]
    rest = sorted(set(group.ranks).difference(*sets))
    return sorted(filter(None, [*sets, rest]), key=len)[:most]


def side_by_side(group: FoldedGroup, sets: list[list[int]]) -> list[tuple[int, list[str]]]:
    """Returns each position with what the first rank of each set did there."""
    rows: dict[int, list[str]] = {}
    for call in group.calls:
        cells = rows.setdefault(call.position, [""] * len(sets))
        for column, ranks in enumerate(sets):
            if ranks[0] in call.ranks:
                cells[column] = _cell(call)
    for column, ranks in enumerate(sets):
        if (
            ranks[0] in group.behind
            and (row := rows.get(group.differs_at or 0))
            and not row[column]
        ):
            row[column] = "(not issued)"
    return list(rows.items())


def _cell(call: FoldedCall) -> str:
    step = "" if call.step is None else f"step {call.step}: "
    parts = [step + call.text, call.through, call.site, None if call.returned else "not returned"]
    return ", ".join(filter(None, parts))
