"""Says what each of a planner's proposers achieved."""

from distlog.analysis.plans.shapes import Plan, Proposer
from distlog.analysis.wording import count, number
from distlog.events.sharding import PlannerCall


def of_call(call: PlannerCall) -> list[Proposer]:
    """Returns nothing where TorchRec did not report on its proposers."""
    rated = [one for one in call.proposals if one.best_rating is not None]
    winner = min(rated, key=lambda one: one.best_rating or 0, default=None)  # the first of equals
    return [
        Proposer(
            name=one.proposer,
            proposals=one.made,
            fitting=one.fitting,
            best_rating=one.best_rating,
            has_won=one is winner,
        )
        for one in call.proposals
    ]


def results(plan: Plan) -> list[str]:
    """Returns a line for each proposer."""
    lines = []
    for one in plan.proposers:
        told = f"{one.fitting:,} of {count(one.proposals, 'proposal')} fit"
        if not one.proposals:
            told = "no new proposal"
        elif one.best_rating is not None:
            told += f", the best rated {number(one.best_rating)}"
        lines.append(f"{one.name}: {told}" + (", which won" if one.has_won else ""))
    return lines
