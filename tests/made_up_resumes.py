"""Adds a save, or the load of it, to a made-up job."""

from distlog.events.resuming import Fingerprint, TrainingState
from distlog.events.timing import Checkpoint

_FILE = {"function": "torch.save", "path": "/nowhere/last.pt", "is_state": True, "duration_ms": 1}


def fingerprint(total=1, piece="", samples=4):
    return Fingerprint("w", [4], 32, piece, samples, total, total)


def add_save(made, step, ranks=None, number=0, **state):
    made.add(Checkpoint(number=number, op="save", holds="weights", **_FILE), step, ranks)
    return made.add(TrainingState(op="save", **{"weights": [fingerprint()]} | state), step, ranks)


def add_load(made, step, ranks=None, **state):
    made.add(Checkpoint(number=1, op="load", holds="weights", **_FILE), None, ranks)
    return made.add(TrainingState(op="load", **{"weights": [fingerprint()]} | state), step, ranks)
