import contextlib
import math
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import click
import msgspec

from distlog.analysis.plans import SourcedPlan, replication, shortfall
from distlog.analysis.plans.diff import moves, rank_changes
from distlog.analysis.wording import count, listing, number, size
from distlog.cli import replan_advice, replan_times, terminal
from distlog.cli.plan_text import choose, index_option, print_moves, print_ranks
from distlog.cli.replan_constraints import print_file, print_script
from distlog.events.sharding import IN_DEVICE_MEMORY
from distlog.replan import saving
from distlog.replan.request import Changes
from distlog.replan.search import Replanned, replan
from distlog.settings import parse_bytes
from distlog.store.layout import RunError

_RANKS = click.IntRange(1, 16384)
_PROGRESS_SECONDS = 5


def _memory(text: str) -> int:
    """Reads a size. A small bare number is in GiB, since nobody means 40 bytes."""
    return parse_bytes(
        f"{text}GiB" if 0 < parse_bytes(text) < 4096 and text[-1].isdigit() else text
    )


def _factor(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < (factor := float(text)) < math.inf:
            return factor
    raise ValueError(f"expected a factor above 0, such as 100 or 0.5, and not {text!r}")


_SCALE: dict[str, Any] = {"default": "1", "callback": terminal.parsed_by(_factor), "metavar": "N"}


@click.command("replan")
@terminal.run_argument
@click.option("--observed", is_flag=True, help="Use the measured pooling, batch and optimizer.")
@click.option(
    "--save",
    type=click.Path(dir_okay=False, path_type=Path),
    metavar="FILE",
    help="Write the constraints for DISTLOG_CONSTRAINTS. It implies --observed.",
)
@click.option("--override", is_flag=True, help="Let the advice override the script's constraints.")
@click.option("--fresh", is_flag=True, help="Allow advice under which checkpoints no longer load.")
@click.option("--world-size", type=_RANKS)
@click.option("--local-world-size", type=_RANKS, help="Ranks on each host.")
@click.option(
    "--hbm",
    callback=terminal.parsed_by(_memory),
    metavar="SIZE",
    help="A rank's memory, such as 40GiB or 40.",
)
@click.option("--device", type=click.Choice(["cpu", "cuda"], case_sensitive=False))
@click.option("--batch-size", type=click.IntRange(1), help="The batch size of each rank.")
@click.option("--scale-rows", **_SCALE, help="Plan for tables N times as long.")
@click.option("--scale-width", **_SCALE, help="Plan for tables N times as wide.")
@index_option
@terminal.all_option
@terminal.json_option
def command(
    run: str | None,
    observed: bool,
    save: Path | None,
    override: bool,
    fresh: bool,
    world_size: int | None,
    local_world_size: int | None,
    hbm: int | None,
    device: str | None,
    batch_size: int | None,
    scale_rows: float,
    scale_width: float,
    index: int | None,
    everything: bool,
    as_json: bool,
) -> int:
    """Run TorchRec's planner again, with no GPU. Exits with 1 if it finds no plan."""
    if hbm == 0:
        raise click.BadParameter("expected a size above 0", param_hint="--hbm")
    record = terminal.open_record(run)
    applied = choose(record, index)
    recorded = applied._replace(plan=replication.first_group(applied.plan))
    is_observed = bool(observed or save or override or fresh)
    override |= bool(recorded.given and recorded.given.file.override and is_observed)
    changes = Changes(
        observed=is_observed,
        world_size=world_size,
        local_world_size=local_world_size,
        memory_bytes=hbm,
        device=device,
        batch_size=batch_size,
        override=override,
        is_for_a_file=bool(save),
        fresh=fresh,
        scale_rows=scale_rows,
        scale_width=scale_width,
    )
    if save:
        _check_saving(save, recorded)
    with _progress() as report:
        result = replan(record, recorded, changes, report)
    plan, advice = result.best.plan, replan_advice.advice(recorded, result)
    file = None
    if save and not plan.error:
        if not fresh and (obstacles := result.obstacles(result.best)):
            raise RunError(
                "nothing was saved, since no plan was found under which the run's checkpoints load:"
                f" {obstacles[0]}. --fresh saves the plan for a job that starts from scratch."
            )
        file = saving.file_of(record.manifest.id, recorded, result, override)
        saving.save(save, file)
    if as_json:
        extra = {"reproduced": result.reproduced, "replaced": result.replaced}
        extra |= {"constraints": result.best.replayed.source, "advice": advice}
        extra |= {"checkpoint_obstacles": result.obstacles(result.best)}
        extra |= {"expected_step_ms": replan_times.expected_step_ms(recorded, result.best)}
        extra |= {"fitted": result.fit.settings | {"reserved_bytes": result.fit.reserved_bytes}}
        terminal.print_json(msgspec.to_builtins(plan) | extra)
        return int(bool(plan.error))
    _print(recorded, result, changes, everything)
    if changes.observed and not plan.error:
        replan_advice.print_outcome(recorded, result, changes)
    replan_advice.print_further(result, changes, advice)
    replan_times.print_fit(recorded, result)
    is_needless = replan_times.gains_no_time(recorded, result, changes)
    if save and file:
        print_file(save, file, changes, is_needless)
    elif changes.observed and not save:
        print_script(recorded, result, is_needless)
    return int(bool(plan.error))


def _check_saving(path: Path, recorded: SourcedPlan) -> None:
    """Refuses a --save that cannot work, before the planner has taken its minutes."""
    if not recorded.call:
        raise RunError("no planner made this run's plan, so no planner could use the file.")
    if not path.absolute().parent.is_dir():
        raise RunError(f"cannot save to {path}: there is no folder {path.parent}.")


@contextlib.contextmanager
def _progress() -> Iterator[Callable[[float], None]]:
    """Shows progress as a bar on a terminal, and as a line now and then in a log."""
    with terminal.progress_bar("planning") as bar:
        started = last = time.monotonic()

        def report(done: float) -> None:
            nonlocal last
            bar(done)
            if not sys.stderr.isatty() and done < 1 and time.monotonic() - last > _PROGRESS_SECONDS:
                last = time.monotonic()
                click.echo(f"planning: still searching after {last - started:.0f} s", err=True)

        yield report


def _print(recorded: SourcedPlan, result: Replanned, changes: Changes, everything: bool) -> None:
    plan, call = result.best.plan, result.best.replayed.sourced.call
    assert call and call.topology
    machine = (
        f"{count(plan.world_size, plan.device + ' rank')} of {size(plan.ranks[0].capacity_bytes)},"
        f" {call.topology.local_world_size} a host, at batch size {plan.batch_size}"
    )
    if not changes.keeps_tables:
        scales = {"long": changes.scale_rows, "wide": changes.scale_width}
        times = (f"{number(scale)} times as {way}" for way, scale in scales.items() if scale != 1)
        machine += f", with tables {listing(times)}"
    if plan.error:
        as_recorded = ", as recorded" if result.reproduced else ""
        terminal.say(f"The model does not fit on {machine}{as_recorded}", bold=True)
    elif changes != Changes():
        outside = [t.name for t in plan.tables if t.compute_kernel not in IN_DEVICE_MEMORY]
        but = f", but only with {listing(outside)} outside HBM, which is slower" if outside else ""
        terminal.say(f"The model fits on {machine}{but}", bold=True)
    elif result.reproduced:
        terminal.say("Reproduced the recorded plan, shard for shard.", bold=True)
    else:
        terminal.say("The recorded plan was not reproduced.", bold=True)
        if not result.replaced:
            terminal.say(
                "No part of the planner was replaced, so the record must lack one of its inputs."
            )
    if not changes.keeps_tables:
        terminal.say("The ids per sample and the size of the dense part stay as recorded.")
    if recorded.plan.replication:
        terminal.say("Under 2D sharding a plan is for one replica group, whose ranks count from 0.")
    for item in result.replaced:
        terminal.say(f"Replaced {item}.")
    if plan.error:
        found = shortfall.explain(call)
        for line in (found.summary, *found.evidence, found.advice):
            terminal.say(line, "  ")
    elif changes != Changes() or not result.reproduced:
        print_moves(moves(recorded.plan, plan), ("recorded", "new"), everything)
        terminal.heading(
            "Per rank, from the recorded plan to the new one. The new figures are estimates."
        )
        print_ranks(rank_changes(recorded.plan, plan), recorded.plan, plan, everything)
