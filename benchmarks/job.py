"""What surrounds a job: a rank's start, the exit, and the node process."""

import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil

from benchmarks.measuring import BIN, ROOT, interleaved, python, report, run

# Ranks run this: the demo's job, which notes when its process is about to end.
TIMED_DEMO = f"""
import atexit, os, runpy, sys, time
atexit.register(lambda: open("ended", "a").write(f"{{time.time()}}\\n"))
sys.path.insert(0, {str(ROOT / "examples")!r})
sys.argv = ["itep.py", "--cpu-stand-ins", "--steps=40"]
runpy.run_path({str(ROOT / "examples/itep.py")!r}, run_name="__main__")
"""
CHATTY = """
import os, time, distlog
for step in range(600):
    distlog.step(step)
    print("loss", step / 7)
    time.sleep(0.05)
"""
# What a rank does before its script, less what `import torchrec` would import anyway.
START = """
import gc, time, torchrec.distributed
gc.collect()  # or one that is due anyway may fall into the measured part
start = time.perf_counter()
import distlog
distlog.init()
open("started", "w").write(str(time.perf_counter() - start))
import os; os._exit(0)
"""


def launch(source, nodes, ranks, **variables):
    Path("job.py").write_text(source)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        shape = [
            f"--nnodes={nodes}",
            f"--nproc-per-node={ranks}",
            f"--master-port={probe.getsockname()[1]}",
        ]
    quiet = {
        "stdout": subprocess.DEVNULL,
        "stderr": subprocess.DEVNULL,
        "env": os.environ | variables,
    }
    command = [BIN / "torchrun", *shape, "--master-addr=127.0.0.1", "--tee=3"]
    return [
        subprocess.Popen([*command, f"--node-rank={n}", "job.py"], **quiet) for n in range(nodes)
    ]


def exit_seconds(**variables):
    Path("ended").unlink(missing_ok=True)
    if any([agent.wait() for agent in launch(TIMED_DEMO, 2, 1, **variables)]):  # noqa: C419
        raise RuntimeError("the demo job failed")
    return time.time() - max(map(float, Path("ended").read_text().split()))


def start_seconds():
    python(START)
    return float(Path("started").read_text())


def node_processes(nodes):
    """The largest CPU share and memory among them, with 8 ranks that log 20 lines a second."""
    agents = launch(CHATTY, nodes, 8 // nodes, DISTLOG="1")
    time.sleep(15)
    children = [child for agent in agents for child in psutil.Process(agent.pid).children()]
    found = [child for child in children if "distlog.node.process" in " ".join(child.cmdline())]
    for process in found:
        process.cpu_percent()
    time.sleep(12)
    cpu, memory = max(p.cpu_percent() for p in found), max(p.memory_info().rss for p in found)
    for agent in agents:
        agent.wait()
    return cpu, memory / 1e6


contenders = {"ours": start_seconds, "torchrec": lambda: python("import torchrec, os; os._exit(0)")}
times = interleaved(contenders, 5)
share = times["ours"] / times["torchrec"] * 100
report("start-up, % of import torchrec", share, at_most=5, detail=f"{times['ours'] * 1000:.0f} ms")

times = interleaved({"on": lambda: exit_seconds(DISTLOG="1"), "off": exit_seconds}, 5)
detail = f"{times['on']:.2f} s and {times['off']:.2f} s"
report("exit of the demo job, s later", times["on"] - times["off"], at_most=1, detail=detail)

torch_mb = run(sys.executable, "-c", "import torch")[1]
cpu, memory = node_processes(1)
report("node process, one node, % of a core", cpu, at_most=2)
report("node process, one node, MB", memory, at_most=100)
cpu, memory = node_processes(2)
report("node process, two nodes, % of a core", cpu, at_most=2)
report("node process, two nodes, MB above torch", memory - torch_mb, at_most=100)
