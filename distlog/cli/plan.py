import collections
import statistics

import click

from distlog.analysis.plans import Plan, SourcedPlan, all_plans, proposals, whole_model, why
from distlog.analysis.plans.labels import labels
from distlog.analysis.plans.shapes import RankTotal, Table, total
from distlog.analysis.plans.why import capacity_text
from distlog.analysis.training.steps import phases_text
from distlog.analysis.wording import count, duration, listing, number, size
from distlog.cli import terminal
from distlog.cli.plan_text import (
    SHOWN_RANKS,
    balance_text,
    busiest_first,
    choose,
    index_option,
    partitioner_text,
    placement_text,
    used_bytes,
)
from distlog.cli.plan_times import print_times
from distlog.events.ranks import format_ranks

_SHOWN_TABLES = 40
_SHOWN_PHASES = _SHOWN_DRIFTS = 4


@click.command("plan")
@terminal.run_argument
@click.option("--why", "table", metavar="TABLE", help="Show the options that this table had.")
@index_option
@terminal.all_option
@terminal.json_option
def command(
    run: str | None, table: str | None, index: int | None, everything: bool, as_json: bool
) -> None:
    """Show the applied sharding plan, or the last planned one if none was applied."""
    record = terminal.open_record(run)
    sourced = choose(record, index)
    if as_json:
        plan = whole_model.with_unsharded(sourced)
        terminal.print_json({"tables": why.explain(sourced, table)} if table else plan)
    elif table:
        answers = why.explain(sourced, table)
        label = labels((answer.module, answer.table) for answer in answers)
        for answer in answers:
            _print_why(answer, label[answer.module, answer.table])
    else:
        _print_plan(sourced, everything)
        plans = record.derived(all_plans)
        if len(plans) > 1:
            shown = next(i for i, other in enumerate(plans) if other is sourced)
            terminal.say(f"This is plan {shown} of 0-{len(plans) - 1}; --index picks another.")


def _print_plan(sourced: SourcedPlan, everything: bool) -> None:
    plan = whole_model.with_unsharded(sourced)
    how = f"applied by {plan.applied_by}" if plan.applied_by else "planned, not applied"
    title = f"{count(len(plan.tables), 'table')} on {count(plan.world_size, plan.device + ' rank')}"
    terminal.say("No plan was found" if plan.error else f"{title}, {how}", bold=True)
    terminal.fields([*_inputs(sourced), *_measured(plan), *whole_model.described(sourced)])
    if plan.error:
        terminal.say(plan.error.splitlines()[0].strip() + " `distlog doctor` says more.")
        return
    click.echo()
    _print_tables(plan, None if everything else _SHOWN_TABLES)
    click.echo()
    _print_ranks(plan, None if everything else SHOWN_RANKS)
    print_times(sourced.plan, everything)


def _inputs(sourced: SourcedPlan) -> list[tuple[str, str]]:
    call = sourced.call
    if not call:
        return [
            (
                "planner",
                "none recorded: built by hand, loaded, or made with torchrec.planner disabled",
            )
        ]
    policy = call.reservation.policy if call.reservation else None
    given = {k: v for k, v in policy.settings.items() if v is not None} if policy else {}
    told = f"{count(call.topology.world_size, 'rank')} and " if call.topology else ""
    took = duration(call.duration_ms / 1000)
    proposers = proposals.results(sourced.plan) or [", ".join(p.name for p in call.proposers)]
    return [
        ("planner", f"{call.planner}, for {told}batch size {call.batch_size}, took {took}"),
        ("constraints", f"also from {sourced.given.path}" if sourced.given else ""),
        ("partitioner", partitioner_text(sourced.plan)),
        *(("" if place else "proposers", line) for place, line in enumerate(proposers)),
        ("estimators", ", ".join(sourced.plan.estimators)),
        ("reservation", f"{policy.name}({terminal.arguments_text(given)})" if policy else ""),
    ]


def _measured(plan: Plan) -> list[tuple[str, str]]:
    groups, label = collections.defaultdict(list), labels(table.key for table in plan.tables)
    for table in plan.tables:
        if total(table.shards, "allocated_bytes") is not None:
            rate = f", lr {table.learning_rate:g}" if table.learning_rate is not None else ""
            groups[f"{table.optimizer or 'the dense optimizer'}{rate}"].append(label[table.key])
    optimizers = [f"{name} for {listing(tables, most=3)}" for name, tables in groups.items()]
    memory = min(filter(None, (rank.device_memory_bytes for rank in plan.ranks)), default=None)
    facts = [count(plan.world_size, "rank")] if plan.applied_by else []
    if plan.measured_batch_size:
        facts.append(f"batch size {number(plan.measured_batch_size)}")
    if memory:
        facts.append(f"{size(memory)} a {'host' if plan.device == 'cpu' else 'device'}")
    drifting = sorted((t for t in plan.tables if t.drift), key=lambda table: -table.lookups)
    rest = drifting[_SHOWN_DRIFTS:]
    return [
        ("measured", ", ".join(facts)),
        ("optimizer", "; ".join(groups if len(groups) == 1 else optimizers[:6])),
        *(("drift", f"{t.name} {t.drift.text}") for t in drifting[:_SHOWN_DRIFTS] if t.drift),
        ("drift", f"also in {listing(t.name for t in rest)}" if rest else ""),
    ]


