import collections
import math

import click

from distlog.analysis.tensors.comparing import TensorComparison, compare
from distlog.analysis.tensors.order import by_label
from distlog.analysis.tensors.pooling import pool
from distlog.analysis.tensors.summaries import (
    Regrouping,
    TensorSummary,
    regroupings,
    tensors,
    watch_gaps,
)
from distlog.analysis.wording import count, listing
from distlog.cli import terminal
from distlog.events.ranks import name_ranks
from distlog.settings import parse_list

_SHOWN = 60


@click.command("tensors")
@terminal.run_argument
@click.option("--against", metavar="RUN", help="Find where the two runs first differ.")
@click.option(
    "--tolerance",
    type=click.FloatRange(0),
    default=0.0,
    help="The relative tolerance for --against.",
)
@click.option(
    "--module", "modules", default="*", help="Only these modules, such as 'sparse*,top.*'."
)
@terminal.rank_option
@terminal.step_option
@terminal.all_option
@terminal.json_option
def command(
    run: str | None,
    against: str | None,
    tolerance: float,
    modules: str,
    ranks: list[int],
    steps: tuple[int, int] | None,
    everything: bool,
    as_json: bool,
) -> None:
    """Show regroupings and watched tensors: the last step's, unless --step names others."""
    record = terminal.open_record(run)
    terminal.check_ranks(record, ranks)
    found = tensors(record, parse_list(modules), ranks, steps)
    if against:
        theirs = tensors(terminal.open_record(against), parse_list(modules), ranks, steps)
        (terminal.print_json if as_json else _print_first_difference)(
            compare(found, theirs, tolerance)
        )
        return
    regroups, gaps = regroupings(record), watch_gaps(record)
    if as_json:
        terminal.print_json({"regroups": regroups, "tensors": found, "gaps": gaps})
        return
    for regroup in regroups:
        _print_regroup(regroup)
    if found:
        _print_steps(found, bool(steps) or everything, None if everything else _SHOWN)
    elif ranks or steps or modules != "*":
        terminal.say("No watched tensor matches.")
    elif not gaps:
        terminal.say("No tensor was watched. Set DISTLOG_WATCH='*', or call distlog.watch(model).")
    for gap in gaps:
        terminal.say(gap, fg="yellow")


def _print_regroup(regroup: Regrouping) -> None:
    paths = {True: "FBGEMM's fused path", False: "the fallback", None: "no call was seen"}
    name = " ".join(filter(None, ["KTRegroupAsDict", regroup.module]))
    terminal.say(f"{name}: {paths[regroup.fused]}", bold=True)
    inputs = [
        (f"  input {index}", listing((f"{key} ({width})" for key, width in keys), most=12))
        for index, keys in enumerate(regroup.inputs)
    ]
    groups = [
        (
            f"  -> {name}",
            listing(keys, most=12) + (f", {regroup.widths.get(name)} wide" if inputs else ""),
        )
        for name, keys in regroup.groups.items()
    ]
    terminal.fields(inputs + groups)
    click.echo()


def _print_steps(found: list[TensorSummary], every_step: bool, most: int | None) -> None:
    by_step = collections.defaultdict(list)
    for item in found:
        by_step[item.attempt, item.step].append(item)
    spoilt = [at for at, items in by_step.items() if any(item.nans for item in items)]
    shown = list(by_step)
    if not every_step:
        shown = spoilt[:1] or shown[-1:]
    for at in shown:
        items = by_step[at]
        attempt = f" of attempt {at[0]}" if at[0] else ""
        why = ", the first with NaN" if at in spoilt[:1] else ""
        ranks = name_ranks(item.rank for item in items)
        terminal.say(f"Step {at[1]}{attempt}{why}, {ranks}", bold=True)
        headers = ["tensor", "shape", "min", "max", "mean", "std", "zeros", "NaN", "inf"]
        terminal.table(headers, [_row(parts) for parts in by_label(items).values()], most)
    if not every_step:
        listed = listing((str(step) for _, step in by_step), most=16)
        terminal.say(f"Watched steps: {listed}. --step, --rank and --module pick others.")


def _row(items: list[TensorSummary]) -> list[object]:
    """Makes the row of one tensor, pooled over all ranks."""
    whole = pool(items)
    figures = [] if whole.mean is None else [whole.min, whole.max, whole.mean, whole.std]
    dtype = items[0].dtype.replace("float", "f").replace("int", "i")
    return [
        items[0].label,
        f"{'x'.join(map(str, items[0].shape)) or '()'} {dtype}",
        *([str(v) if isinstance(v, int) else f"{v:.3g}" for v in figures] or ["-"] * 4),
        f"{whole.zero_share:.0%}",
        whole.nans or "",
        whole.infinities or "",
    ]


def _print_first_difference(result: TensorComparison) -> None:
    if not (first := result.first):
        whole = f"{result.compared_whole:,} of them whole and the rest by summary"
        terminal.say(f"The runs agree on {count(result.compared, 'tensor')}, {whole}.")
        return
    where = f"step {first.step}, in {first.a.label} on rank {first.rank}"
    terminal.say(f"The runs first differ at {where}", bold=True)
    relative = f" ({first.relative:.2g} of the largest value)" if first.relative else ""
    if first.differing:
        terminal.say(
            f"{first.differing:,} of {math.prod(first.a.shape):,} values differ, by up to"
            f" {first.absolute:.3g}{relative}."
        )
    else:
        by = f", a difference of {first.absolute:.3g}{relative}" if first.absolute else ""
        a, b = getattr(first.a, first.what), getattr(first.b, first.what)
        terminal.say(f"The tensor's {first.what} is {a} against {b}{by}.")
    terminal.say(f"The runs agree on {count(result.compared - 1, 'earlier tensor')}.")
    if first.compared == "summaries":
        terminal.say("Only summaries were compared. With DISTLOG_WATCH_KEEP, whole tensors are.")
