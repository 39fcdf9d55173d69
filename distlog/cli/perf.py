import os

import click
import msgspec

from distlog.analysis.hardware import figures
from distlog.analysis.layout import traffic
from distlog.analysis.layout.throughput import throughput
from distlog.analysis.record import Record
from distlog.analysis.timing import checkpoints, lost_time, memory, split, stretches, wording
from distlog.analysis.timing.goodput import goodput
from distlog.analysis.timing.split import SHOWN_PARTS, Split
from distlog.analysis.timing.wording import span
from distlog.analysis.wording import count, number, size
from distlog.cli import terminal
from distlog.events.ranks import format_ranks
from distlog.store.layout import RunError

_SHOWN_RANKS, _SHOWN_PERIODS, _SHOWN_LINES, _SHOWN_TRANSFERS = 8, 8, 6, 5
_SHOWN_CAUSES = 5
_JSON_PERIODS = 100
_BAR_COLUMNS = 40


@click.command("perf")
@terminal.run_argument
@terminal.attempt_option
@terminal.all_option
@terminal.json_option
def command(run: str | None, attempt: int | None, everything: bool, as_json: bool) -> None:
    """Show where each rank's time and memory go."""
    record = terminal.open_record(run)
    splits = record.derived(split.by_attempt)
    if attempt is not None and attempt not in splits:
        raise RunError(f"this run has no attempt {attempt}: its last is {max(splits, default=0)}.")
    found = split.of_last_attempt(record) if attempt is None else splits[attempt]
    if as_json:
        terminal.print_json(_as_json(record, found))
    elif not found.ranks:
        terminal.say("No time was recorded: no rank made a step, or reached its end.")
    else:
        _print_title(record, found)
        _print_lost_time(lost_time.of_attempt(record, found.attempt), everything)
        _print_summary(record, found)
        _print_axes(traffic.costs(record, found.attempt))
        _print_ranks(found, everything)
        _print_gpus(record, found.attempt, everything)
        _print_periods(record, found)
        _print_lines(found, everything)
        _print_transfers(record, found.attempt, everything)


def _as_json(record: Record, found: Split) -> dict[str, object]:
    costs = traffic.costs(record, found.attempt)
    lost = lost_time.of_attempt(record, found.attempt)
    return {
        "attempt": found.attempt,
        "lost_time": lost and {"step_ms": round(lost.step_ms, 3), "causes": lost.causes},
        **msgspec.structs.asdict(throughput(record, found.attempt)),
        "axes": costs,
        "pipeline_bubble": traffic.bubble(costs),
        "ranks": found.ranks,
        "periods": split.periods(record, found.attempt, _JSON_PERIODS),
        "lines": found.lines,
        "memory": memory.peaks(record, found.attempt),
        "gpus": figures.of_attempt(record, found.attempt),
        "checkpoints": [
            t for t in record.derived(checkpoints.transfers) if t.attempt == found.attempt
        ],
        "resumed_from": record.derived(checkpoints.origins).get(found.attempt),
        "goodput": goodput(record),
    }


def _print_title(record: Record, found: Split) -> None:
    steps = max(rank.steps for rank in found.ranks)
    wall_ms, attempts = sum(found.spent_ms.values()), len(record.manifest.attempts)
    which = f", attempt {found.attempt}" if attempts > 1 else ""
    what = f"{count(steps, 'step')} on {count(len(found.ranks), 'rank')} in {span(wall_ms)}"
    terminal.say(f"{record.manifest.name}{which}: {what}", bold=True)


def _print_lost_time(lost: lost_time.LostTime | None, everything: bool) -> None:
    if lost and lost.causes:
        terminal.heading(wording.lost_title(lost))
        headers = ["cause", "share", "step without it", "waited for"]
        rows = [wording.lost_row(cause) for cause in lost.causes]
        terminal.table(headers, rows, None if everything else _SHOWN_CAUSES)
        click.echo()


def _print_summary(record: Record, found: Split) -> None:
    spent, wall_ms = found.spent_ms, sum(found.spent_ms.values())
    origin, kept = record.derived(checkpoints.origins).get(found.attempt), goodput(record)
    phases = sorted(found.phases_ms.items(), key=lambda phase: -phase[1])
    terminal.fields(
        [
            ("step", wording.pace(found)),
            *wording.rates(throughput(record, found.attempt)),
            ("in a step", wording.shares(found.step_ms)),
            ("pipeline", ", ".join(f"{name} {span(ms)}" for name, ms in phases)),
            ("peak memory", wording.peak_memory(memory.peaks(record, found.attempt))),
            ("resumed from", origin.text if origin else ""),
            ("kept", wording.kept(kept) if kept and kept.has_losses else ""),
        ]
    )
    click.echo()
    shares = {name: ms / (wall_ms or 1) for name, ms in spent.items() if ms}
    rows = [
        [n, span(spent[n]), f"{s:.1%}", "█" * round(s * _BAR_COLUMNS)] for n, s in shares.items()
    ]
    terminal.table(["mean of the ranks", "time", "share", ""], rows)
    notes = [found.clock_text if stretches.is_divided(record) else wording.UNDIVIDED]
    notes.append(
        "Start-up includes the first step, and a step leaves out evaluation, checkpoints and"
        " compiling."
    )
    if (unrecorded_ms := max(rank.unrecorded_ms for rank in found.ranks)) > wall_ms / 100:
        notes.append(
            f"Up to {span(unrecorded_ms)} of a rank's time was not recorded, and counts as other."
        )
    terminal.say(" ".join(notes), dim=True)


