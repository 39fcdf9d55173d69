"""non_finite: NaN or infinity in the root model's inputs or loss."""

import math
from collections.abc import Iterator

from distlog.analysis.findings.check import Check, Stage
from distlog.analysis.findings.finding import ERROR, NOTE, WARNING, Finding
from distlog.analysis.record import Record
from distlog.analysis.tensors.summaries import TensorSummary, tensors
from distlog.analysis.wording import listing
from distlog.events.ranks import name_ranks
from distlog.events.tensors import Finiteness
from distlog.merge.rows import Typed

_Event = Typed[Finiteness]


def _is_bad(event: _Event) -> bool:
    return event.data.loss is not None and not math.isfinite(event.data.loss)


def find(record: Record) -> Iterator[Finding]:
    attempts, told = record.manifest.attempts, set()
    for attempt in reversed(attempts):  # the latest made the model that the user has
        events = sorted(record.typed(Finiteness, attempt.number), key=lambda event: event.step or 0)
        if not events:
            continue
        finding = _in_loss(record, events) if any(map(_is_bad, events)) else _in_inputs(events)
        if finding.summary not in told:
            told.add(finding.summary)
            yield finding.of_attempt(attempt.number, len(attempts))


def _in_inputs(events: list[_Event]) -> Finding:
    first = events[0]
    ranks = sorted({rank for event in events if event.step == first.step for rank in event.ranks})
    absorbed = first.data.loss is not None
    return Finding(
        code="non_finite",
        severity=NOTE if absorbed else WARNING,
        ranks=ranks,
        step=first.step,
        summary=f"{listing(first.data.inputs)} held NaN or infinity on {name_ranks(ranks)} at step"
        f" {first.step}.",
        evidence=["The loss stayed finite." if absorbed else "The model returns no loss to check."],
        advice="If these are masks or missing values that the model handles, nothing is wrong.",
    )


def _in_loss(record: Record, events: list[_Event]) -> Finding:
    last = {rank: event for event in events for rank in event.ranks if event.data.loss is not None}
    lasting = [rank for rank, event in last.items() if _is_bad(event)]
    bad = list(filter(_is_bad, events))
    if lasting:  # an overflow that a loss scaler got over is not where this began
        clean = [e.step or 0 for e in events if not _is_bad(e) and set(e.ranks) & set(lasting)]
        bad = [event for event in bad if (event.step or 0) > max(clean, default=-1)] or bad
    step = bad[0].step or 0
    firsts = [event for event in bad if event.step == step]
    checked = max(
        (e.data.checked_before for e in firsts if e.data.checked_before is not None), default=None
    )
    sources = [event for event in firsts if event.data.inputs]
    exact = checked is None or checked >= step - 1 or len(sources) == len(firsts)
    finding = Finding(code="non_finite", severity=ERROR if lasting else WARNING, summary="")
    if exact:
        _blame(finding, sources or firsts, step)
    else:
        finding.summary = (
            f"the loss became {firsts[0].data.loss} between step {(checked or 0) + 1} and step"
            f" {step}. The steps between were not sampled, so the rank is unknown."
        )
        finding.evidence = [f"The loss was finite at step {checked}."]
        finding.advice = "Run again with DISTLOG_WATCH_EVERY=1 to get the rank, step and input."
    if origin := _first_module(record, events[0].attempt, step) if exact else None:
        finding.evidence.append(
            f"The first watched tensor with it is {origin.label}, on rank {origin.rank} at step"
            f" {origin.step}: {origin.nans} NaN and {origin.infinities} infinite."
        )
    elif exact and not sources:
        finding.advice += " DISTLOG_WATCH='*' with DISTLOG_WATCH_EVERY=1 names the module."
    if later := [event for event in bad if (event.step or 0) > step]:
        ranks = {rank for event in later if event.step == later[0].step for rank in event.ranks}
        finding.evidence.append(f"By step {later[0].step} it was on {name_ranks(ranks)}.")
    if not lasting:
        finding.evidence.append("The loss was finite again afterwards.")
    return finding


def _blame(finding: Finding, firsts: list[_Event], step: int) -> None:
    finding.ranks, finding.step = sorted({rank for e in firsts for rank in e.ranks}), step
    inputs, loss = firsts[0].data.inputs, firsts[0].data.loss
    where = f"on {name_ranks(finding.ranks)} at step {step}"
    if inputs:
        finding.summary = (
            f"{listing(inputs)} held NaN or infinity {where}, and the loss was {loss}."
        )
        finding.advice = "Find that batch in the rank's data, and drop or clean such values."
    else:
        finding.summary = f"the loss became {loss} {where}."
        finding.evidence = ["The inputs were not found at fault, so it arose in the model."]
        finding.advice = "Check the learning rate, and any log, division or root."


def _first_module(record: Record, attempt: int, step: int) -> TensorSummary | None:
    """From the step before on, since a bad gradient spoils the next step's weights."""
    seen = [t for t in tensors(record, steps=(step - 2, step)) if t.attempt == attempt]
    masks = {t.label for t in seen if t.step < step and t.infinities and not t.gradient}
    order = {t.label: index for index, t in reversed(list(enumerate(seen)))}
    bad = [
        t
        for t in seen
        if t.step >= step - 1 and (t.nans or (t.infinities and t.label not in masks))
    ]
    return min(bad, key=lambda t: (t.step, order[t.label]), default=None)


CHECK = Check(Stage.BAD_DATA, find, {"non_finite": ("torch.root_model", "torch.finiteness")})
