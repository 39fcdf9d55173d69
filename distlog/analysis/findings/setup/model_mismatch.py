"""model_mismatch: replicas were built with different parameters."""

import collections
from collections.abc import Iterable, Iterator

from distlog.analysis.findings import facts
from distlog.analysis.findings.check import Check, Stage
from distlog.analysis.findings.failed.restarts import in_its_attempt
from distlog.analysis.findings.finding import ERROR, Finding
from distlog.analysis.findings.sides import minority
from distlog.analysis.record import Record
from distlog.analysis.wording import listing
from distlog.events.ranks import name_ranks
from distlog.events.setup import FROZEN, Replica, Weight

_SHOWN = 8


def find(record: Record) -> Iterator[Finding]:
    for attempt, finding in reversed(record.derived(by_attempt).items()):
        yield in_its_attempt(finding, record, attempt)


def by_attempt(record: Record) -> dict[int, Finding]:
    found = {}
    for attempt in record.manifest.attempts:
        events = record.typed(Replica, attempt.number)
        if finding := compare((event.ranks, event.data) for event in events):
            found[attempt.number] = finding
    return found


def compare(replicas: Iterable[tuple[list[int], Replica]]) -> Finding | None:
    versions: dict[object, dict[str, tuple[Replica, set[int]]]] = collections.defaultdict(dict)
    for ranks, replica in replicas:
        own = versions[replica.number, replica.ranks]
        own.setdefault(repr(replica.weights), (replica, set()))[1].update(ranks)
    for _, own in sorted(versions.items()):
        (usual, most), *others = sorted(own.values(), key=lambda v: (-len(v[1]), min(v[1])))
        odd = [(replica, ranks) for replica, ranks in others if _differences(usual, replica)]
        if odd:
            agreeing = set().union(*(ranks for _, ranks in own.values()))
            agreeing -= set().union(*(ranks for _, ranks in odd))
            return _finding(usual, most, odd, minority([agreeing, *(ranks for _, ranks in odd)]))
    return None


def _finding(
    usual: Replica, most: set[int], odd: list[tuple[Replica, set[int]]], blamed: list[int]
) -> Finding:
    replica, ranks = odd[0]
    differences = _differences(usual, replica)
    evidence = [
        "\n  ".join([f"{name_ranks(own)}, against {name_ranks(most)}:", *_lines(usual, other)])
        for other, own in odd[:3]
    ]
    return Finding(
        code="model_mismatch",
        severity=ERROR,
        ranks=blamed,
        summary=f"{name_ranks(ranks)} gave {replica.wrapper} another model than {name_ranks(most)}:"
        f" they differ in {listing(differences)}.",
        evidence=evidence,
        advice="Build the model from the same code, settings and vocabulary on every rank, and"
        " never from a set.",
    )


def _lines(usual: Replica, odd: Replica) -> list[str]:
    lines = [f"{name}: {how}" for name, how in _differences(usual, odd).items()]
    return lines[:_SHOWN] + ([f"and {len(lines) - _SHOWN:,} more"] if lines[_SHOWN:] else [])


def _differences(usual: Replica, odd: Replica) -> dict[str, str]:
    """By name. Names alone may differ, as under torch.compile: the wrappers go by order."""
    theirs, own = ({weight.name: weight for weight in r.weights} for r in (usual, odd))
    fit = [w[1:] for w in usual.weights] == [w[1:] for w in odd.weights]
    if theirs.keys() != own.keys() and fit:
        return {}
    found = {name: f"only here, {_words(own[name])}" for name in own if name not in theirs}
    found |= {name: "missing" for name in theirs if name not in own}
    for name, weight in own.items():
        if theirs.get(name, weight) != weight:
            found[name] = f"{_words(weight)} in place of {_words(theirs[name])}"
    moved = ((mine, other) for mine, other in zip(own, theirs, strict=False) if mine != other)
    return found or {mine: f"stands in the place of {other}" for mine, other in moved}


def _words(weight: Weight) -> str:
    return f"{'frozen ' if weight.role == FROZEN else ''}{weight.dtype} {weight.shape}"


CHECK = Check(Stage.SET_UP, find, {"model_mismatch": (facts.several_ranks, facts.replicas)})
