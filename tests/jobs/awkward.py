"""Things that real scripts do, and that a recorder can break. None knows of distlog.

    torchrun --standalone --nproc-per-node 2 awkward.py CASE

Each case prints a line that begins with RESULT on each rank. That line and the exit code must be
the same with distlog on and off. A docstring says what else the record must hold.
"""

import faulthandler
import gc
import inspect
import logging
import os
import random
import signal
import sys
import tempfile
import threading
import time
import urllib.parse
import warnings

import torch
import torch.distributed as dist

RANK = int(os.environ["RANK"])
log = logging.getLogger("job")


def result(text):
    os.write(1, f"RESULT {RANK} {text}\n".encode())


def train(steps=3):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(steps):
        model(torch.randn(4, 2)).sum().backward()
        optimizer.step()


def alarm():
    """A timeout by SIGALRM interrupts a loop that logs. Every one of them must reach the script."""

    def expire(*_):
        raise TimeoutError

    logging.logMultiprocessing = False  # logging itself swallows errors there
    log.addHandler(logging.NullHandler())
    gc.disable()  # Python drops an error in a finalizer, with distlog or without
    signal.signal(signal.SIGALRM, expire)
    caught = 0
    for _ in range(200):
        try:
            signal.setitimer(signal.ITIMER_REAL, random.uniform(0.001, 0.003))
            deadline = time.monotonic() + 0.1
            while time.monotonic() < deadline:
                log.warning("waiting for %s", "the shard")
        except TimeoutError:
            caught += 1
    result(f"{caught} of 200 timeouts arrived")


def meter_in_a_log_line():
    """Formatting the meter resets it, so it must be formatted once. The record holds "mean 2.0"."""

    class Meter(list):
        def __str__(self):
            values, self[:] = self[:], []
            return f"mean {sum(values) / max(len(values), 1)}"

    with tempfile.TemporaryFile("w+") as file:
        log.addHandler(logging.StreamHandler(file))
        log.warning("%s", Meter([1, 2, 3]))
        file.seek(0)
        result(file.read().strip())


def joins_every_thread():
    """A common way to wait for one's uploads."""
    train()
    threading.Thread(target=time.sleep, args=(0.2,)).start()
    for thread in threading.enumerate():
        if thread is not threading.current_thread():
            thread.join()
    result("joined")


def closes_descriptors():
    """A forked helper closes what it inherited, as daemons do, and writes files of its own."""
    folder = tempfile.mkdtemp(dir=".")
    log.addHandler(logging.NullHandler())
    if (child := os.fork()) == 0:
        log.warning("helper starts")
        os.closerange(3, os.sysconf("SC_OPEN_MAX"))
        files = [open(f"{folder}/{index}", "w") for index in range(600)]  # noqa: SIM115
        log.warning("helper has opened %d files", len(files))
        os._exit(0)
    os.waitpid(child, 0)
    result(f"{sum(file.stat().st_size for file in os.scandir(folder))} stray bytes")


def exit_as_attribute():
    """sys.exit is a builtin, so as a class attribute it binds no self."""

    class Stopper:
        stop = sys.exit

    try:
        Stopper().stop(3)
    except BaseException as error:
        result(repr(error))


def short_lived_writers(count="40"):
    """Each epoch's DataLoader workers print a line, and all those lines are recorded."""
    for index in range(int(count) * (RANK == 0)):
        if (child := os.fork()) == 0:
            print(f"worker {index} opens its shard", flush=True)
            os._exit(0)
        os.waitpid(child, 0)
    result("printed")


def killed_in_a_progress_bar():
    """The record holds "batch 41/100", the last redraw."""
    result("drawn")
    dist.barrier()
    for index in range(42 * (RANK == 1)):
        sys.stderr.write(f"\rbatch {index}/100")
        sys.stderr.flush()
    time.sleep(0 if RANK == 1 else 1)
    os.kill(os.getpid(), signal.SIGKILL)


def garbage_in_threads():
    """Each collection frees a `threading.local`. The job must end, and must always
    find the collector as it has set it."""

    class Client:
        def __init__(self):
            self.state, self.itself = threading.local(), self

        def __del__(self):
            if is_busy:
                Client()

    def prefetch():
        while is_busy:
            wait(3)

    def wait(depth):
        return wait(depth - 1) if depth else time.sleep(0.002)

    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    faulthandler.dump_traceback_later(15, exit=True, file=sys.__stderr__)
    is_busy, surprises, end = True, 0, time.monotonic() + 2
    for _ in range(8):
        threading.Thread(target=prefetch).start()
    Client()
    gc.set_threshold(1, 1 << 30)
    while time.monotonic() < end:
        model(torch.ones(2)).backward()
        optimizer.step()
        optimizer.zero_grad()
        for switch, is_on in ((gc.disable, False), (gc.enable, True)):
            switch()
            time.sleep(0.001)
            surprises += gc.isenabled() != is_on
    is_busy = False
    faulthandler.cancel_dump_traceback_later()
    result(f"ended with {surprises} surprises and the threshold {gc.get_threshold()[0]}")


def inspects_arguments():
    """Scripts ask whether `torch.load` has `weights_only`, and load unsafely if it has not."""
    ddp = torch.nn.parallel.DistributedDataParallel
    asked = (
        "weights_only" in torch.load.__code__.co_varnames,
        "weights_only" in inspect.getfullargspec(torch.load).kwonlyargs,
        "static_graph" in inspect.getfullargspec(ddp.__init__).args,
    )
    result(all(asked))


def mixes_in_a_call():
    """A class whose `__call__` comes after DDP's in the order of bases is still called."""

    class Silenced(torch.nn.Module):
        def __call__(self, x):
            return super().__call__(x) * 0

    class Wrapper(torch.nn.parallel.DistributedDataParallel, Silenced):
        pass

    train()
    result(Wrapper(torch.nn.Linear(2, 1))(torch.ones(2)).abs().item())


def trains_a_scripted_model():
    warnings.simplefilter("ignore", DeprecationWarning)  # torch deprecates TorchScript
    model = torch.nn.parallel.DistributedDataParallel(torch.jit.script(torch.nn.Linear(2, 1)))
    model(torch.ones(2)).backward()
    result(model.module.weight.grad.tolist())


def prints_its_settings():
    """Secrets of the environment, decoded and inside a repr."""
    print(
        {
            "password": urllib.parse.unquote(urllib.parse.urlsplit(os.environ["DB_URL"]).password),
            "token": os.environ["API_TOKEN"],
        }
    )
    result("printed")


def prints_user_text():
    """A formula for a spreadsheet, and controls for a terminal."""
    for line in ("=1+2", "@SUM(A1)", "title \x9b2J\u202e reversed"):
        print(line)
    result("printed")


def floods_then_fails(lines="100000"):
    """Its log takes longer to merge than the exit may take."""
    log.addHandler(logging.NullHandler())
    for index in range(int(lines)):
        log.warning("rank %d read row %d %s", RANK, index, "." * 100)
    result("flooded")
    dist.barrier()
    if RANK == 1:
        raise ValueError("the last row is empty")
    time.sleep(5)


if __name__ == "__main__":
    logging.root.handlers.clear()  # pytest's, in a rank that a test has forked
    if not dist.is_initialized():
        dist.init_process_group("gloo")
    globals()[sys.argv[1]](*sys.argv[2:])
    dist.destroy_process_group()
