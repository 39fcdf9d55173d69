"""Shows watched tensors over the steps, and regroupings."""

import collections
from collections.abc import Iterator

from distlog.analysis.record import Record
from distlog.analysis.tensors import order
from distlog.analysis.tensors.pooling import pool
from distlog.analysis.tensors.summaries import TensorSummary, regroupings, tensors, watch_gaps
from distlog.analysis.wording import count, listing
from distlog.events.ranks import name_ranks
from distlog.report import charts
from distlog.report.blocks import (
    Chart,
    ChartLine,
    Note,
    Row,
    Section,
    View,
    cut,
    figure,
    fit,
    percent,
)
from distlog.report.chosen_ranks import chosen_ranks

_MOST_RANKS, _MOST_STEPS, _VIEWS_BYTES = 16, 100, 1_000_000
_COLUMNS = ["Tensor", "Shape", "Type", "Min", "Max", "Mean", "Std", "Zeros", "NaN", "Inf"]
_ByStep = dict[int, list[TensorSummary]]


def section(record: Record) -> Section:
    made = Section("tensors", "Tensors")
    spoilt = order.first_nan(record)
    ranks = chosen_ranks(record, _MOST_RANKS, first=[item.rank for item in spoilt])
    if found := tensors(record, ranks=ranks):
        _add_watched(made, found, spoilt)
        if ranks:
            made.left_out.append(
                f"Tensor statistics are of {name_ranks(ranks)} only. `distlog tensors` covers every"
                " rank."
            )
    made.blocks += [Note(gap, warning=True) for gap in watch_gaps(record)[:10]]
    columns = ["Regrouped by", "Group", "Features", "Width", "Path"]
    made.add_grid("Regroupings", columns, _regroup_rows(record), command="distlog tensors --json")
    return made


def _add_watched(made: Section, found: list[TensorSummary], spoilt: list[TensorSummary]) -> None:
    focus = spoilt[0] if spoilt else found[-1]
    by_label: dict[str, _ByStep] = collections.defaultdict(lambda: collections.defaultdict(list))
    of_attempt = [item for item in found if item.attempt == focus.attempt]
    for item in of_attempt:
        by_label[item.label][item.step].append(item)
    steps = {item.step for item in of_attempt}
    made.lead = f"{count(len(by_label), 'watched tensor')} at {count(len(steps), 'step')}."
    if spoilt:
        where = f"{cut(focus.label, 200)} on {name_ranks(item.rank for item in spoilt)}"
        made.lead += f" The first NaN is in {where}, at step {focus.step}."
    # The chart opens on the first NaN, or else on the last output, which is often the loss.
    first = focus if spoilt else next((t for t in reversed(of_attempt) if not t.gradient), focus)
    labels = sorted(by_label, key=lambda label: label != first.label)
    views = fit((_view(label, by_label[label]) for label in labels), _VIEWS_BYTES)
    caption = "The statistics cover the finite values of all ranks together."
    made.blocks.append(Chart("Statistics by step", caption, views, menu=True))
    made.add_grid(
        f"Step {focus.step}, the {'first with NaN' if spoilt else 'last one watched'}",
        _COLUMNS,
        map(_row, order.by_label(t for t in of_attempt if t.step == focus.step).values()),
        command="distlog tensors --all",
    )
    omissions = {
        f"{len(labels) - len(views):,} tensors": len(views) < len(labels),
        f"all but {_MOST_STEPS} steps": len(steps) > _MOST_STEPS,
        f"all attempts but {focus.attempt}": found[0].attempt != found[-1].attempt,
    }
    if what := listing(text for text, applies in omissions.items() if applies):
        made.left_out.append(
            f"The tensor chart leaves out {what}. `distlog tensors --all` shows everything."
        )


def _view(label: str, by_step: _ByStep) -> View:
    def gravity(step: int) -> int:
        return max(2 if part.nans else 1 if part.infinities else 0 for part in by_step[step])

    drawn = charts.thinned(sorted(by_step), _MOST_STEPS, gravity)
    pooled = {step: pool(by_step[step]) for step in drawn}
    series: dict[str, charts.Points] = {
        name: [(step, getattr(whole, name)) for step, whole in pooled.items()]
        for name in ("mean", "std", "max", "min")
    }
    view = charts.over_steps(cut(label, 100), series, "value")
    if bad := [step for step, whole in pooled.items() if whole.nans or whole.infinities]:
        words = ["NaN" if pooled[step].nans else "infinity" for step in bad]
        view.lines.append(ChartLine("NaN or infinity", "--error", bad, words, symbol="x"))
    return view


def _row(parts: list[TensorSummary]) -> Row:
    def show(value: float) -> str:
        return str(value) if isinstance(value, int) else f"{value:.3g}"

    whole = pool(parts)
    cells = [
        cut(parts[0].label, 200),
        f"[{', '.join(map(str, parts[0].shape))}]",
        parts[0].dtype,
        *(figure(value, show) for value in (whole.min, whole.max, whole.mean, whole.std)),
        figure(whole.zero_share, percent),
        figure(whole.nans or None),
        figure(whole.infinities or None),
    ]
    return Row(cells, marked=bool(whole.nans))


def _regroup_rows(record: Record) -> Iterator[Row]:
    paths = {True: "fused", False: "fallback", None: "never called"}
    for regroup in regroupings(record):
        for name, keys in regroup.groups.items():
            features, width = listing(keys, most=12), figure(regroup.widths.get(name))
            yield Row([regroup.module or "", name, features, width, paths[regroup.fused]])
