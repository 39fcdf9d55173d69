"""not_learning: each update also applies the gradients of the updates before it."""

from collections.abc import Iterator

from distlog.analysis.findings import facts
from distlog.analysis.findings.check import Check, Scope, Stage
from distlog.analysis.findings.finding import WARNING, Finding
from distlog.analysis.findings.learning.diverging import divergences
from distlog.analysis.findings.learning.rise_causes import never_zeroed
from distlog.analysis.record import Record
from distlog.analysis.training.zeroing import kept_gradients
from distlog.analysis.wording import count
from distlog.events.learning import Optimizer
from distlog.events.zeroing import Zeroing


def find(record: Record) -> Iterator[Finding]:
    attempts = record.manifest.attempts
    attempt = attempts[-1].number
    for kept in kept_gradients(record, attempt):
        cause = never_zeroed(kept)
        if any(cause in divergence.causes for divergence in record.derived(divergences)):
            continue  # the diverging finding already names this cause
        yield Finding(
            code="not_learning",
            severity=WARNING,
            ranks=list(cause.ranks),
            step=kept.first_step,
            summary=f"{cause.clause}, so updates apply old gradients again.",
            evidence=[cause.evidence],
            advice=cause.advice,
        ).of_attempt(attempt, len(attempts))


def _followed_gradients(record: Record) -> facts.Lack | None:
    attempt = record.manifest.attempts[-1].number
    if kept_gradients(record, attempt):
        return facts.Lack(
            "`diverging` reports the gradients that were not zeroed", is_needless=True
        )
    return (
        facts.attached(record, "torch.zeroing")
        or facts.applies(record, record.typed(Optimizer, attempt), "no optimizer made an update")
        or facts.require(
            any(not event.data.is_kept for event in record.typed(Zeroing, attempt)),
            "no dense gradient could be followed from one update to the next",
        )
    )


def _compared(record: Record) -> str:
    events = record.typed(Zeroing, record.manifest.attempts[-1].number)
    numbers = {event.data.number for event in events if not event.data.is_kept}
    return f"the gradients of {count(len(numbers), 'optimizer')} were zeroed"


CHECK = Check(Stage.MODEL_QUALITY, find, {"not_learning": Scope((_followed_gradients,), _compared)})
