"""Compares the gain that a constraints file predicted with the gain that a run measured."""

import msgspec

from distlog.analysis.plans import ignored
from distlog.analysis.plans.shapes import SourcedPlan, lookup_balance
from distlog.analysis.plans.step_cost import doubt, step_ms
from distlog.analysis.wording import number


class Gain(msgspec.Struct, kw_only=True):
    """Each pair is before and after. A balance is the busiest rank's lookups over the mean."""

    file: str
    predicted_from: str
    predicted_balance: tuple[float, float]
    measured_balance: tuple[float | None, float | None]
    predicted_step_ms: tuple[float | None, float | None]
    measured_step_ms: tuple[float | None, float | None]
    doubt: str | None  # why the step that was measured afterwards is no test of the prediction

    def facts(self) -> list[tuple[str, str]]:
        def change(before: float | None, after: float | None, unit: str = "") -> str:
            if not (before and after):
                return "unknown"
            ends = (number(end) if unit else f"{end:.2f}" for end in (before, after))
            factor = f"{max(before / after, after / before):.2f}x"
            way = f"{factor} {'better' if after <= before else 'worse'}"
            return f"{' -> '.join(ends)}{unit}, {'no change' if factor == '1.00x' else way}"

        return [
            ("predicted balance", f"{change(*self.predicted_balance)}, from {self.predicted_from}"),
            ("measured balance", change(*self.measured_balance)),
            ("predicted step", change(*self.predicted_step_ms, " ms")),
            ("measured step", change(*self.measured_step_ms, " ms")),
            ("prediction", self._miss_text()),
        ]

    def _miss_text(self) -> str:
        predicted, measured = self.predicted_step_ms[1], self.measured_step_ms[1]
        if self.doubt and measured:
            return f"not tested by B: {self.doubt}"
        if not (predicted and measured):
            return ""
        miss = predicted / measured - 1
        return f"{abs(miss):.0%} {'above' if miss > 0 else 'below'} B's measured step"


def gain(before: SourcedPlan, after: SourcedPlan) -> Gain | None:
    if not (after.given and (predicted := after.given.file.predicted)):
        return None
    if before.given and before.given.digest == after.given.digest:
        return None
    unmet = [one for one in ignored.of_plan(after) if one.table in after.given.file.tables]
    return Gain(
        file=after.given.path,
        predicted_from=predicted.run,
        predicted_balance=(predicted.balance_before, predicted.balance_after),
        measured_balance=(lookup_balance(before.plan), lookup_balance(after.plan)),
        predicted_step_ms=(predicted.step_ms_before, predicted.step_ms_after),
        measured_step_ms=(step_ms(before.plan), step_ms(after.plan)),
        doubt=unmet[0].text if unmet else doubt(after.plan),
    )
