"""How much of a run's wall time went into steps that were kept, across its restarts."""

import msgspec

from distlog.analysis.clocks import clock_offsets
from distlog.analysis.failures import endings
from distlog.analysis.record import Record
from distlog.analysis.timing import checkpoints, split, stretches
from distlog.analysis.timing.completeness import last_completed
from distlog.analysis.timing.remains import remains
from distlog.analysis.timing.stretches import Stretch

KEPT, LOST, RESTARTS = "kept_steps", "lost_steps", "restarts"


class Goodput(msgspec.Struct, kw_only=True):
    wall_ms: float
    kept_share: float
    spent_ms: dict[str, float]  # `restarts` has the time from a failure to the next start
    assumed: list[str]

    @property
    def has_losses(self) -> bool:
        return self.spent_ms[LOST] + self.spent_ms[RESTARTS] > self.wall_ms / 1000


def goodput(record: Record) -> Goodput | None:
    """As each attempt's lowest rank saw it."""
    spent, assumed, spans = dict.fromkeys((KEPT, LOST, *split.PAUSES), 0.0), list[str](), []
    for attempt in (one.number for one in record.manifest.attempts):
        lowest = f"rank = (SELECT min(rank) FROM times WHERE attempt = {attempt})"
        if not (found := list(stretches.read(record, attempt, lowest))):
            continue
        [(rank, timed)] = found
        offset = record.derived(clock_offsets).seconds(attempt, rank)
        spans += [timed[0].end + offset - timed[0].total_ms / 1000, timed[-1].end + offset]
        kept_until, doubt = _kept_until(record, attempt)
        assumed += filter(None, [doubt])
        for stretch in timed:
            parts = split.named(stretch)
            for name in split.PAUSES:
                spent[name] += parts.pop(name)
            kept_ms = sum(parts.values()) * _kept_share(stretch, kept_until)
            spent[KEPT] += kept_ms
            spent[LOST] += sum(parts.values()) - kept_ms
    if not spans or not stretches.is_divided(record):
        return None
    spent[RESTARTS] = max((max(spans) - min(spans)) * 1000 - sum(spent.values()), 0)
    wall_ms = sum(spent.values())
    share = spent[KEPT] / wall_ms if wall_ms else 0
    return Goodput(wall_ms=wall_ms, kept_share=share, spent_ms=spent, assumed=assumed)


def _kept_share(stretch: Stretch, kept_until: float) -> float:
    kept_steps = kept_until - stretch.first_step + 1
    return min(max(kept_steps / max(stretch.steps, 1), 0), 1)


def _kept_until(record: Record, attempt: int) -> tuple[float, str | None]:
    """The attempt's last step that was not thrown away, and any doubt about that."""
    numbers = [one.number for one in record.manifest.attempts]
    if attempt == numbers[-1] and endings.status(record) not in ("failed", "stopped"):
        return float("inf"), None
    resumed = [origin for n, origin in record.derived(checkpoints.origins).items() if n > attempt]
    resumed_steps = [o.step for o in resumed if (o.run, o.attempt) == (record.path.name, attempt)]
    if resumed_steps and resumed_steps[-1] is not None:
        return resumed_steps[-1], None
    # A checkpoint that was deleted later had still kept its steps. The disk is asked only because
    # one that seems overwritten may have been renamed in time.
    saved = last_completed(record, attempt) or next(
        (one.saved for one in remains(record, attempt) if one.is_complete), None
    )
    has_other_origin = resumed and resumed[0].run
    if saved and saved.step is not None and (attempt == numbers[-1] or not has_other_origin):
        doubt = f"The steps of attempt {attempt} are assumed to be kept up to its last checkpoint."
        return saved.step, None if attempt == numbers[-1] else doubt
    doubt = f"No checkpoint of attempt {attempt} was seen, so its steps count as lost."
    return -1, None if saved else doubt
