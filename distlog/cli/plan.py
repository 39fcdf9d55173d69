import click

from distlog.analysis.plans import (
    Plan,
    RankTotal,
    Table,
    Traced,
    all_plans,
    current_plan,
    imbalance,
)
from distlog.analysis.record import Record
from distlog.analysis.wording import count, duration, number, size
from distlog.cli import terminal
from distlog.events.ranks import format_ranks
from distlog.store.layout import RunError

_SHOWN_TABLES, _SHOWN_RANKS = 40, 16
index_option = click.option("--index", type=int, help="Which of several plans, counted from 0.")


@click.command("plan")
@terminal.run_argument
@index_option
@terminal.all_option
@terminal.json_option
def command(run: str | None, index: int | None, everything: bool, as_json: bool) -> None:
    """Show the applied sharding plan, else the last one planned."""
    record = terminal.open_record(run)
    traced = choose(record, index)
    if as_json:
        terminal.print_json(traced.plan)
        return
    print_plan(traced, everything)
    plans = record.derived(all_plans)
    if len(plans) > 1:
        shown = next(i for i, other in enumerate(plans) if other is traced)
        terminal.say(f"This is plan {shown} of 0-{len(plans) - 1}; --index picks another.")


def choose(record: Record, index: int | None = None) -> Traced:
    plans, current = record.derived(all_plans), current_plan(record)
    if not current:
        raise RunError(f"{record.manifest.id} has no sharding plan: it did not plan or shard.")
    if index is not None and not -len(plans) <= index < len(plans):
        raise RunError(f"there is no plan {index}: this run has plans 0-{len(plans) - 1}.")
    return current if index is None else plans[index]


def partitioner_text(plan: Plan) -> str:
    if not (used := plan.partitioner):
        return ""
    return f"{used.name}({terminal.arguments_text(used.settings)}), {count(used.calls, 'call')}"


def print_plan(traced: Traced, everything: bool) -> None:
    plan = traced.plan
    how = f"applied by {plan.applied_by}" if plan.applied_by else "planned, not applied"
    title = f"{count(len(plan.tables), 'table')} on {count(plan.world_size, plan.device + ' rank')}"
    terminal.say("No plan was found" if plan.error else f"{title}, {how}", bold=True)
    terminal.fields(_inputs(traced))
    if plan.error:
        terminal.say(plan.error.splitlines()[0] + " `distlog doctor` says what did not fit.")
        return
    click.echo()
    _print_tables(plan, None if everything else _SHOWN_TABLES)
    click.echo()
    _print_ranks(plan, None if everything else _SHOWN_RANKS)


def _inputs(traced: Traced) -> list[tuple[str, str]]:
    call = traced.call
    if not call:
        return [("planner", "none recorded: this plan was built by hand or loaded")]
    policy = call.reservation and call.reservation.policy
    given = {k: v for k, v in policy.settings.items() if v is not None} if policy else {}
    took = duration(call.duration_ms / 1000)
    return [
        ("planner", f"{call.planner}, batch size {call.batch_size}, took {took}"),
        ("partitioner", partitioner_text(traced.plan)),
        ("proposers", ", ".join(proposer.name for proposer in call.proposers)),
        ("estimators", ", ".join(traced.plan.estimators)),
        ("reservation", f"{policy.name}({terminal.arguments_text(given)})" if policy else ""),
    ]


def total(table: Table, field: str) -> float | None:
    values = [getattr(shard, field) for shard in table.shards]
    return None if all(value is None for value in values) else sum(filter(None, values))


def _print_tables(plan: Plan, most: int | None) -> None:
    def weight(table: Table) -> float:
        return total(table, "estimated_bytes") or table.rows * table.dim

    names = [table.name for table in plan.tables]
    repeated = len(set(names)) < len(names)
    usual_kernel = {table.compute_kernel for table in plan.tables} <= {"fused", "dense"}
    terminal.table(
        ["table", "rows x dim", "sharding", "kernel", "ranks", "est. size", "est. ms"],
        [
            [
                f"{table.module}.{table.name}" if repeated else table.name,
                f"{table.rows:,} x {table.dim}",
                table.sharding_type,
                "" if usual_kernel and len(max(names, key=len)) > 16 else table.compute_kernel,
                format_ranks(shard.rank for shard in table.shards),
                size(total(table, "estimated_bytes")),
                number(total(table, "estimated_ms")),
            ]
            for table in sorted(plan.tables, key=weight, reverse=True)
        ],
        most,
    )


def _device_bytes(plan: Plan, rank: RankTotal) -> int | None:
    return rank.estimated_bytes if plan.device == "cpu" else rank.estimated_hbm_bytes


def _print_ranks(plan: Plan, most: int | None) -> None:
    ranks = plan.ranks
    if most and len(ranks) > most:
        ranks = sorted(ranks, key=lambda rank: _device_bytes(plan, rank) or 0, reverse=True)
    rows = []
    for rank in ranks:
        used = _device_bytes(plan, rank)
        in_host = (rank.estimated_bytes or 0) - (used or 0)
        capacity = rank.capacity_bytes
        rows.append(
            [
                rank.rank,
                rank.shards,
                size(used),
                f"{used / capacity:.0%} of {size(capacity)}"
                if capacity and used is not None
                else "",
                size(in_host or None),
                number(rank.estimated_ms),
            ]
        )
    terminal.table(
        ["rank", "shards", "est. size", "capacity", "est. on host", "est. ms"], rows, most
    )
    ratios = {
        "estimated memory": imbalance([_device_bytes(plan, rank) for rank in ranks]),
        "estimated time": imbalance([rank.estimated_ms for rank in ranks]),
    }
    if known := [f"{name} {ratio:.2f}" for name, ratio in ratios.items() if ratio]:
        terminal.say(f"Balance, the largest rank over the mean: {', '.join(known)}.")
