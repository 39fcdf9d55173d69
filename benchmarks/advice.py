"""Jobs whose lookups are out of balance, before and after DISTLOG_CONSTRAINTS.

Each round records a job, replans it and runs it again, so its prediction rests on one run.
"""

import json
import os
import re
import statistics
import subprocess
import sys
from pathlib import Path

from benchmarks.measuring import BIN, ROOT, report, run

JOBS = {
    "heavy_lookups": ROOT / "tests/jobs/table_cases.py",
    "one_hot_table": ROOT / "benchmarks/advice_job.py",
    "twelve_tables": ROOT / "benchmarks/advice_job.py",
}
ROUNDS = 3


def median_step_ms(name, **variables):
    """Returns the step by the job's own clock."""
    printed = subprocess.run(
        [BIN / "torchrun", "--standalone", "--nproc-per-node=2", JOBS[name], name],
        env=os.environ | {"DISTLOG": "1"} | variables,
        capture_output=True,
        text=True,
        check=True,
    )
    return max(map(float, re.findall(r"median step ([\d.]+)", printed.stdout)))


def one_round(name):
    before = median_step_ms(name)
    run(BIN / "distlog", "replan", "--save=better.json")
    expected = json.loads(Path("better.json").read_text())["predicted"]["step_ms_after"]
    return before, expected, median_step_ms(name, DISTLOG_CONSTRAINTS="better.json")


def measure(name):
    rounds = [one_round(name) for _ in range(ROUNDS)]
    before, expected, after = map(statistics.median, zip(*rounds, strict=True))
    if name == "heavy_lookups":
        detail = f"{before:.0f} ms and {after:.0f} ms"
        report("step before the advice, over after", before / after, at_least=1.3, detail=detail)
    detail = "; ".join("{:.0f} ms, expected {:.0f}, then {:.0f}".format(*one) for one in rounds)
    error = abs(expected / after - 1) * 100
    report(f"error of the expected step, {name}, %", error, at_most=15, detail=detail)


if __name__ == "__main__":
    for chosen in sys.argv[1:] or JOBS:
        measure(chosen)
