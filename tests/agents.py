"""Watching real torchrun agents from a test."""

import contextlib
from pathlib import Path

import psutil
from launching import (
    JOBS,
    until,
)

COUNTING, DDP = JOBS / "counting.py", JOBS / "ddp_faults.py"
APART = ({"DISTLOG_DIR": "node0"}, {"DISTLOG_DIR": "node1"})


def lines(rank, count=200):
    return [f"line {number} of rank {rank}" for number in range(count)]


def verdict(job):
    said = (line[8:] for line in job.stderr.splitlines() if line.startswith("distlog:"))
    return " ".join(" ".join(said).split())


def halfway():
    until(lambda: Path("halfway-0").exists() and Path("halfway-1").exists())


def node_process(job):
    def find():
        for child in psutil.Process(job.process.pid).children():
            with contextlib.suppress(psutil.Error):
                if "distlog.node.process" in " ".join(child.cmdline()):
                    return child

    return until(find)


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1


def has_arrived(directory, text):
    with contextlib.suppress(FileNotFoundError):  # a copy has just been withdrawn
        return any(text.encode() in path.read_bytes() for path in Path(directory).rglob("*.jsonl"))
    return False
