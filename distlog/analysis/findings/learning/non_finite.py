"""non_finite: NaN or infinity in the loss, or in the root model's inputs or output."""

import math
from collections.abc import Iterator

from msgspec.structs import replace

from distlog.analysis.findings import counts, facts
from distlog.analysis.findings.check import Check, Scope, Stage
from distlog.analysis.findings.finding import ERROR, NOTE, WARNING, Finding
from distlog.analysis.record import Record
from distlog.analysis.tensors.order import by_label
from distlog.analysis.tensors.summaries import TensorSummary, tensors
from distlog.analysis.training.metrics import METRICS, losses, skipped_steps
from distlog.analysis.wording import listing
from distlog.events.metrics import LOSS
from distlog.events.ranks import name_ranks
from distlog.events.tensors import Finiteness
from distlog.merge.rows import Typed

_Event = Typed[Finiteness]
# For each rank whose loss went bad: the step and value at which it first did, and at which it did
# for good.
_FIRST_BAD_LOSSES = f"""
    WITH losses AS (FROM metrics WHERE source = '{LOSS}' AND attempt = {{attempt}})
    SELECT rank, arg_min((first_step, value), place),
        arg_min((first_step, value), place) FILTER (place > coalesce(last_finite, -1))
    FROM losses LEFT JOIN (
        SELECT name, rank, max(place) AS last_finite FROM losses WHERE isfinite(value) GROUP BY ALL
    ) USING (name, rank)
    WHERE NOT isfinite(value) GROUP BY name, rank ORDER BY min(place)"""


def _is_bad(event: _Event) -> bool:
    return event.data.loss is not None and not math.isfinite(event.data.loss)


def find(record: Record) -> Iterator[Finding]:
    attempts, told = record.manifest.attempts, set()
    for attempt in reversed(attempts):  # the latest made the model that the user has
        events = sorted(record.typed(Finiteness, attempt.number), key=lambda event: event.step or 0)
        if exact := _in_recorded_loss(record, attempt.number, events):
            finding = exact
        elif events:
            finding = (
                _in_output(record, events) if any(map(_is_bad, events)) else _in_inputs(events)
            )
        else:
            continue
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


def _in_recorded_loss(record: Record, attempt: int, events: list[_Event]) -> Finding | None:
    """Finds the first rank with a bad loss, before the gradients spread it to the others."""
    rows = list(record.select(METRICS, _FIRST_BAD_LOSSES.format(attempt=attempt)))
    # An overflow that a loss scaler got over is not where this began.
    lasting = [(rank, *start) for rank, _, start in rows if start]
    starts = lasting or [(rank, *start) for rank, start, _ in rows]
    if not starts:
        return None
    step = min(at for _, at, _ in starts)
    ranks = sorted({rank for rank, at, _ in starts if at == step})
    value = next(value for _, at, value in starts if at == step)
    seen = [event for event in events if event.step == step and set(event.ranks) & set(ranks)]
    finding = Finding(code="non_finite", severity=ERROR, ranks=ranks, step=step, summary="")
    finding.summary = f"the loss became {value} on {name_ranks(ranks)} at step {step}."
    if sources := [event for event in seen if event.data.inputs]:
        _blame(finding, [replace(e, data=replace(e.data, loss=value)) for e in sources], step)
    elif len(ranks) == len({r for loss in losses(record, attempt) for r in loss.ranks}) > 1:
        finding.ranks = []
        finding.summary = f"the loss became {value} on all ranks at once, at step {step}."
        finding.evidence = ["Each rank's loss was finite in the step before."] if step else []
        finding.advice = "Check the learning rate, and the gradient of any log, division or root."
    elif any(
        e.data.checked_before == step and set(e.ranks) & set(ranks) and _is_bad(e) for e in events
    ):
        finding.evidence = [
            "The model's output was finite in that step, so the model is not at fault."
        ]
        finding.advice = (
            "Look at that batch's targets, and at the code that computes the loss from them."
        )
    elif any(map(_is_bad, seen)):
        finding.evidence = ["The model's output already held NaN or infinity."]
        finding.advice = "Look at that batch, and at any log, division or root in the model."
    else:
        finding.advice = "Look at that rank's batch and targets, and any log, division or root."
    _add_module(finding, record, attempt, step)
    if later := [(rank, at) for rank, at, _ in starts if at > step]:
        following = min(at for _, at in later)
        spread = name_ranks(rank for rank, at in later if at == following)
        finding.evidence.append(f"By step {following} the non-finite loss had spread to {spread}.")
    if not lasting:
        is_caught = skipped_steps(record, attempt) > 0
        finding.severity = NOTE if is_caught else WARNING
        skipped = " A GradScaler skips such a step." if is_caught else ""
        finding.evidence.append(f"The loss was finite again afterwards.{skipped}")
    return finding


def _add_module(finding: Finding, record: Record, attempt: int, step: int) -> None:
    if origin := _first_module(record, attempt, step):
        finding.evidence.append(
            f"The first watched tensor that is not finite is {origin.label}, on rank {origin.rank}"
            f" at step {origin.step}: {origin.nans} NaN and {origin.infinities} infinite."
        )


def _in_output(record: Record, events: list[_Event]) -> Finding:
    """Judges by the model's output, in a job that ran no backward pass on the bad loss."""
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
    if exact:
        _add_module(finding, record, events[0].attempt, step)
    if later := [event for event in bad if (event.step or 0) > step]:
        ranks = {rank for event in later if event.step == later[0].step for rank in event.ranks}
        finding.evidence.append(
            f"By step {later[0].step} the non-finite loss had spread to {name_ranks(ranks)}."
        )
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
        finding.evidence = [
            "No NaN or infinity was found in the inputs, so the value arose in the model."
        ]
        finding.advice = "Check the learning rate, and any log, division or root."


def _first_module(record: Record, attempt: int, step: int) -> TensorSummary | None:
    """Looks from the step before on, since a bad gradient spoils the next step's weights."""
    seen = [t for t in tensors(record, steps=(step - 2, step)) if t.attempt == attempt]
    masks = {t.label for t in seen if t.step < step and t.infinities and not t.gradient}
    for at in (step - 1, step):
        for label, parts in by_label(t for t in seen if t.step == at).items():
            if bad := [t for t in parts if t.nans or (t.infinities and label not in masks)]:
                return bad[0]
    return None


def _checked_outputs(record: Record) -> facts.Lack | None:
    return facts.attached(record, "torch.root_model", "torch.finiteness")


def _compared(record: Record) -> str:
    return f"the loss was finite in {counts.loss_steps(record)}, as were the sampled inputs"


CHECK = Check(
    Stage.BAD_DATA, find, {"non_finite": Scope((facts.loss, _checked_outputs), _compared)}
)
