"""Shows the sharding plan: where each table went, and which options it had."""

import collections
from collections.abc import Iterator, Mapping
from typing import Any

from distlog.analysis.plans import SourcedPlan, all_plans, proposals, whole_model, why
from distlog.analysis.plans.shapes import Key, Plan, Table, total
from distlog.analysis.record import Record
from distlog.analysis.wording import count, duration, listing, number, size
from distlog.events.ranks import format_ranks
from distlog.report import plan_map, plan_times
from distlog.report.blocks import Cell, Facts, Grid, Row, Section, cut, facts, figure, grid

_TABLES_BYTES = 5_000_000
_COLUMNS = ["Table", "Rows", "Dim", "Sharding", "Kernel", "Ranks", "Est. size", "Allocated"]
_COLUMNS += ["Est. ms", "Ids a sample", "Assumed"]
_OPTION_COLUMNS = ["", "Sharding", "Kernel", "Shards", "Est. size", "In HBM", "Largest shard"]
_OPTION_COLUMNS += ["Est. ms", "Slowest shard"]


def section(record: Record, sourced: SourcedPlan) -> Section:
    plan = whole_model.with_unsharded(sourced)
    made = Section("plan", "Plan", _lead(sourced, plan))
    if (beyond := facts(whole_model.described(sourced))).pairs:
        beyond.pairs = [(label[:1].upper() + label[1:], text) for label, text in beyond.pairs]
        made.blocks.append(beyond)
    keys = list(dict.fromkeys([*(table.key for table in plan.tables), *sourced.configs]))
    uses = collections.Counter(name for _, name in keys)
    names = {key: cut(".".join(key) if uses[key[1]] > 1 else key[1], 200) for key in keys}
    if plan.tables and not plan.error:
        picture, made.left_out = plan_map.build(plan, names)
        made.blocks.append(picture)
    made.add_grid(
        "Tables and their options" if sourced.call else "Tables",
        _COLUMNS,
        _rows(sourced, plan, names),
        command="distlog plan --all",
        room=_TABLES_BYTES,
    )
    plan_times.add(made, sourced.plan, names)
    if sourced.call:
        made.blocks.append(facts(_planner(sourced), folded="The planner's inputs"))
    if others := len(record.derived(all_plans)) - 1:
        made.left_out.append(
            f"The run has {count(others, 'other plan')}. `distlog plan --index N` shows each."
        )
    return made


def _lead(sourced: SourcedPlan, plan: Plan) -> str:
    if plan.error:
        return f"The planner found no plan for {count(len(sourced.configs), 'table')}."
    kinds = collections.Counter(table.sharding_type for table in plan.tables).most_common()
    origin = f"Applied by {plan.applied_by}" if plan.applied_by else "Planned, but not applied"
    return (
        f"{count(len(plan.tables), 'table')} on {count(plan.world_size, plan.device + ' rank')}:"
        f" {listing((f'{amount:,} {kind}' for kind, amount in kinds), most=7)}. {origin}"
        + ("." if sourced.call else ", and built by hand or loaded, so it has no estimates.")
    )


def _settings(settings: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={value}" for name, value in settings.items() if value is not None)


def _planner(sourced: SourcedPlan) -> Iterator[tuple[str, str]]:
    call, plan = sourced.call, sourced.plan
    assert call
    yield "Planner", f"{call.planner}, which took {duration(call.duration_ms / 1000)}"
    measured = plan.measured_batch_size and f" (the job ran {number(plan.measured_batch_size)})"
    yield "Batch size", f"{number(plan.batch_size)}{measured or ''}"
    if topology := call.topology:
        ranks = count(topology.world_size, topology.compute_device + " rank")
        yield "Topology", f"{ranks}, {topology.local_world_size} a host"
    parts = {
        "Partitioner": [call.partitioner] if call.partitioner else [],
        "Reservation": [call.reservation.policy] if call.reservation else [],
        "Proposers": call.proposers,
        "Estimators": call.estimators,
        "Sharders": call.sharders,
    }
    for title, used in parts.items():
        yield title, "\n".join(f"{part.name}({_settings(part.settings)})" for part in used)
    yield "Proposals", "\n".join(proposals.results(plan))


def _rows(sourced: SourcedPlan, plan: Plan, names: dict[Key, str]) -> Iterator[Row]:
    """Yields a row for each table, largest first. Even with no plan, the tables had options."""
    placed = {} if plan.error else {table.key: table for table in plan.tables}
    shapes = {key: placed.get(key) or sourced.configs.get(key) for key in names}
    known = [(key, shape) for key, shape in shapes.items() if shape]
    answers = _answers(sourced, placed)
    for key, shape in sorted(known, key=lambda pair: -pair[1].rows * pair[1].dim):
        table = placed.get(key)
        about = [
            ("Module", key[0]),
            ("Features", listing(shape.features, most=12)),
            ("Type", shape.dtype),
        ]
        if table and table.optimizer:
            rate = "" if table.learning_rate is None else f", lr {table.learning_rate:g}"
            about.append(("Optimizer", table.optimizer + rate))
        details: list[Facts | Grid] = []
        if answer := answers.get(key):
            about.append(
                ("Constraints", "\n".join([_settings(answer.constraints), *answer.removed]))
            )
            about.append(("At default", "; ".join(answer.defaults)))
            details += [_options(answer)] if answer.options else []
        cells = [names[key], figure(shape.rows), figure(shape.dim), *_placement(table)]
        yield Row(cells, [*details, facts(about)])


def _answers(sourced: SourcedPlan, placed: dict[Key, Table]) -> dict[Key, why.Why]:
    if not (call := sourced.call):
        return {}
    offers = why.candidates_by_key(call)
    return {
        key: why.of_table(call, offers[key], config, placed.get(key))
        for key, config in sourced.configs.items()
        if key in offers
    }


def _placement(table: Table | None) -> list[Cell]:
    if not table:
        return [""] * 8
    measured = None if table.ids_per_sample is None else sum(table.ids_per_sample.values())
    return [
        table.sharding_type,
        table.compute_kernel,
        cut(format_ranks(shard.rank for shard in table.shards), 200),
        figure(total(table.shards, "estimated_bytes"), size),
        figure(total(table.shards, "allocated_bytes"), size),
        figure(total(table.shards, "estimated_ms"), number),
        figure(measured, number),
        figure(table.assumed_ids_per_sample, number),
    ]


def _options(answer: why.Why) -> Grid:
    # These are not sorted on the page, so their numbers need no values.
    rows = [
        Row(
            [
                "chosen" if option.chosen else "",
                option.sharding_type,
                option.compute_kernel,
                f"{option.shards:,}",
                size(option.estimated_bytes),
                size(option.estimated_hbm_bytes or None),
                size(option.largest_shard_bytes),
                number(option.estimated_ms),
                number(option.slowest_shard_ms),
            ],
            marked=option.chosen,
        )
        for option in answer.options
    ]
    return grid(f"{count(len(rows), 'option')}, by estimated time", _OPTION_COLUMNS, rows)
