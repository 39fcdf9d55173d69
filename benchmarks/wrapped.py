"""The CPU time inside whatever wraps the functions of a step, the wrappers included.

One clock goes around each function before distlog wraps it, and another afterwards. The time
between the two is distlog's, and that of the clocks themselves.
"""

import collections
import functools
import sys
import threading
import time
from time import thread_time

import torch
from torch.optim import optimizer

from distlog.recording.patching import WRAPPER_FILE

IN_EVERY_JOB = [
    (torch.distributed.Work, "wait"),
    (torch.autograd, "_engine_run_backward"),
    (optimizer.Optimizer, "zero_grad"),
]
seconds = collections.defaultdict(float)
_clocks_of_threads = []


def add_inner_clocks(targets):
    add_clocks(-1, [*IN_EVERY_JOB, *targets])
    _add_hooks(-1)


def add_outer_clocks(targets):
    add_clocks(1, [*IN_EVERY_JOB, *targets])
    _add_hooks(1)


def find_watchdog():
    """Before the first backward pass, it is the one other thread that runs Python."""
    others = sys._current_frames().keys() - {threading.get_ident()}
    _clocks_of_threads[:] = map(time.pthread_getcpuclockid, others)


def totals():
    """The seconds so far, by where they were spent."""
    return {**seconds, "the thread": sum(map(time.clock_gettime, _clocks_of_threads))}


def add_clocks(sign, targets):
    for owner, name in targets:
        if function := getattr(owner, name, None):
            wrapped = clock(sign, function, name)
            # pybind11 knows an override by its name, and the ledger skips this file's frames.
            wrapped.__code__ = wrapped.__code__.replace(co_name=name, co_filename=WRAPPER_FILE)
            setattr(owner, name, functools.wraps(function)(wrapped))
    torch.autograd.graph._engine_run_backward = torch.autograd._engine_run_backward


def _add_hooks(sign):
    def hook(*args):
        seconds["optimizer hooks"] += sign * thread_time()

    optimizer.register_optimizer_step_pre_hook(hook)
    optimizer.register_optimizer_step_post_hook(hook)


def clock(sign, function, name):
    def timed(*args, **kwargs):
        began = thread_time()
        try:
            return function(*args, **kwargs)
        finally:
            seconds[name] += sign * (thread_time() - began)

    return timed
