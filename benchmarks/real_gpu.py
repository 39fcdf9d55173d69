"""What default recording adds to a step on one real GPU, by the job's own clock.

Processes with distlog off and on take turns. Two of each show how far equal processes differ.
"""

import os
import statistics
import subprocess
import sys

from benchmarks.measuring import BIN, ROOT, report

ROUNDS = int(os.environ.get("BENCH_ROUNDS", 10))
STEPS_A_TURN = {"ddp": 8, "fsdp": 8, "small": 60, "tables": 60}
EARLY_STEPS = 40  # nearly all of these are sampled, so they are told apart


def start(job, is_recorded):
    command = [BIN / "torchrun", "--standalone", ROOT / "benchmarks/gpu_job.py", job]
    variables = {"DISTLOG": str(int(is_recorded)), "NCCL_SOCKET_IFNAME": "lo"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, env=os.environ | variables, **pipes)


def ask(process, steps):
    print(steps, file=process.stdin, flush=True)


def answer(process):
    """Returns the seconds that the steps took, and the most bytes allocated so far."""
    _, seconds, peak = next(line for line in process.stdout if line.startswith("took ")).split()
    return float(seconds), int(peak)


def turn(process, steps):
    ask(process, steps)
    return answer(process)[0] / steps * 1000


def measure(job):
    processes, steps = [start(job, index % 2) for index in range(4)], STEPS_A_TURN[job]
    for process in processes:
        ask(process, 2)
    peaks = [answer(process)[1] for process in processes]
    early = [turn(process, EARLY_STEPS - 2) for process in processes]
    rounds = [[turn(process, steps) for process in processes] for _ in range(ROUNDS)]
    for process in processes:
        process.stdin.close()
    for process in processes:
        process.wait()
    later = [statistics.mean(times) for times in zip(*rounds, strict=True)]
    for name, times in ((f"the first {EARLY_STEPS}", early), (f"the next {ROUNDS * steps}", later)):
        off, on = times[0::2], times[1::2]
        detail = f"off {off[0]:.2f} and {off[1]:.2f} ms, on {on[0]:.2f} and {on[1]:.2f} ms"
        added = (sum(on) / sum(off) - 1) * 100
        report(f"{job}, {name} steps, % added", added, at_most=0.5, detail=detail)
    report(f"{job}, MiB added to the peak", (peaks[1] - peaks[0]) / 2**20, at_most=16)


for job in sys.argv[1:] or STEPS_A_TURN:
    measure(job)
