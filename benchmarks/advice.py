"""Jobs whose lookups are out of balance, before and after DISTLOG_CONSTRAINTS.

Each round records a job, replans it and runs it again, so its prediction rests on one run.
"""

import contextlib
import io
import json
import math
import os
import re
import runpy
import statistics
import sys
from pathlib import Path
from unittest import mock

import torchrec  # noqa: F401  (the ranks are forked, so they share this import)

from benchmarks.measuring import ROOT, report
from distlog.cli.replan import command as replan
from distlog.testing import run_ranks

JOBS = {
    "heavy_lookups": ROOT / "tests/jobs/table_cases.py",
    "one_hot_table": ROOT / "benchmarks/advice_job.py",
    "twelve_tables": ROOT / "benchmarks/advice_job.py",
}
ROUNDS = int(os.environ.get("BENCH_ROUNDS", 3))


def recorded(name, **variables):
    """Returns the run, and its median step by the job's own clock."""

    def job(rank):
        sys.argv = [str(JOBS[name]), name]
        with open(f"rank-{rank}.txt", "w") as file, contextlib.redirect_stdout(file):
            runpy.run_path(sys.argv[0], run_name="__main__")

    with mock.patch.dict(os.environ, variables):
        run = run_ranks(job, 2, dir="runs")
    printed = "".join(Path(f"rank-{rank}.txt").read_text() for rank in range(2))
    return run, max(map(float, re.findall(r"median step ([\d.]+)", printed)))


def one_round(name):
    run, before = recorded(name)
    with contextlib.redirect_stdout(io.StringIO()):
        replan([str(run.path), "--save=better.json"], standalone_mode=False)
    # A run on a busy host gets no expected step.
    expected = json.loads(Path("better.json").read_text())["predicted"].get("step_ms_after")
    _, after = recorded(name, DISTLOG_CONSTRAINTS="better.json")
    return before, expected or math.inf, after


def measure(name):
    rounds = [one_round(name) for _ in range(ROUNDS)]
    detail = "; ".join("{:.1f} ms, expected {:.1f}, then {:.1f}".format(*one) for one in rounds)
    if name == "heavy_lookups":
        gain = statistics.median(before / after for before, _, after in rounds)
        report("step before the advice, over after", gain, at_least=1.3)
    error = statistics.median(abs(expected / after - 1) for _, expected, after in rounds)
    report(f"error of the expected step, {name}, %", error * 100, at_most=15, detail=detail)


if __name__ == "__main__":
    for chosen in sys.argv[1:] or JOBS:
        measure(chosen)
