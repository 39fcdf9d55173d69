"""Many short-lived processes that each print a line, as DataLoader workers do."""

import os
import statistics
from pathlib import Path

import distlog
from benchmarks.measuring import BIN, interleaved, report, run, seconds
from distlog.events.job import Log, Process
from distlog.recording import recorder
from distlog.store import layout
from distlog.store.spool import Spool

CHILDREN, WRITERS = 1500, 10_000


def print_in_a_child():
    if (child := os.fork()) == 0:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        print("a worker opens its shard", flush=True)
        os._exit(0)
    os.waitpid(child, 0)


def write_run(writers):
    """The same events, whatever the number of writers."""
    path = Path(f"writers-{writers}")
    layout.create_run(path, layout.Identity.new("writers"))
    for pid in range(writers):
        spool = Spool(
            path / layout.SPOOLS / "00000000", layout.Writer(0, 0, pid, "000000"), 1 << 30
        )
        for _ in range(WRITERS // writers):
            spool.emit(Process(host="host", pid=pid, child=True))
            spool.emit(Log(level="INFO", message=f"worker {pid}", source="stdout"))
        spool.close()
    return path


runs = {writers: write_run(writers) for writers in (10, WRITERS)}
merges = {n: lambda path=path: run(BIN / "distlog", "merge", path)[0] for n, path in runs.items()}
times = interleaved(merges, 3)
detail = f"{times[WRITERS]:.1f} s and {times[10]:.1f} s"
report("merge of 10,000 writers / of 10", times[WRITERS] / times[10], at_most=3, detail=detail)

distlog.init()
took = [seconds(print_in_a_child) for _ in range(CHILDREN)]
first, last = statistics.median(took[:300]), statistics.median(took[-300:])
report(
    "last of 1,500 printing children / first",
    last / first,
    at_most=1.5,
    detail=f"{last * 1000:.1f} ms",
)
recorder.active().place = None  # no closing lines
