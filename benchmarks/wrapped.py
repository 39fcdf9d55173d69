"""The CPU time inside whatever wraps the functions of a TorchRec step, the wrappers included.

One clock goes around each function before distlog wraps it, and another afterwards. The time
between the two is distlog's, and that of the clocks themselves.
"""

import collections
import functools
import mmap
import struct
import sys
from time import thread_time, time_ns

import torch
import torch.distributed as dist
from torch.optim import optimizer
from torchrec.distributed import DistributedModelParallel, TrainPipelineSparseDist
from torchrec.distributed.embeddingbag import ShardedEmbeddingBagCollection

from distlog.recording.patching import WRAPPER_FILE

TARGETS = [
    *((dist.ProcessGroup, name) for name in ("alltoall_base", "all_to_all_single")),
    (dist.Work, "wait"),
    (torch.autograd, "_engine_run_backward"),
    (TrainPipelineSparseDist, "progress"),
    (TrainPipelineSparseDist, "_next_batch"),
    (DistributedModelParallel, "__call__"),
    (ShardedEmbeddingBagCollection, "input_dist"),
    (ShardedEmbeddingBagCollection, "compute_and_output_dist"),
]
seconds = collections.defaultdict(float)


def _replace_each(wrapper):
    for owner, name in TARGETS:
        if function := getattr(owner, name, None):
            wrapped = wrapper(function, name)
            # pybind11 knows an override by its name, and the ledger skips this file's frames.
            wrapped.__code__ = wrapped.__code__.replace(co_name=name, co_filename=WRAPPER_FILE)
            setattr(owner, name, functools.wraps(function)(wrapped))
    torch.autograd.graph._engine_run_backward = torch.autograd._engine_run_backward


def _clock(sign, function, name):
    def timed(*args, **kwargs):
        began = thread_time()
        try:
            return function(*args, **kwargs)
        finally:
            seconds[name] += sign * (thread_time() - began)

    return timed


def _hook(sign):
    def hook(*args):
        seconds["optimizer hooks"] += sign * thread_time()

    optimizer.register_optimizer_step_pre_hook(hook)
    optimizer.register_optimizer_step_post_hook(hook)


def add_inner_clocks():
    _replace_each(functools.partial(_clock, -1))
    _hook(-1)


def add_outer_clocks():
    _replace_each(functools.partial(_clock, 1))
    _hook(1)


def add_least_wrappers():
    """A collective's position, size and caller go into a memory map, and any other call's time."""
    ring = mmap.mmap(-1, 4096)

    def least(function, name):
        def call(*args, **kwargs):
            if isinstance(args[0], dist.ProcessGroup):
                position, caller = args[0]._get_sequence_number_for_group(), sys._getframe(1)
                struct.pack_into(
                    "4q", ring, 0, position, args[1].numel(), caller.f_lasti, time_ns()
                )
            else:
                struct.pack_into("q", ring, 32, time_ns())
            return function(*args, **kwargs)

        return call

    _replace_each(least)
