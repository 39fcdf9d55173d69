"""The ranks' checksums, with the names of the weights that they belong to."""

import collections
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

from msgspec.structs import replace

from distlog.analysis.record import Record
from distlog.events.learning import CheckedWeights, Checksums, SpotCheck
from distlog.merge.rows import Typed

_BY_UPDATES = "TRY_CAST(data ->> 'updates' AS BIGINT), step"


class WeightCheck(NamedTuple):
    step: int
    of: CheckedWeights
    sums: Checksums


class AnyCheck(NamedTuple):
    """A check of all the weights or of a few."""

    step: int
    of: CheckedWeights
    sums: Checksums | SpotCheck


class WeightHistory(NamedTuple):
    """What became of one model's weights, on ranks that recorded the same."""

    ranks: list[int]
    checks: int
    steps_an_update: float | None
    last: WeightCheck  # without its sums and norms
    # The rest cover the checks that have the last one's weights.
    compared: int
    updates: int
    steps: int
    unmoved: set[int]  # the places of trainable weights that never changed


def histories(record: Record) -> dict[tuple[int, int], list[WeightHistory]]:
    """Returns them by attempt and model, the lowest rank's first."""
    found = collections.defaultdict(list)
    for attempt, ranks, events in record.by_rank(Checksums):
        for model in dict.fromkeys(event.data.model for event in events):
            for peers in _described_alike(record, attempt, model, ranks):
                named = (_named(record, e, peers[0]) for e in events if e.data.model == model)
                if checks := sorted(filter(None, named), key=lambda c: (c.sums.updates, c.step)):
                    found[attempt, model].append(_history(peers, checks))
    return {key: _without_moving_pieces(model) for key, model in found.items()}


def _without_moving_pieces(model: list[WeightHistory]) -> list[WeightHistory]:
    """A shard may hold only padding, or rows that no batch looks up, while its weight learns."""
    moving = {history.last.of.weights[place].name for history in model for place in _moved(history)}
    kept = []
    for history in model:
        weights, pieces = history.last.of.weights, history.last.of.pieces
        excused = {at for at in history.unmoved.intersection(pieces) if weights[at].name in moving}
        # A rank on which nothing at all moves has no excuse.
        is_alive = bool(_moved(history))
        kept.append(history._replace(unmoved=history.unmoved - excused) if is_alive else history)
    return kept


def _moved(history: WeightHistory) -> set[int]:
    """Returns the places of the trainable weights that changed."""
    _, described, last = history.last
    filled = {place for place, weight in enumerate(described.weights) if weight.values}
    return filled - history.unmoved - set(last.frozen)


def _history(ranks: list[int], checks: list[WeightCheck]) -> WeightHistory:
    first, last = checks[0], checks[-1]
    alike = [check.sums for check in checks if check.of is last.of]
    unmoved = {
        place
        for place, weight in enumerate(last.of.weights)
        if weight.values
        and all(one.sums[place] == last.sums.sums[place] for one in alike)
        and all(one.norms[place] == last.sums.norms[place] for one in alike)
    }
    updates = last.sums.updates - first.sums.updates
    return WeightHistory(
        ranks=ranks,
        checks=len(checks),
        steps_an_update=(last.step - first.step) / updates if updates else None,
        last=last._replace(sums=replace(last.sums, sums=[], norms=[])),
        compared=len(alike),
        updates=last.sums.updates - alike[0].updates,
        steps=last.step - next(check.step for check in checks if check.of is last.of),
        unmoved=unmoved - {place for one in alike for place in one.frozen},
    )


def by_updates(
    record: Record,
    attempt: int,
    model: int,
    kind: type[Checksums | SpotCheck] = Checksums,
    after_step: int | None = None,
) -> Iterator[dict[int, AnyCheck]]:
    """Yields each rank's first check after each number of updates, in order."""
    if kind.kind not in record.kinds:
        return
    where = f"attempt = {attempt} AND TRY_CAST(data ->> 'model' AS BIGINT) = {model}"
    if after_step is not None:
        where += f" AND step > {after_step}"
    events = record.rows_of(kind.kind).typed(kind, where=where, order=_BY_UPDATES)
    for _, at_once in itertools.groupby(events, lambda event: event.data.updates):
        checks: dict[int, AnyCheck] = {}
        for event in at_once:
            for peers in _described_alike(record, attempt, model, event.ranks):
                if described := _described(record, event, peers[0]):
                    check = AnyCheck(event.step or 0, described, event.data)
                    checks |= dict.fromkeys(
                        itertools.filterfalse(checks.__contains__, peers), check
                    )
        yield checks


def _described_alike(record: Record, attempt: int, model: int, ranks: list[int]) -> list[list[int]]:
    """Groups the ranks that gave the same descriptions of a model's weights."""
    first_alike = record.derived(_first_alike)[attempt, model]
    alike = collections.defaultdict(list)
    for rank in ranks:
        alike[first_alike.get(rank)].append(rank)
    return list(alike.values())


def _first_alike(record: Record) -> dict[tuple[int, int], dict[int, int]]:
    """Returns, by attempt, model and rank, a rank that stands for all with its descriptions."""
    found: dict[tuple[int, int], dict[int, int]] = collections.defaultdict(dict)
    firsts: dict[tuple[int, ...], int] = {}
    for (attempt, model, rank), events in record.derived(_names).items():
        found[attempt, model][rank] = firsts.setdefault(tuple(map(id, events)), rank)
    return found


def _names(record: Record) -> dict[tuple[int, int, int], list[Typed[CheckedWeights]]]:
    """Returns them by attempt, model and rank."""
    found = collections.defaultdict(list)
    for event in record.typed(CheckedWeights):
        for rank in event.ranks:
            found[event.attempt, event.data.model, rank].append(event)
    return found


def _described(record: Record, event: Typed[Any], rank: int) -> CheckedWeights | None:
    """Returns the weights that a check is of."""
    names = record.derived(_names)[event.attempt, event.data.model, rank]
    earlier = (one.data for one in reversed(names) if (one.step or 0) <= (event.step or 0))
    latest = next(earlier, None)
    return latest if latest and event.data.fits(latest) else None


def _named(record: Record, event: Typed[Checksums], rank: int) -> WeightCheck | None:
    described = _described(record, event, rank)
    return WeightCheck(event.step or 0, described, event.data) if described else None
