"""16,384 simulated ranks, through the real spools, shippers, collector, console and commands.

BENCH_NODES sets another number of nodes, from 2 up.
"""

import multiprocessing
import os
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
import torch.distributed  # noqa: F401  (once, for the forked processes)

from benchmarks.large_job import ODD_RANK, RANKS_A_NODE, Node, Template
from benchmarks.measuring import BIN, ROOT, only_on_loopback, report, run
from distlog.events.job import Abilities
from distlog.merge.manifest import read_manifest
from distlog.node import process as node_process
from distlog.node.live_console import LiveConsole
from distlog.recording import notices
from distlog.recording.place import LAUNCHER, Place
from distlog.settings import Settings
from distlog.store import layout
from distlog.transport import inbox
from distlog.transport.collector import Collector
from distlog.transport.sealing import CollectorSeal, KeyPair
from distlog.transport.shipper import Shipper
from distlog.transport.wire import Contact

NODES = int(os.environ.get("BENCH_NODES", 2048))
PROCESSES = min(NODES, 16)
RANKS = NODES * RANKS_A_NODE
FORK = multiprocessing.get_context("fork")
KEYS = [KeyPair.new() for _ in range(NODES)]
COLLECTOR_KEYS = KeyPair.new()
SEAL = CollectorSeal(COLLECTOR_KEYS, frozenset(keys.public for keys in KEYS))
CONSOLE = Path("console.txt")
PLACE = Place(
    settings=Settings(dir="rank0"),
    identity=layout.Identity.new("large"),
    folder="",
    launcher="torchrun",
    abilities=Abilities(),
    role=LAUNCHER,
    world_size=RANKS,
)


def record_real_job():
    variables = {"DISTLOG": "1", "DISTLOG_DIR": "real", "DISTLOG_STALL_SECONDS": "10"}
    script = ROOT / "benchmarks" / "mismatch_job.py"
    command = [BIN / "torchrun", "--standalone", "--nproc-per-node=2", script]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, env=os.environ | variables, **pipes) as agent:
        next(line for line in agent.stdout if b"collective_mismatch" in line)
        agent.terminate()
        agent.communicate()
    return next(Path("real").iterdir())


def lead(listener):
    """What the node process of rank 0's node does for the others."""
    notices.console_fd = os.open(CONSOLE, os.O_WRONLY | os.O_CREAT)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    collector = Collector(PLACE.run, PLACE.settings.max_bytes, RANKS)
    arguments = (collector, SEAL, listener.fileno(), *listener.getsockname())
    threading.Thread(target=inbox.serve, args=arguments).start()
    console = LiveConsole(PLACE, None, print)
    while True:
        console.update(collector)
        time.sleep(0.25)


def simulate(template, numbers, address, together, written):
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, cores[1:] or cores)  # rank 0's node has one to itself
    sys.setswitchinterval(1)  # or the threads that wait for the GIL would use up the core
    try:
        written.put(play_nodes(template, numbers, address, together))
    except Exception:
        together.abort()  # or the others would wait for ever
        raise


def play_nodes(template, numbers, address, together):
    folders = [Path("nodes", f"{number:08x}") for number in numbers]
    nodes = [Node(template, *pair) for pair in zip(numbers, folders, strict=True)]
    contact = Contact(address, COLLECTOR_KEYS.public)
    shippers = [
        Shipper(PLACE.run.name, folder, contact, KEYS[number], int, NODES)
        for number, folder in zip(numbers, folders, strict=True)
    ]
    for shipper in shippers:
        shipper.start()
    together.wait()
    began = time.time()
    while (seconds := time.time() - began) < template.seconds:
        for node in nodes:
            node.play_until(seconds, round(began * 1e6))
        time.sleep(1)
    for node in nodes:
        node.play_until(template.seconds, round(began * 1e6))
    together.wait()
    together.wait()  # for the stall
    for node in nodes:
        node.stall()
    for shipper in shippers:
        shipper.hurry()
    together.wait()  # for the end
    for node, shipper in zip(nodes, shippers, strict=True):
        node.end()
        shipper.finish()
    for shipper in shippers:
        shipper.join(300)
    return sum(node.events for node in nodes)


def spool_bytes(folders):
    return sum(segment.size for folder in folders for segment in layout.segments(folder))


def wait_until(is_done, seconds, every):
    began = time.monotonic()
    while not is_done() and time.monotonic() - began < seconds:
        time.sleep(every)
    return time.monotonic() - began


def play(template):
    """Returns how many events were written."""
    layout.create_run(PLACE.run, PLACE.identity)
    listener = socket.create_server(("127.0.0.1", 0), backlog=4096)
    together, written = FORK.Barrier(PROCESSES + 1, timeout=900), FORK.Queue()
    first = FORK.Process(target=lead, args=(listener,))
    shares = (range(start, NODES, PROCESSES) for start in range(PROCESSES))
    common = (listener.getsockname(), together, written)
    others = [FORK.Process(target=simulate, args=(template, share, *common)) for share in shares]
    try:
        for process in (first, *others):
            process.start()
        leading = psutil.Process(first.pid)
        together.wait()
        before = sum(leading.cpu_times()[:2])
        together.wait()
        # A real job stands still for two minutes before it counts as stalled.
        size = spool_bytes(Path("nodes").iterdir())
        wait_until(lambda: spool_bytes(layout.folders(PLACE.run)) >= size, 110, every=3)
        used = sum(leading.cpu_times()[:2]) - before
        detail = f"{used:.0f} s for {template.seconds:.0f} s of the job, {size / 1e9:.1f} GB"
        share = used / template.seconds * 100
        report(f"{RANKS:,} ranks: rank 0's node, % of a core", share, at_most=100, detail=detail)
        together.wait()
        took = wait_until(lambda: "error" in CONSOLE.read_text(), 120, every=0.1)
        check_verdict(CONSOLE.read_text())
        detail = f"in {leading.memory_info().rss / 1e6:.0f} MB"
        report("  s from the stall to the verdict", took, at_most=10, detail=detail)
        together.wait()
        return sum(written.get(timeout=300) for _ in others)
    finally:
        for process in (first, *others):
            process.kill()


def check_verdict(text):
    words = " ".join(text.replace("distlog:", "").split())
    if f"rank {ODD_RANK} called barrier" not in words or "collective_mismatch" not in words:
        raise RuntimeError(f"the verdict is wrong: {text}")


def read(written):
    def measure(what, *command, code=0):
        took, peak = run(BIN / "distlog", *command, PLACE.run, output="said.txt", code=code)
        report(f"  {what}, peak MB", peak, at_most=2000, detail=f"{took:.0f} s")
        return Path("said.txt").read_text()

    check_verdict(measure("doctor before the merge", "doctor", code=1))
    check_verdict(measure("top", "top"))
    measure("merge", "merge")
    check_verdict(measure("doctor", "doctor", code=1))
    measure("report", "report")
    report("  its MB", (PLACE.run / "report.html").stat().st_size / 1e6, at_most=20)
    manifest = read_manifest(PLACE.run)
    wrong = abs(written - manifest.events) + (not manifest.complete)
    report("  events lost or doubled", wrong, at_most=0, detail=f"of {written:,}")


if __name__ == "__main__":
    only_on_loopback("scale")
    node_process.prepare_for_many_nodes()
    read(play(Template(record_real_job(), RANKS, "shared")))
