"""Merging a large run, and reading it."""

import os
import shutil
import sys
from pathlib import Path

from benchmarks import spools
from benchmarks.measuring import BIN, ROOT, interleaved, python, report, run
from distlog.merge.manifest import read_manifest
from distlog.store import layout

RANKS, EVENTS = 64, 2_000_000
BASELINE = (
    "from benchmarks.spools import merge_with_heapq as merge;"
    "open('rows', 'w').write(str(merge('run', 'heapq.jsonl')))"
)
path, peaks = Path("run"), []


def merge():
    took, peak = run(BIN / "distlog", "merge", path)
    peaks.append(peak)
    return took


spools.write_run(path, RANKS, EVENTS)
on_one_core = ("taskset", "--cpu-list", min(os.sched_getaffinity(0)))
contenders = {
    "ours": merge,
    "one core": lambda: run(*on_one_core, BIN / "distlog", "merge", path)[0],
    "heapq": lambda: run(*on_one_core, sys.executable, "-c", BASELINE)[0],
}
times = interleaved(contenders, 3)
if read_manifest(path).rows != int(Path("rows").read_text()):
    sys.exit("the two merges disagree on the number of rows")
for name, what in (
    ("one core", "heapq.merge / merge, 2 million events"),
    ("ours", "  on all cores"),
):
    detail = f"{times['heapq']:.1f} s and {times[name]:.1f} s"
    report(what, times["heapq"] / times[name], at_least=8, detail=detail)
report("  peak MB", max(peaks), at_most=600)
raw, merged = sum(s.size for s in layout.run_segments(path)), (path / layout.EVENTS).stat().st_size
report(
    "  spool bytes / Parquet bytes",
    raw / merged,
    at_least=8,
    detail=f"{raw / 1e6:.0f} MB of spools",
)

# The run needs a plan to show, so it gets the spool of a real one.
run(sys.executable, ROOT / "tests/jobs/mlperf_plan.py", DISTLOG="1")
for folder in Path("distlog-runs").glob("*/spools/*"):
    shutil.copytree(folder, path / layout.SPOOLS / folder.name)
merge()
commands = (["show"], ["plan"], ["doctor"], ["logs", "--rank=5", "--grep=loss 0.123"])
contenders = {c[0]: lambda c=c: run(BIN / "distlog", c[0], path, *c[1:])[0] for c in commands}
reads = interleaved(contenders | {"import": lambda: python("import torchrec")}, 5)
for name in contenders:
    report(
        f"{name} / import torchrec",
        reads[name] / reads["import"],
        at_most=0.25,
        detail=f"{reads[name]:.2f} s",
    )

shutil.rmtree(path)
spools.write_run(path, RANKS, 10 * EVENTS)
took = merge()
report(
    "merge of 20 million / of 2 million", took / times["ours"], at_most=12, detail=f"{took:.0f} s"
)
report("  peak MB", peaks[-1], at_most=1000)
