"""The report of 1,024 ranks, 2,000 tables and a million log lines."""

from benchmarks.measuring import BIN, report, run
from tests.synthetic import write_run

path = write_run("run", ranks=1024, tables=2000, lines=1000)
merged, peak = run(BIN / "distlog", "merge", path)
report(
    "merge of 1,024 ranks' plans and logs, peak MB", peak, at_most=1000, detail=f"{merged:.0f} s"
)
took, _ = run(BIN / "distlog", "report", path)
size = (path / "report.html").stat().st_size / 1e6
report("their report, MB", size, at_most=20, detail=f"{took:.0f} s")
