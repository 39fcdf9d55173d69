"""Describes what `replan --observed` expects of the step, and what it fitted to the run."""

from collections.abc import Iterator

from distlog.analysis.plans import Plan, SourcedPlan
from distlog.analysis.plans.diff import moves
from distlog.analysis.plans.shapes import total
from distlog.analysis.plans.step_cost import doubt, expected_cost, step_cost, unhindered_cost
from distlog.analysis.wording import listing, number, size
from distlog.cli import terminal
from distlog.events.sharding import IN_DEVICE_MEMORY
from distlog.replan.request import Changes
from distlog.replan.search import Replanned
from distlog.replan.trials import Trial


def expected_step_ms(recorded: SourcedPlan, trial: Trial) -> float | None:
    cost = expected_cost(trial.replayed.sourced, recorded)
    return cost.step_ms if cost else None


def gains_no_time(recorded: SourcedPlan, result: Replanned, changes: Changes) -> bool:
    """Says whether the same job would run no faster under the new constraints than without any."""
    if not changes.keeps_job or recorded.given or result.best.plan.error:
        return False
    now, ms = step_cost(recorded.plan), expected_step_ms(recorded, result.best)
    if now and ms:
        return not now.is_worth(now.step_ms - ms)
    return not moves(recorded.plan, result.best.plan) and not result.sized_caches


def reached_text(recorded: SourcedPlan, trial: Trial) -> str:
    ms, now = expected_step_ms(recorded, trial), step_cost(recorded.plan)
    if not (ms and now):
        return f"a balance of {trial.balance:.2f}"
    slower = ", which is slower" if now.is_worth(ms - now.step_ms) else ""
    return f"a balance of {trial.balance:.2f} and a step of about {number(ms)} ms{slower}"


def step_text(recorded: SourcedPlan, best: Trial) -> str:
    if (best.plan.world_size, best.plan.device) != (recorded.plan.world_size, recorded.plan.device):
        return "No step time is predicted, since the recorded run had other ranks or devices."
    if not (now := step_cost(recorded.plan)):
        return "The run's lookups were not timed, so the step's time cannot be predicted."
    if reason := doubt(recorded.plan):
        return f"No step time is predicted: {reason}.{_bottleneck_text(recorded.plan)}"
    if not (ms := expected_step_ms(recorded, best)):
        return "No step time is predicted, since the recorded run had other batches or kernels."
    change = f"from {number(now.step_ms)} ms to about {number(ms)} ms"
    if now.is_worth(now.step_ms - ms):
        return f"The step should go {change}. {now.text}"
    if now.is_worth(ms - now.step_ms):
        return f"The step would get slower, {change}, so keep the recorded plan. {now.text}"
    return f"{now.verdict}, so the recorded plan can stay: the step would go {change}. {now.text}"


def _bottleneck_text(plan: Plan) -> str:
    """Times that allow no prediction may still show that balanced ranks would gain little."""
    cost = unhindered_cost(plan)
    mean_ms = total(plan.ranks, "lookup_ms") / len(plan.ranks)
    return f" {cost.verdict}." if cost and not cost.is_worth(cost.lookup_ms - mean_ms) else ""


def print_fit(recorded: SourcedPlan, result: Replanned) -> None:
    fit, given = result.fit, []
    if fit.settings:
        settings = (f"{name}={value:.3g}" for name, value in fit.settings.items())
        given.append(f"Topology({', '.join(settings)})")
    capacity = result.best.plan.ranks[0].capacity_bytes
    if fit.hbm_bytes is not None and capacity:
        given.append(f"FixedPercentageStorageReservation({1 - fit.hbm_bytes / capacity:.2f})")
    if not (given and result.fitted):
        return
    terminal.heading("Fitted to the run")
    if fit.settings and not result.best.plan.error:
        given.append("Bandwidths are in bytes per ms. The new estimates above use them.")
    for line in (*given, *_effects(recorded, result, result.fitted)):
        terminal.say(line, "  ")


def _effects(recorded: SourcedPlan, result: Replanned, fitted: Trial) -> Iterator[str]:
    best, reserved = result.best, result.fit.reserved_bytes
    if reserved:
        yield f"The job needs {size(reserved)} of each GPU beside its tables."
    outside, outside_now = _outside_hbm(fitted.plan), _outside_hbm(best.plan)
    now, ms = expected_cost(best.replayed.sourced, recorded), expected_step_ms(recorded, fitted)
    fullest = max(rank.estimated_device_bytes or 0 for rank in best.plan.ranks)
    is_too_full = result.fit.hbm_bytes is not None and fullest > result.fit.hbm_bytes
    if is_too_full and not best.plan.error:
        yield (
            f"The plan above may run out of memory: it puts {size(fullest)} on a GPU that has"
            f" {size(result.fit.hbm_bytes)} left. With this reservation in the script, the planner"
            f" finds {'no plan' if fitted.plan.error else 'one that fits'}."
        )
    elif fitted.plan.error:
        yield "With these settings in the script, the planner finds no plan."
    elif best.plan.error:
        yield "With these settings in the script, the planner finds a plan."
    elif outside < outside_now:
        kept = listing(sorted(outside_now - outside))
        yield f"With these settings in the script, the planner keeps {kept} in HBM."
    elif now and ms and now.is_worth(now.step_ms - ms):
        yield (
            "With these settings in the script, the planner reaches"
            f" {reached_text(recorded, fitted)}."
        )
    else:
        yield "The planner does no better with these settings, so the script does not need them."


def _outside_hbm(plan: Plan) -> set[str]:
    return {table.name for table in plan.tables if table.compute_kernel not in IN_DEVICE_MEMORY}
