"""`distlog sql --all` over 500 small runs that are merged: the first query, and later ones."""

import os
import resource
import shutil
import statistics

from benchmarks.measuring import BIN, ROOT, report, run

RUNS, ROUNDS = 500, 3
QUERIES = {
    "runs": "SELECT status, count(*) FROM runs GROUP BY ALL",
    "steps": "SELECT run, max(max_ms) FROM steps GROUP BY ALL",
    "metrics": "SELECT run, name, avg(value) FROM metrics GROUP BY ALL",
    "logs": "SELECT level, count(DISTINCT message) FROM logs GROUP BY ALL",
    "findings": "SELECT code, count(*) FROM findings GROUP BY ALL",
}


def cpu_seconds():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def ask(view):
    """Wall and CPU seconds. Each view has a cache of its own, which starts empty."""
    before, cache = cpu_seconds(), os.path.abspath(f"cache-{view}")
    took, _ = run(BIN / "distlog", "sql", "--all", "team", QUERIES[view], XDG_CACHE_HOME=cache)
    return took, cpu_seconds() - before


job = [BIN / "torchrun", "--standalone", "--nproc-per-node=2", ROOT / "tests/jobs/click_model.py"]
run(*job, "--steps=20", DISTLOG="1", DISTLOG_DIR="one")
[name] = os.listdir("one")
for number in range(RUNS):
    shutil.copytree(f"one/{name}", f"team/{name[:-4]}{number:04x}")
for view in QUERIES:
    first, first_cpu = ask(view)
    took, cpu = map(statistics.median, zip(*(ask(view) for _ in range(ROUNDS)), strict=True))
    detail = f"{cpu:.1f} s of CPU; the first time {first:.1f} s, {first_cpu:.1f} s of CPU"
    report(f"sql --all FROM {view}, {RUNS} runs, s", took, at_most=3, detail=detail)
