"""1,024 ranks on 128 simulated nodes, through the real shipper and collector on loopback."""

import multiprocessing
import os
import socket
import statistics
import time
from pathlib import Path

import psutil
import torch.distributed  # noqa: F401  (once, for the forked processes)

from benchmarks.measuring import only_on_loopback, report
from distlog.store import layout
from distlog.store.reader import parse_line, read_lines
from distlog.store.spool import Spool
from distlog.transport import inbox
from distlog.transport.collector import Collector
from distlog.transport.sealing import CollectorSeal, KeyPair
from distlog.transport.shipper import Shipper
from distlog.transport.wire import Contact

NODES, RANKS, RATE, SECONDS, PROCESSES = 128, 8, 20, 15, 8
RUN = Path("rank0", "run")
FORK = multiprocessing.get_context("fork")
KEYS = [KeyPair.new() for _ in range(NODES)]
COLLECTOR_KEYS = KeyPair.new()
SEAL = CollectorSeal(COLLECTOR_KEYS, frozenset(keys.public for keys in KEYS))


def collect(listener):
    """Notes when each chunk has been written."""
    collector, arrivals = (
        Collector(RUN, 10 << 30, NODES * RANKS),
        os.open("arrivals", os.O_WRONLY | os.O_CREAT),
    )
    accept = collector.accept

    def noting(batch):
        sizes, now = accept(batch), time.time_ns() // 1000
        os.write(
            arrivals, "".join(f"{name} {size} {now}\n" for name, size in sizes.items()).encode()
        )
        return sizes

    collector.accept = noting
    inbox.serve(collector, SEAL, listener.fileno(), *listener.getsockname())


def simulate(nodes, address, ready):
    spools, shippers, contact = [], [], Contact(address, COLLECTOR_KEYS.public)
    for node in nodes:
        folder = Path(f"node{node}", layout.new_folder())
        ranks = range(node * RANKS, (node + 1) * RANKS)
        spools += [Spool(folder, layout.Writer.new(0, rank), 10 << 20) for rank in ranks]
        shippers.append(Shipper(RUN.name, folder, contact, KEYS[node], lambda offset: None))
        shippers[-1].start()
    time.sleep(5)  # to connect
    ready.wait()
    start = time.monotonic()
    for tick in range(RATE * SECONDS):
        time.sleep(max(start + tick / RATE - time.monotonic(), 0))
        fields = {"index": tick, "loss": 0.25, "table": "t_user", "rows": 100_000, "phase": "train"}
        for spool in spools:
            spool.write("batch", fields, tick, True)
    for shipper in shippers:
        shipper.finish()
    for shipper in shippers:
        shipper.join(30)


def delays():
    """For each event at rank 0, the seconds that it took; and how many are not there once."""
    arrived = {}
    for line in Path("arrivals").read_text().splitlines():
        name, size, us = line.split()
        arrived.setdefault(name, []).append((int(size), int(us)))
    found, seen = [], set()
    for segment in layout.run_segments(RUN):
        offset, marks = 0, arrived[segment.name][::-1]
        for text in read_lines(segment.path):
            offset += len(text)
            while marks[-1][0] < offset:
                marks.pop()
            event = parse_line(text)
            found.append((marks[-1][1] - event.us) / 1e6)
            seen.add((segment.writer, event.seq))
    return found, abs(NODES * RANKS * RATE * SECONDS - len(seen)) + len(found) - len(seen)


def main():
    listener = socket.create_server(("127.0.0.1", 0), backlog=4096)
    collector, ready = FORK.Process(target=collect, args=(listener,)), FORK.Barrier(PROCESSES + 1)
    shares = [(range(i, NODES, PROCESSES), listener.getsockname(), ready) for i in range(PROCESSES)]
    nodes = [FORK.Process(target=simulate, args=share) for share in shares]
    try:
        for process in (collector, *nodes):
            process.start()
        ready.wait(120)
        cpu = psutil.Process(collector.pid)
        cpu.cpu_percent()
        time.sleep(SECONDS)
        share = cpu.cpu_percent()
        for process in nodes:
            process.join(60)
    finally:
        for process in (collector, *nodes):
            process.kill()
    found, wrong = delays()
    report("1,024 ranks: events lost or doubled", wrong, at_most=0, detail=f"of {len(found):,}")
    report("  s until 99% are at rank 0", statistics.quantiles(found, n=100)[98], at_most=2)
    report("  collector, % of a core", share, at_most=50)


only_on_loopback("shipping")
main()
