"""model_mismatch: replicas were built with different parameters."""

import collections
from collections.abc import Iterable, Iterator

from distlog.analysis.findings import facts
from distlog.analysis.findings.check import Check, Scope, Stage
from distlog.analysis.findings.failed.restarts import in_its_attempt
from distlog.analysis.findings.finding import ERROR, Finding
from distlog.analysis.findings.sides import minority
from distlog.analysis.record import Record
from distlog.analysis.wording import count, listing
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
        models = versions[replica.number, replica.ranks]
        models.setdefault(repr(replica.weights), (replica, set()))[1].update(ranks)
    for _, models in sorted(versions.items()):
        (usual, most), *others = sorted(models.values(), key=lambda v: (-len(v[1]), min(v[1])))
        odd = [(replica, ranks) for replica, ranks in others if _differences(usual, replica)]
        if odd:
            agreeing = set().union(*(ranks for _, ranks in models.values()))
            agreeing -= set().union(*(ranks for _, ranks in odd))
            return _finding(usual, most, odd, minority([agreeing, *(ranks for _, ranks in odd)]))
    return None


def _finding(
    usual: Replica, most: set[int], odd: list[tuple[Replica, set[int]]], blamed: list[int]
) -> Finding:
    replica, ranks = odd[0]
    differences = _differences(usual, replica)
    evidence = [
        "\n  ".join([f"{name_ranks(holders)}, against {name_ranks(most)}:", *_lines(usual, other)])
        for other, holders in odd[:3]
    ]
    return Finding(
        code="model_mismatch",
        severity=ERROR,
        ranks=blamed,
        summary=f"{name_ranks(ranks)} gave {replica.wrapper} a different model from"
        f" {name_ranks(most)}: the models differ in {listing(differences)}.",
        evidence=evidence,
        advice="Build the model from the same code, settings and vocabulary on every rank. Do not"
        " iterate over a set, whose order differs between processes.",
    )


def _lines(usual: Replica, odd: Replica) -> list[str]:
    lines = [f"{name}: {how}" for name, how in _differences(usual, odd).items()]
    return lines[:_SHOWN] + ([f"and {len(lines) - _SHOWN:,} more"] if lines[_SHOWN:] else [])


def _differences(usual: Replica, odd: Replica) -> dict[str, str]:
    """Describes each weight that differs, by its name.

    Names alone may differ, as under torch.compile, because the wrappers match weights by order.
    """
    usual_weights, odd_weights = (
        {weight.name: weight for weight in r.weights} for r in (usual, odd)
    )
    fit = [w[1:] for w in usual.weights] == [w[1:] for w in odd.weights]
    if usual_weights.keys() != odd_weights.keys() and fit:
        return {}
    found = {
        name: f"only here, {_words(odd_weights[name])}"
        for name in odd_weights
        if name not in usual_weights
    }
    found |= {name: "missing" for name in usual_weights if name not in odd_weights}
    for name, weight in odd_weights.items():
        if usual_weights.get(name, weight) != weight:
            found[name] = f"{_words(weight)} instead of {_words(usual_weights[name])}"
    moved = (
        (mine, other)
        for mine, other in zip(odd_weights, usual_weights, strict=False)
        if mine != other
    )
    return found or {mine: f"has the position of {other}" for mine, other in moved}


def _words(weight: Weight) -> str:
    return f"{'frozen ' if weight.role == FROZEN else ''}{weight.dtype} {weight.shape}"


def _compared(record: Record) -> str:
    weights = count(max(len(event.data.weights) for event in record.typed(Replica)), "tensor")
    return f"the replicas agree on the names, shapes and types of {weights}"


_SCOPE = Scope((facts.several_ranks, facts.replicas), _compared)
CHECK = Check(Stage.SET_UP, find, {"model_mismatch": _SCOPE})
