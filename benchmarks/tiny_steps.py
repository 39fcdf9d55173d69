"""All that recording adds to a tiny DDP step, wrappers and threads included, beside TraceML."""

import socket
from pathlib import Path

from benchmarks.measuring import BIN, report, run

ROUNDS = 6
JOB = """
import contextlib, os, time, torch, torch.distributed as dist
dist.init_process_group("gloo")
layers = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.ReLU(), torch.nn.Linear(8, 1))
model = torch.nn.parallel.DistributedDataParallel(layers)
optimizer, traced = torch.optim.SGD(model.parameters(), lr=0.01), contextlib.nullcontext
if os.environ.get("WITH_TRACEML"):
    import traceml_ai
    traceml_ai.init(mode="auto")
    traced = traceml_ai.trace_step
STEPS, began = 12_000, time.process_time()
for _ in range(STEPS):
    x = torch.randn(16, 8)
    with traced(model):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()
open("us", "w").write(str((time.process_time() - began) / STEPS * 1e6))
"""


def us_a_step(*launcher, **variables):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = f"--master-port={probe.getsockname()[1]}"
    Path("us").unlink(missing_ok=True)
    run(*launcher, "--master-addr=127.0.0.1", port, "job.py", **variables)
    return float(Path("us").read_text())


Path("job.py").write_text(JOB)
contenders = {
    "off": lambda: us_a_step(BIN / "torchrun"),
    "ours": lambda: us_a_step(BIN / "torchrun", DISTLOG="1"),
    "theirs": lambda: us_a_step(BIN / "traceml", "run", "--mode=summary", WITH_TRACEML="1"),
}
rounds = [{name: measure() for name, measure in contenders.items()} for _ in range(ROUNDS)]
off, ours, theirs = (min(one[name] for one in rounds) for name in contenders)
detail = f"{ours - off:.0f} us and {theirs - off:.0f} us, on {off:.0f} us"
report(
    "a tiny step: added / TraceML's", (ours - off) / (theirs - off), at_most=1 / 4, detail=detail
)
