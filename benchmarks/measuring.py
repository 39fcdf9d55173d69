"""Interleaved timing, and the lines that the benchmarks print."""

import os
import resource
import socket
import statistics
import subprocess
import sys
import time
from pathlib import Path

BIN = Path(sys.executable).parent
ROOT = Path(__file__).parent.parent
LIVE_VERDICT = """
import pathlib, sys
from distlog.analysis.findings.check import Stage
from distlog.analysis.findings.finding import verdict
from distlog.node import live_console, process

process.prepare_for_many_nodes()
print(verdict(live_console._findings(pathlib.Path(sys.argv[1]), 0, Stage.FAILURE)))
"""


def report(what, value, *, at_most=None, at_least=None, detail=""):
    met = value <= at_most if at_least is None else value >= at_least
    target = f"<= {at_most:g}" if at_least is None else f">= {at_least:g}"
    line = f"{'ok  ' if met else 'MISS'} {what:<52} {value:>8.3g} {target:<8} {detail}\n"
    os.write(1, line.encode())  # past distlog's own capture


def interleaved(contenders, rounds):
    """The median of what each contender returns, taking turns."""
    results = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, measure in contenders.items():
            results[name].append(measure())
    return {name: statistics.median(values) for name, values in results.items()}


def seconds(function, *arguments):
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


def run(*command, output=os.devnull, code=0, **variables):
    """A command's wall time in seconds, and its peak memory in MB."""
    start = time.perf_counter()
    with open(output, "w") as file:
        streams = {"stdout": file, "stderr": subprocess.DEVNULL}
        process = subprocess.Popen(list(map(str, command)), env=os.environ | variables, **streams)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode != code:
        raise RuntimeError(f"{command} exited with {process.returncode}")
    return time.perf_counter() - start, usage.ru_maxrss / 1000


def report_cpu(what, at_most, *command, code=0):
    """Reports a command's CPU time and peak memory, and returns what it printed."""
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    _, peak = run(*command, output="said.txt", code=code)
    used = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before
    report(f"{what}, CPU s", used, at_most=at_most, detail=f"{peak:.0f} MB")
    return Path("said.txt").read_text()


def python(code, **variables):
    return run(sys.executable, "-c", code, **variables)[0]


def only_on_loopback(name):
    """Runs this benchmark again in a network namespace, where one can be made.

    TCPStore looks up each client's name, which is slow where a resolver must time out first.
    """
    isolate = ["unshare", "--net", "--map-root-user", "sh", "-c"]
    if len(socket.if_nameindex()) > 1 and "--isolated" not in sys.argv:
        again = f'ip link set lo up && exec "$0" -m benchmarks.{name} --isolated'
        if not subprocess.run(
            ["env", *isolate, "ip link set lo up"], capture_output=True
        ).returncode:
            sys.exit(subprocess.run([*isolate, again, sys.executable]).returncode)


class Stopwatch:
    """Adds up the time inside chosen functions, counting nested calls once."""

    def __init__(self):
        self.seconds, self._running = 0.0, False

    def around(self, owner, name):
        function = getattr(owner, name)

        def timed(*args, **kwargs):
            if self._running:
                return function(*args, **kwargs)
            self._running, start = True, time.perf_counter()
            try:
                return function(*args, **kwargs)
            finally:
                self.seconds += time.perf_counter() - start
                self._running = False

        setattr(owner, name, timed)