def _print_axes(costs: list[traffic.AxisCost]) -> None:
    if not costs:
        return
    terminal.heading("Communication in a step, by axis")
    terminal.table(["axis", "ranks", "waited", "share", "bytes"], [*map(wording.axis_row, costs)])
    if bubble := wording.bubble(costs):
        terminal.say(bubble)


def _print_ranks(found: Split, everything: bool) -> None:
    if len(found.ranks) == 1:
        return
    if steps := {one.rank: one.step_ms for one in found.ranks if one.median_step_ms is not None}:
        _print_parts("mean step", steps, everything)
    if everything or not steps:
        _print_parts("whole time", {one.rank: one.spent_ms for one in found.ranks}, everything)


def _print_parts(what: str, by_rank: dict[int, split.Spent], everything: bool) -> None:
    """Prints a row for each rank, whose parts add up to its first figure."""
    ranks, is_cut = list(by_rank), len(by_rank) > _SHOWN_RANKS and not everything
    if is_cut:
        ranks.sort(key=lambda rank: -split.own_ms(by_rank[rank]))
        terminal.heading(f"The {what} of the ranks that wait least for the others")
    else:
        terminal.heading(f"Each rank's {what}")
    parts = [name for name in SHOWN_PARTS if name in by_rank[ranks[0]]]
    rows = [
        [rank, span(sum(by_rank[rank].values())), *(_cell(by_rank[rank][name]) for name in parts)]
        for rank in ranks
    ]
    terminal.table(["rank", "all", *parts], rows, _SHOWN_RANKS if is_cut else None)


def _cell(ms: float) -> str:
    return span(ms) if ms else "-"


def _print_gpus(record: Record, attempt: int, everything: bool) -> None:
    gpus = figures.of_attempt(record, attempt)
    is_cut = len(gpus) > _SHOWN_RANKS and not everything
    rows = [
        [
            gpu.rank,
            gpu.gpu,
            *(figures.text(gpu, name) for name in figures.FIGURES),
            size(gpu.used_bytes),
            figures.reasons_text(gpu),
        ]
        for gpu in (figures.standing_out(gpus) if is_cut else gpus)
    ]
    if rows:
        terminal.heading("The slowest and hottest GPUs" if is_cut else "Each GPU")
        headers = ["rank", "GPU", *figures.FIGURES, "memory", "throttled by"]
        terminal.table(headers, rows, _SHOWN_RANKS if is_cut else None)


def _print_periods(record: Record, found: Split) -> None:
    periods = split.periods(record, found.attempt, _SHOWN_PERIODS)
    if len(periods) > 1:
        terminal.heading("Over time, in ms a step")
        rows = [
            [
                f"{period.first_step}-{period.last_step}",
                number(sum(period.step_ms.values())),
                *(number(ms or None) for ms in period.step_ms.values()),
            ]
            for period in periods
        ]
        terminal.table(["steps", "all", *periods[0].step_ms], rows)


def _print_lines(found: Split, everything: bool) -> None:
    least_ms = 0 if everything else sum(found.spent_ms.values()) / 200
    if lines := [line for line in found.lines if line.ms > least_ms]:
        terminal.heading("Outside the model, from stack samples")
        rows = [[line.line, line.part, span(line.ms), format_ranks(line.ranks)] for line in lines]
        terminal.table(
            ["line", "part", "time", "ranks"], rows, None if everything else _SHOWN_LINES
        )


def _print_transfers(record: Record, attempt: int, everything: bool) -> None:
    cwd = os.path.join(os.getcwd(), "")
    calls: dict[tuple[object, ...], list[checkpoints.Transfer]] = {}
    for one in reversed(record.derived(checkpoints.transfers)):
        if one.attempt == attempt and (one.is_state or everything):
            calls.setdefault((one.op, one.step, one.path), []).append(one)
    rows = [
        [
            of_call[0].op,
            "-" if of_call[0].step is None else of_call[0].step,
            format_ranks(one.rank for one in of_call),
            size(max(one.size_bytes or 0 for one in of_call) or None),
            next(
                (one.error or "unfinished" for one in of_call if not one.is_complete),
                span(max(one.duration_ms or 0 for one in of_call)),
            ),
            of_call[0].path.removeprefix(cwd),
        ]
        for of_call in calls.values()
    ]
    if rows:
        terminal.heading("Checkpoints, the latest first")
        most = None if everything else _SHOWN_TRANSFERS
        terminal.table(["", "step", "ranks", "size", "took", "path"], rows, most)
