"""Lists the passes that the job made over its loaders."""

from distlog.analysis.record import Record
from distlog.analysis.timing.wording import span
from distlog.analysis.training.passes import LoopPass, latest_passes
from distlog.events.passes import EXHAUSTED, LEFT
from distlog.report.blocks import Row, Section, cut, figure

_MOST_PASSES = 500
_COLUMNS = [
    "Loop",
    "Pass",
    "Used for",
    "Attempt",
    "From step",
    "Number of ranks",
    "Batches",
    "Steps",
    "Wait for the first batch",
    "End",
]
_ENDINGS = {EXHAUSTED: "reached the end", LEFT: "left early", None: "unfinished"}


def section(record: Record) -> Section:
    lead = (
        "The recorded passes over each DataLoader, the latest first. Batches are counted on one"
        " rank."
    )
    made = Section("loaders", "Loaders", lead)
    passes = latest_passes(record, _MOST_PASSES + 1)
    has_attempts = len(record.manifest.attempts) > 1
    rows = (_row(one, has_attempts) for one in passes[:_MOST_PASSES])
    made.add_grid("Passes", _COLUMNS, rows, command="distlog events --kind torch.loader_pass")
    if len(passes) > _MOST_PASSES:
        made.left_out.append(
            f"The last {_MOST_PASSES} passes over loaders are listed."
            " `distlog events --kind torch.loader_pass` has them all."
        )
    return made


def _row(one: LoopPass, has_attempts: bool) -> Row:
    batches = figure(one.most_batches)
    if one.fewest_batches != one.most_batches:
        batches = (f"{one.fewest_batches:,} to {one.most_batches:,}", one.most_batches)
    return Row(
        [
            cut(one.site or "unknown", 200),
            figure(one.number),
            one.use or "-",
            figure(one.attempt if has_attempts else None),
            figure(one.step),
            figure(one.ranks),
            batches,
            figure(one.steps),
            figure(one.waited_ms, span),
            _ENDINGS.get(one.ending, "unknown"),
        ]
    )
