"""Says what each of a planner's proposers achieved."""

from distlog.analysis.wording import count, number
from distlog.events.sharding import PlannerCall


def results(call: PlannerCall) -> list[str]:
    """Returns a line for each proposer, or none if TorchRec did not report on them."""
    rated = [one for one in call.proposals if one.best_rating is not None]
    winner = min(rated, key=lambda one: one.best_rating or 0, default=None)  # the first of equals
    lines = []
    for one in call.proposals:
        told = f"{one.fitting:,} of {count(one.made, 'proposal')} fit"
        if not one.made:
            told = "no new proposal"
        elif one.best_rating is not None:
            told += f", the best rated {number(one.best_rating)}"
        lines.append(f"{one.proposer}: {told}" + (", which won" if one is winner else ""))
    return lines
