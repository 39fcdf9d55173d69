"""Recording a plan of MLPerf's tables, against the planner's own time."""

import contextlib
import io
import logging
import runpy
import sys
import timeit

import distlog
from benchmarks.measuring import ROOT, Stopwatch, report
from distlog.integrations.torchrec import planner
from distlog.recording import recorder

logging.disable(logging.WARNING)
watch = Stopwatch()
watch.around(planner, "_record")
distlog.init()


def wrapper_seconds():
    """What counting adds to one call of the partitioner."""
    bare = lambda self, proposal, storage_constraint: None  # noqa: E731
    counted, planner._running.search = planner._wrap_partition(bare), planner.Search(None)
    times = [
        timeit.timeit(lambda f=f: f(0, proposal=0, storage_constraint=0)) for f in (counted, bare)
    ]
    planner._running.search = None
    return (times[0] - times[1]) / 1e6


for ranks in (8, 64):
    watch.seconds, sys.argv = 0.0, ["mlperf_plan.py", f"--world-size={ranks}"]
    with contextlib.redirect_stdout(io.StringIO()):
        runpy.run_path(str(ROOT / "tests/jobs/mlperf_plan.py"))
    call = distlog.load().events("torchrec.planner")[-1].data
    ours = watch.seconds + call["partitioner_calls"] * wrapper_seconds()
    detail = f"{ours * 1000:.0f} ms of {call['duration_ms'] / 1000:.1f} s"
    report(
        f"% of planning, {ranks} ranks", ours * 1e5 / call["duration_ms"], at_most=1, detail=detail
    )
recorder.active().place = None  # no closing lines
