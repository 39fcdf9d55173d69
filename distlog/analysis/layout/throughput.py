"""Samples and tokens of the whole job, with a batch that several ranks share counted once."""

import msgspec

from distlog.analysis.layout import axes, peaks
from distlog.analysis.layout.axes import Layout
from distlog.analysis.record import Record
from distlog.analysis.timing import checkpoints, split
from distlog.analysis.timing.times import TIMES
from distlog.analysis.training.batches import BATCHES
from distlog.events.layout import CONTEXT

# For each parameter and token: two operations forward, two for the gradient of the layer's input,
# and two more for that of a weight that is trained.
_FLOPS_FROZEN, _FLOPS_TRAINED = 4, 6


class Throughput(msgspec.Struct, kw_only=True):
    samples_per_step: float | None = None
    tokens_per_step: float | None = None
    samples_per_second: float | None = None
    tokens_per_second: float | None = None
    tokens_seen: int | None = None
    mfu: float | None = None
    mfu_formula: str | None = None


def throughput(record: Record, attempt: int) -> Throughput:
    layout = record.derived(axes.by_attempt)[attempt]
    # A model with no wrapper shows itself only at the end of the first step.
    query = f"""SELECT rank, sum(steps), coalesce(last(step ORDER BY place), 0), coalesce(
            sum(samples) FILTER (is_counted) / greatest(sum(steps) FILTER (is_counted), 1),
            sum(samples) / greatest(sum(steps), 1))
        FROM (SELECT *, len(lengths_ms) > 0 AND NOT is_startup AS is_counted FROM times)
        WHERE attempt = {attempt} GROUP BY rank ORDER BY rank"""
    a_step, steps = {}, 0
    for rank, count, last_step, samples in record.select(TIMES, query):
        a_step[rank], steps = samples, max(steps, count)
        if record.derived(checkpoints.origins).get(attempt):  # its steps go on from a checkpoint's
            steps = max(steps, last_step + 1)
    samples_a_step = layout.samples(a_step)
    samples_a_second = record.derived(split.by_attempt)[attempt].samples_per_second
    found = Throughput(samples_per_step=_tidy(samples_a_step), samples_per_second=samples_a_second)
    if samples_a_step and (length := _tokens_a_sample(record, attempt, layout)):
        found.tokens_per_step = _tidy(samples_a_step * length)
        found.tokens_seen = round(samples_a_step * length * steps)
        found.tokens_per_second = samples_a_second and samples_a_second * length
        _add_utilisation(found, layout, peaks.of_gpus(record, attempt))
    return found


def _tidy(count: float | None) -> float | None:
    if count is None:
        return None
    return round(count) if round(count, 3).is_integer() else round(count, 3)


def _tokens_a_sample(record: Record, attempt: int, layout: Layout) -> float | None:
    query = f"""SELECT rank, sum(tokens), sum(samples) FROM batches
        WHERE attempt = {attempt} AND tokens > 0 AND samples > 0 GROUP BY rank"""
    rows = [row for row in record.select(BATCHES, query) if layout.takes_input(row[0])]
    if not rows:
        return None
    return sum(row[1] for row in rows) / sum(row[2] for row in rows) * layout.size(CONTEXT)


def _add_utilisation(found: Throughput, layout: Layout, peak: peaks.Peak | None) -> None:
    if not (peak and layout.parameters and found.tokens_per_second):
        return
    frozen, trained = layout.frozen_parameters, layout.parameters - layout.frozen_parameters
    work = f"{_FLOPS_TRAINED} x {trained:,} parameters"
    if frozen:
        work = f"({work} + {_FLOPS_FROZEN} x {frozen:,} frozen)"
    flops = (_FLOPS_TRAINED * trained + _FLOPS_FROZEN * frozen) * found.tokens_per_second
    share = flops / (layout.world_size * peak.teraflops * 1e12)
    if share <= 1:  # else a token meets only some of the weights, as with experts or tables
        found.mfu = share
        found.mfu_formula = (
            f"{work} x tokens a second / ({layout.world_size:,} x {peak.teraflops:,} TFLOPS, the"
            f" dense bfloat16 peak of {peak.gpu})"
        )
