"""The CPU time of each command on the job of `scale`, at 2,048 ranks and with no shipping.

BENCH_NODES sets another number of nodes, from 2 up.
"""

import math
import os
import sys
import time
from pathlib import Path

from benchmarks.large_job import RANKS_A_NODE, Node, Template
from benchmarks.measuring import BIN, LIVE_VERDICT, report_cpu
from benchmarks.scale import check_verdict, record_real_job
from distlog.node.process import prepare_for_many_nodes
from distlog.store import layout

RANKS = int(os.environ.get("BENCH_NODES", 256)) * RANKS_A_NODE


def write(template, path):
    """Writes the spools as they are when the job has stalled, and yields its nodes."""
    layout.create_run(path, layout.Identity.new("large"))
    began_us = round((time.time() - template.seconds) * 1e6)
    for number in range(template.ranks // RANKS_A_NODE):
        node = Node(template, number, path / layout.SPOOLS / f"{number:08x}")
        node.play_until(template.seconds, began_us)
        node.stall()
        node.close_ranks()
        yield node


def measure(what, at_most, *command, code=0):
    return report_cpu(f"{RANKS:,} ranks: {what}", at_most, *command, code=code)


def main(real):
    """The targets are those for 16,384 ranks. The merge and the report have none."""
    path, distlog = Path("large").absolute(), BIN / "distlog"
    nodes = list(write(Template(real, RANKS, "shared"), path))
    check_verdict(measure("the live verdict", 5, sys.executable, "-c", LIVE_VERDICT, path))
    for node in nodes:
        node.end()
    check_verdict(measure("doctor before the merge", 5, distlog, "doctor", path, code=1))
    check_verdict(measure("top", 2, distlog, "top", path))
    measure("merge and checks", math.inf, distlog, "merge", path)
    check_verdict(measure("doctor after them", 5, distlog, "doctor", path, code=1))
    measure("report", math.inf, distlog, "report", path)


if __name__ == "__main__":
    prepare_for_many_nodes()  # each node's spool is open
    main(record_real_job())
