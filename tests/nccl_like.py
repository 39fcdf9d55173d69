"""A backend over gloo that behaves as NCCL does, with a thread in the place of the GPU.

- A call only enqueues. The host blocks at a later sync, or when the queue is full.
- The first call makes the communicator, and blocks until all ranks have come.
- Calls that do not fit each other hang, and a watchdog aborts the process after the timeout.
- What C++ issues shows only in the sequence number, and sends are not counted there.

Only integer tensors get their results: the host waits for those, as torch reads them at once.
"""

import collections
import faulthandler
import inspect
import json
import os
import queue
import sys
import threading
import time
import zlib

import torch
import torch.distributed as dist

NAME = "nccl_like"
TIMED_OUT = "Watchdog caught collective operation timeout: WorkNCCL(OpType={})"
_native = torch._C._distributed_c10d


class Device:
    def __init__(self):
        self.work = queue.Queue(24)
        self.running = None  # the deadline and description of the collective in hand
        self.counts = collections.Counter()
        for loop in (self._run, self._watch):
            threading.Thread(target=loop, daemon=True).start()

    def _run(self):
        while True:
            self.work.get()()
            self.work.task_done()

    def _watch(self):
        while True:
            time.sleep(0.1)
            deadline, name = self.running or (float("inf"), "")
            if time.monotonic() > deadline and not is_blocking():
                abort(TIMED_OUT.format(name))


def is_blocking():
    return os.environ.get("TORCH_NCCL_BLOCKING_WAIT") == "1"


def abort(text):
    os.write(
        2,
        b"terminate called after throwing an instance of 'c10::DistBackendError'\n  what():  [PG ID"
        + f" 0 Rank {dist.get_rank()}] Process group watchdog thread terminated with exception:"
        f" {text}\n".encode(),
    )
    faulthandler.disable()  # the real watchdog is no Python thread, and leaves no stack
    os.abort()


def kernel(seconds):
    """Work for the GPU, which costs the host nothing."""
    device.work.put(lambda: time.sleep(seconds))


def synchronize():
    device.work.join()


class Event:
    def __init__(self, **options):
        self.time = None

    def record(self, stream=None):
        # Not through the queue's limit, since a real event takes no place in it.
        with device.work.mutex:
            device.work.queue.append(lambda: setattr(self, "time", time.perf_counter()))
            device.work.unfinished_tasks += 1
            device.work.not_empty.notify()

    def query(self):
        return self.time is not None

    def elapsed_time(self, end):
        return (end.time - self.time) * 1000


def leaves(value):
    return [t for v in value for t in leaves(v)] if isinstance(value, list) else [value]


