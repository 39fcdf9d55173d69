"""Checks the analysis of lost time on the traces of ByteDance's study of stragglers.

    python -m benchmarks.stragglers FOLDER

FOLDER is `data/` of ByteDance-Seed/StragglerAnalysis. Each trace becomes a run with what distlog
would have recorded of it, and that run is read like any other.
"""

import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import duckdb

from distlog.analysis.findings import diagnose
from distlog.analysis.record import Record
from distlog.analysis.timing import lost_time
from distlog.events import job
from distlog.events.layout import DATA, PIPELINE, RankLayout
from distlog.events.ranks import encode_ranks
from distlog.events.timing import COMMUNICATION, COMPUTE, DEVICE, PARTS, StepWaits, TimeWindow
from distlog.store import layout
from distlog.store.spool import Spool

# A trace has one rank of each tensor group, and some of its job's steps, so both are renumbered.
# A rank waits whenever it does not compute. The traces have no sizes of inputs.
_STEPS = """
    SELECT dense_rank() OVER (ORDER BY rank) - 1 AS place, dp_rank, stage,
        dense_rank() OVER (ORDER BY step) AS number,
        1000 * (max(max(start_ts + duration)) OVER whole - min(min(start_ts)) OVER whole),
        1000 * sum(duration) FILTER (optype = 'forward-compute'),
        1000 * sum(duration) FILTER (optype IN ('backward-compute', 'optimizer'))
    FROM read_parquet(?) GROUP BY rank, dp_rank, stage, step
    WINDOW whole AS (PARTITION BY step) ORDER BY place, number"""


class Step(NamedTuple):
    rank: int
    replica: int
    stage: int
    number: int
    step_ms: float
    forward_ms: float
    backward_ms: float


def convert(trace: Path, run: Path) -> None:
    steps = [Step(*row) for row in duckdb.execute(_STEPS, [str(trace)]).fetchall()]
    firsts = [step for step in steps if step.number == 1]
    layout.create_run(run, layout.Identity.new(trace.stem))
    folder = run / layout.SPOOLS / layout.new_folder()
    launcher = Spool(folder, layout.Writer(0, None, 1, "abcdef"), 1 << 30)
    about = {"command": [trace.name], "cwd": ".", "versions": {}, "environment": {}}
    launcher.emit(job.Start(launcher="torchrun", world_size=len(firsts), **about))
    for first in firsts:
        groups = {
            DATA: encode_ranks([one.rank for one in firsts if one.stage == first.stage]),
            PIPELINE: encode_ranks([one.rank for one in firsts if one.replica == first.replica]),
        }
        spool = Spool(folder, layout.Writer(0, first.rank, 1, "abcdef"), 1 << 30)
        spool.emit(RankLayout(groups=groups, stages=[first.stage]))
        # distlog takes a job's first step for its start-up, so the trace's first is given twice.
        end_us = 0
        for step in [first._replace(number=0), *(one for one in steps if one.rank == first.rank)]:
            end_us += round(step.step_ms * 1000)
            spool.emit(_window(step, end_us), step.number)
        spool.close()
        launcher.emit(job.Exit(rank=first.rank, code=0, state=None))
    launcher.close()


def _window(step: Step, end_us: int) -> TimeWindow:
    spent_ms = [0.0] * len(PARTS)
    spent_ms[COMPUTE] = step.forward_ms + step.backward_ms
    spent_ms[COMMUNICATION] = step.step_ms - spent_ms[COMPUTE]
    waited_ms = {"0": spent_ms[COMMUNICATION]}
    passes_ms = step.forward_ms, step.backward_ms
    waits = StepWaits(step.number, DEVICE, step.step_ms, waited_ms, 0, *passes_ms)
    return TimeWindow(
        number=step.number,
        end_us=end_us,
        steps=1,
        spent_ms=spent_ms,
        lengths_ms=[step.step_ms],
        waits=[waits] if step.number else [],
    )


def main(folder: Path) -> None:
    if not (traces := sorted(folder.glob("trace-*.parquet"))):
        sys.exit(f"{folder} has no trace-*.parquet")
    for trace in traces:
        with tempfile.TemporaryDirectory() as scratch:
            convert(trace, Path(scratch, "run"))
            record = Record(Path(scratch, "run"))
            lost = lost_time.of_last_attempt(record)
            assert lost
            slowdown = lost.step_ms / (lost.step_ms - sum(one.lost_ms for one in lost.causes))
            print(f"{trace.stem}: a step of {lost.step_ms:,.0f} ms, slowed {slowdown:.2f} times")
            for cause in lost.causes:
                print(f"  {lost_time.NAMES[cause.cause]}: {cause.share_of_step:.0%}")
            for finding in diagnose(record):
                print(f"  {finding.severity}: {finding.code}: {finding.summary}")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]))
