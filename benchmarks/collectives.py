"""What the ledger adds to a collective, in a hot loop."""

import time

import torch
import torch.distributed as dist

import distlog
from benchmarks.measuring import interleaved, report
from distlog.integrations.torch.ledger import calls, operations
from distlog.recording import recorder
from distlog.recording.hot import compiled

CALLS, PLAIN_WAIT = 5000, vars(dist.Work)["wait"]
distlog.init()
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
tensor = torch.ones(8)
done = dist.all_reduce(tensor, async_op=True)
done.wait()


class Instant(dist.ProcessGroup):
    """gloo's own 20 us, and its threads, would drown the difference."""

    group_name = "instant"
    _get_sequence_number_for_group = dist.group.WORLD._get_sequence_number_for_group

    def getBackendName(self):
        return "gloo"

    def allreduce(self, tensors, options):
        return done


def us_a_call(allreduce, wait):
    Instant.allreduce, dist.Work.wait = allreduce, wait
    start = time.perf_counter()
    for _ in range(CALLS):
        dist.all_reduce(tensor, group=group)
    return (time.perf_counter() - start) / CALLS * 1e6


group = Instant(0, 1)
dist.distributed_c10d._world.pg_group_ranks[group] = {0: 0}
plain = Instant.allreduce.__wrapped__, PLAIN_WAIT
ours = Instant.allreduce, vars(dist.Work)["wait"]
if compiled.extension:  # torch's own backends have this wrapper, and one in Python has its twin
    ours = calls.in_c(plain[0], ours[0], operations.BY_METHOD["allreduce"]), ours[1]
contenders = {
    "on": lambda: us_a_call(*ours),
    "off": lambda: us_a_call(*plain),
}
times = interleaved(contenders, 21)
detail = f"{times['on']:.1f} us and {times['off']:.1f} us"
report(
    "us added to an all_reduce and its wait", times["on"] - times["off"], at_most=2, detail=detail
)
recorder.active().place = None  # no closing lines
