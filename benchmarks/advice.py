"""A job whose lookups are out of balance, before and after DISTLOG_CONSTRAINTS."""

import os
import re
import subprocess

from benchmarks.measuring import BIN, ROOT, interleaved, report, run


def median_step_ms(**variables):
    job = [ROOT / "tests/jobs/table_cases.py", "heavy_lookups"]
    printed = subprocess.run(
        [BIN / "torchrun", "--standalone", "--nproc-per-node=2", *job],
        env=os.environ | {"DISTLOG": "1"} | variables,
        capture_output=True,
        text=True,
        check=True,
    )
    return max(map(float, re.findall(r"median step ([\d.]+)", printed.stdout)))


median_step_ms()
run(BIN / "distlog", "replan", "--save=better.json")
after = {"DISTLOG_CONSTRAINTS": "better.json"}
ms = interleaved({"before": median_step_ms, "after": lambda: median_step_ms(**after)}, 3)
detail = f"{ms['before']:.0f} ms and {ms['after']:.0f} ms"
report(
    "step before the advice, over after", ms["before"] / ms["after"], at_least=1.3, detail=detail
)