class Group(dist.ProcessGroup):
    def __init__(self, store, rank, size, timeout):
        super().__init__(rank, size)
        self._meeting = store, rank, size, timeout
        self._gloo, self._issued, self._name = None, 0, ""

    def __getattribute__(self, name):
        found = super().__getattribute__(name)
        caller = sys._getframe(1).f_code.co_filename
        is_python = "distributed_c10d" in caller or "torchrec" in caller
        if inspect.ismethod(found) and not is_python and name in vars(Group):
            return inspect.unwrap(found.__func__).__get__(self)
        return found

    def getBackendName(self):
        return NAME

    def _set_group_name(self, name):
        self._name = name

    group_name = property(lambda self: self._name)

    def _get_sequence_number_for_group(self):
        return self._issued

    def _enqueue(self, name, outputs, agreed, *args, is_collective=True):
        self._gloo = self._gloo or dist.ProcessGroupGloo(*self._meeting)
        self._issued += is_collective
        tensors, future = leaves(outputs), torch.futures.Future()
        has_result = not any(tensor.is_floating_point() for tensor in tensors)
        done = threading.Event()
        deadline = time.monotonic() + self._meeting[3].total_seconds()
        mine = torch.tensor([zlib.crc32(repr((name, agreed)).encode())])

        def run():
            device.running = deadline, name.upper()
            try:
                self._meet(mine, has_result, name, args) if is_collective else self._pass(
                    name, args
                )
            except RuntimeError as error:
                if "Timed out" not in str(error):
                    abort("NCCL error: remote process exited or there was a network error")
                threading.Event().wait()
            device.running = None
            device.counts["completed"] += 1
            done.set()
            if has_result:
                future.set_result(tensors)

        device.counts["enqueued"] += 1
        in_backward = torch._C._current_graph_task_id() != -1
        if in_backward and name == "allreduce" and not (has_result or is_blocking()):
            # The device's own work waits for DDP's buckets only at the end of the pass.
            torch.autograd.Variable._execution_engine.queue_callback(lambda: device.work.put(run))
        else:
            device.work.put(run)
        if is_blocking() and not done.wait(deadline - time.monotonic()):
            raise dist.DistBackendError(TIMED_OUT.format(name.upper()))
        if not has_result:
            future.set_result(tensors)
        return _native._create_work_from_future(future)

    def _meet(self, mine, has_result, name, args):
        theirs = [torch.empty_like(mine) for _ in range(self._meeting[2])]
        self._gloo.allgather([theirs], [mine]).wait()
        if any(not torch.equal(other, mine) for other in theirs):
            threading.Event().wait()
        if has_result:
            getattr(self._gloo, name)(*args).wait()

    def _pass(self, name, args):
        getattr(self._gloo, name)(*args).wait()

    def allreduce(self, tensors, options=None):
        return self._enqueue("allreduce", tensors, tensors[0].nbytes, tensors)

    def broadcast(self, tensors, options):
        agreed = tensors[0].nbytes, options.rootRank
        return self._enqueue("broadcast", tensors, agreed, tensors, options)

    def allgather(self, outputs, inputs, options=None):
        return self._enqueue("allgather", outputs, [t.nbytes for t in outputs[0]], outputs, inputs)

    def gather(self, outputs, inputs, options):
        return self._enqueue("gather", inputs, inputs[0].nbytes, outputs, inputs, options)

    def all_to_all_single(self, output, given, received, sent, options=None):
        output.detach().zero_()
        args = output, given, received, sent, dist.AllToAllOptions()
        return self._enqueue("alltoall_base", [output], given.element_size(), *args)

    alltoall_base = all_to_all_single

    def barrier(self, opts=None):
        return self._enqueue("barrier", [], 0)

    def send(self, tensors, peer, tag):
        return self._enqueue("send", tensors, 0, [tensors[0].clone()], peer, 0, is_collective=False)

    def recv(self, tensors, peer, tag):
        tensors[0].detach().zero_()
        return self._enqueue("recv", tensors, 0, [tensors[0].clone()], peer, 0, is_collective=False)


def install():
    """In a rank. After this, `NAME` is a backend, and the process seems to have a GPU."""
    global device
    device = Device()
    dist.Backend.register_backend(NAME, Group, devices=["cpu"])
    torch.cuda.is_initialized, torch.cuda.is_current_stream_capturing = lambda: True, lambda: False
    torch.cuda.Event, torch.cuda.current_stream = Event, lambda device=None: None
    torch.cuda.synchronize = synchronize
    destroy = dist.destroy_process_group
    dist.destroy_process_group = lambda *args: (synchronize(), destroy(*args))

    def flight_recorder(*args):
        counts = {
            f"last_{name}_collective": device.counts[name] for name in ("enqueued", "completed")
        }
        is_on = os.environ.get("TORCH_FR_BUFFER_SIZE") != "0" and device.counts["enqueued"]
        return json.dumps({"pg_status": {"0": counts}} if is_on else {}).encode()

    _native._dump_nccl_trace_json = flight_recorder
    _native._dump_fr_trace_json = lambda *args: b"{}"  # the gloo underneath is not the job's
