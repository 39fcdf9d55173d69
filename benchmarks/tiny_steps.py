"""All that recording adds to a tiny DDP step, wrappers and threads included, beside TraceML.

The jobs take turns, since a machine's speed drifts by more than either of them adds.
"""

import socket
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from benchmarks.measuring import BIN, report, run

ROUNDS, TURNS, BLOCK = 3, 48, 250
JOB = f"""
import contextlib, os, pathlib, signal, time, torch, torch.distributed as dist
dist.init_process_group("gloo")
layers = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.ReLU(), torch.nn.Linear(8, 1))
model = torch.nn.parallel.DistributedDataParallel(layers)
optimizer, traced = torch.optim.SGD(model.parameters(), lr=0.01), contextlib.nullcontext
name = os.environ["CONTENDER"]
if name == "theirs":
    import traceml_ai
    traceml_ai.init(mode="auto")
    traced = traceml_ai.trace_step
os.symlink(str(os.getpid()), name + ".pid")
began = time.process_time()
for _ in range({TURNS}):
    os.kill(os.getpid(), signal.SIGSTOP)
    for _ in range({BLOCK}):
        x = torch.randn(16, 8)
        with traced(model):
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()
pathlib.Path(name + ".us").write_text(str((time.process_time() - began) / {TURNS * BLOCK} * 1e6))
os.kill(os.getpid(), signal.SIGSTOP)
"""
CONTENDERS = {
    "off": ([BIN / "torchrun"], {}),
    "ours": ([BIN / "torchrun"], {"DISTLOG": "1"}),
    "theirs": ([BIN / "traceml", "run", "--mode=summary"], {}),
}


def launch(name):
    launcher, variables = CONTENDERS[name]
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = f"--master-port={probe.getsockname()[1]}"
    run(*launcher, "--master-addr=127.0.0.1", port, "job.py", CONTENDER=name, **variables)


def rank_of(name, launched):
    link = Path(f"{name}.pid")
    while not link.is_symlink():
        if launched.done():
            raise RuntimeError(f"{name} did not start") from launched.exception()
        time.sleep(0.1)
    rank = psutil.Process(int(link.readlink().name))
    link.unlink()
    return rank


def wait_until_stopped(rank):
    while rank.status() != psutil.STATUS_STOPPED:
        time.sleep(0.02)


def us_a_step():
    with ThreadPoolExecutor(len(CONTENDERS)) as pool:
        launched = {name: pool.submit(launch, name) for name in CONTENDERS}
        ranks = [rank_of(name, launched[name]) for name in CONTENDERS]
        for rank in ranks:
            wait_until_stopped(rank)
        for rank in ranks * TURNS:
            rank.resume()
            wait_until_stopped(rank)
        for rank in ranks:
            rank.resume()
    return [float(Path(f"{name}.us").read_text()) for name in CONTENDERS]


Path("job.py").write_text(JOB)
rounds = [us_a_step() for _ in range(ROUNDS)]
ratios = [(ours - off) / (theirs - off) for off, ours, theirs in rounds]
detail = "; ".join(f"{a - off:.0f} and {b - off:.0f} us, on {off:.0f}" for off, a, b in rounds)
report("a tiny step: added / TraceML's", statistics.median(ratios), at_most=1 / 4, detail=detail)