def _print_tables(plan: Plan, most: int | None) -> None:
    def weight(table: Table) -> float:
        return total(table.shards, "estimated_bytes") or table.rows * table.dim

    def ids(table: Table) -> str:
        if table.ids_per_sample is None:
            return ""
        measured, assumed = number(sum(table.ids_per_sample.values())), table.assumed_ids_per_sample
        return f"{measured} ({number(assumed)})" if assumed else measured

    label = labels(table.key for table in plan.tables)
    ids_header = "ids (est.)" if plan.partitioner else "ids/sample"
    terminal.table(
        [
            "table",
            "rows x dim",
            "sharding",
            "ranks",
            "est. ms",
            "est. size",
            "allocated",
            ids_header,
        ],
        [
            [
                label[table.key],
                f"{table.rows:,} x {table.dim}",
                placement_text(table.sharding_type, table.compute_kernel),
                format_ranks(shard.rank for shard in table.shards),
                number(total(table.shards, "estimated_ms")),
                size(total(table.shards, "estimated_bytes")),
                size(total(table.shards, "allocated_bytes")),
                ids(table),
            ]
            for table in sorted(plan.tables, key=weight, reverse=True)
        ],
        most,
    )


def _print_ranks(plan: Plan, most: int | None) -> None:
    ranks = busiest_first(plan) if most and len(plan.ranks) > most else plan.ranks
    headers = ["rank", "shards", "est. ms", "est. size", "allocated", "of capacity", "on host"]
    rows = [
        [
            rank.rank,
            rank.shards,
            number(rank.estimated_ms),
            size(rank.estimated_device_bytes),
            size(rank.allocated_device_bytes),
            f"{used_bytes(rank) / cap:.0%} of {size(cap)}" if (cap := rank.capacity_bytes) else "",
            size((rank.estimated_bytes or 0) - (rank.estimated_device_bytes or 0) or None),
            number(rank.lookups),
            number(rank.step_ms),
        ]
        for rank in ranks
    ]
    terminal.table([*headers, "lookups", "step ms"], rows, most)
    if capacity := capacity_text(plan):
        terminal.say(capacity)
    if balance := balance_text(plan):
        terminal.say(f"Balance (the highest rank over the mean): {balance}.")
    _print_phases(plan, ranks[:most])


def _print_phases(plan: Plan, ranks: list[RankTotal]) -> None:
    timed = [rank for rank in ranks if rank.phases_ms]
    names = {name for rank in timed for name in rank.phases_ms} - {"other"}
    means = {n: statistics.mean(rank.phases_ms.get(n, 0) for rank in timed) for n in names}
    shown = sorted(names, key=means.__getitem__, reverse=True)[:_SHOWN_PHASES]
    if len(shown) < 2:
        return
    on_gpu = ". These are host times: the GPU's work shows where the host next waits for it"
    terminal.heading("A step's phases, in ms" + ("" if plan.device == "cpu" else on_gpu))
    terminal.table(
        ["rank", *shown, "rest"],
        [
            [
                rank.rank,
                *(number(rank.phases_ms.get(name)) for name in shown),
                number(sum(ms for name, ms in rank.phases_ms.items() if name not in shown) or None),
            ]
            for rank in timed
        ],
    )
    if meanings := phases_text(shown):
        terminal.say(meanings)


def _print_why(answer: why.Why, name: str) -> None:
    terminal.say(f"{name} had {count(len(answer.options), 'option')}", bold=True)
    if answer.options:
        _print_options(answer)
    terminal.fields(
        [
            ("constraints", terminal.arguments_text(answer.constraints) or "none for this table"),
            *(("", line) for line in answer.removed),
            ("at default", "; ".join(answer.defaults)),
        ]
    )


def _print_options(answer: why.Why) -> None:
    on_gpu = any(option.estimated_hbm_bytes for option in answer.options)
    terminal.table(
        [
            "",
            "sharding",
            "kernel",
            "shards",
            "est. size",
            "in HBM",
            "largest",
            "est. ms",
            "slowest",
        ],
        [
            [
                "*" if option.chosen else "",
                option.sharding_type,
                option.compute_kernel,
                option.shards,
                size(option.estimated_bytes),
                size(option.estimated_hbm_bytes if on_gpu else None),
                size(option.largest_shard_bytes),
                number(option.estimated_ms),
                number(option.slowest_shard_ms),
            ]
            for option in answer.options
        ],
    )
    terminal.say(
        "* marks the chosen option. Sizes and times are sums over the shards; largest and slowest"
        " are of a single shard."
    )
    chosen = next((option for option in answer.options if option.chosen), None)
    if chosen and chosen.estimated_ms > answer.options[0].estimated_ms * 1.001:
        terminal.say(
            "A cheaper option lost. The planner rates whole proposals, by their slowest rank and"
            " within memory, and the record does not hold the proposals that lost."
        )
    click.echo()
