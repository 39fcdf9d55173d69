"""Carries batches to a group's rank 0 through collectives on the user's own group.

A new group would shift the names of the user's later groups, and silently cross their traffic.
"""

import re
from typing import Any

import torch
import torch.distributed as dist

from distlog.interruptions import ignoring, pass_on
from distlog.transport import wire
from distlog.transport.collector import Collector
from distlog.transport.outbox import Outbox

_ROUND_BYTES = 128 << 20  # what rank 0 holds at once
_MIN_BATCH_BYTES = 16 << 10


class NoMemory(Exception):
    """Every rank of the group raises it together, so none is left waiting."""


def exchange(group: Any, outbox: Outbox | None, folder: str, collector: Collector | None) -> None:
    """Every rank of `group` takes part, with or without anything to send or a place to put it."""
    size, is_first = dist.get_world_size(group), dist.get_rank(group) == 0
    device, collecting = _device(group), dist.get_global_rank(group, 0)
    room = max(min(wire.MAX_BATCH_BYTES, _ROUND_BYTES // size), _MIN_BATCH_BYTES)
    # A rank that left early over its own disk would pair its peers' collectives with the job's.
    waiting = []  # fixed now, so that this ends
    with ignoring(OSError):
        waiting = outbox.waiting() if outbox and not is_first else []
    shared = torch.zeros(1, dtype=torch.int64, device=device)

    def largest(value: int) -> int:
        dist.all_reduce(shared.fill_(value), dist.ReduceOp.MAX, group)
        return int(shared)

    while True:
        chunks = []
        with ignoring(OSError):
            chunks = outbox.take(waiting, room) if outbox else []
        message = wire.encode(wire.ChunkBatch("", folder, "", chunks)) if chunks else b""
        if not (width := largest(len(message))):
            return
        buffers = _allocate(message, width, device, size if is_first else 0)
        if largest(buffers is None) or buffers is None:  # all go on, or none
            raise NoMemory("a rank had no memory left for it")
        sent, *received = buffers
        dist.gather(sent, received or None, dst=collecting, group=group)
        if largest(is_first and not _store(received, collector)):
            if outbox:
                outbox.confirm({segment.name: 0 for segment in waiting})
            return
        if outbox:
            outbox.confirm({chunk.name: chunk.offset + len(chunk.data) for chunk in chunks})


def is_out_of_memory(error: BaseException) -> bool:
    said_so = re.search(r"out of memory|can't allocate memory", str(error))
    return bool(said_so) or isinstance(error, MemoryError | torch.OutOfMemoryError)


def _allocate(message: bytes, width: int, device: Any, others: int) -> list[Any] | None:
    """Returns the message as a tensor and `others` empty ones, or None if memory has run out."""
    try:
        framed = bytearray(len(message).to_bytes(8, "little") + message.ljust(width, b"\0"))
        sent = torch.frombuffer(framed, dtype=torch.uint8).to(device)
        return [sent, *(torch.empty_like(sent) for _ in range(others))]
    except (RuntimeError, MemoryError) as error:
        pass_on(error)
        if not is_out_of_memory(error):
            raise
        return None


def _device(group: Any) -> Any:
    kinds = [pair.partition(":")[0] for pair in str(dist.get_backend_config(group)).split(",")]
    if "cpu" in kinds:
        return torch.device("cpu")
    return group.bound_device_id or torch.device(kinds[0])


def _store(tensors: list[Any], collector: Collector | None) -> bool:
    if not collector:
        return False
    stored = True
    for tensor in tensors:
        framed = bytearray(tensor.numel())
        torch.frombuffer(framed, dtype=torch.uint8).copy_(tensor)
        length = int.from_bytes(framed[:8], "little")
        if batch := wire.decode_batch(bytes(framed[8 : 8 + length])):
            sizes = collector.accept(batch) or {}
            stored &= all(sizes.get(c.name, 0) >= c.offset + len(c.data) for c in batch.chunks)
    return stored
