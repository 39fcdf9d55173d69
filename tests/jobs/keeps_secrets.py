"""A job that knows nothing of distlog, and hides or prints made-up secrets in every way."""

import argparse
import logging
import os
import subprocess
import sys
import time
import warnings

import torch.distributed as dist


def private(number):
    return f"private{number}"


def mask(record):
    record.msg, record.args = record.getMessage().replace(private(1), "***"), ()
    return True


# torchrun's --tee would put its prefix inside a line that it finds half written.
sys.stdout.reconfigure(line_buffering=True, write_through=False)
dist.init_process_group("gloo")
handler, log = logging.StreamHandler(), logging.getLogger("job")
handler.setLevel(logging.INFO)
handler.addFilter(mask)
log.addHandler(handler)
log.setLevel(logging.DEBUG)
log.warning("connecting with %s", private(1))
log.debug("sample: %s", private(2))
log.info("connected", extra={"password": private(3)})
try:
    raise ConnectionError(f"503 for https://bucket.invalid/x?X-Amz-Signature={private(4)}")
except ConnectionError:
    time.sleep(2)  # for the watchdog to see it

reader, writer = os.pipe()
if not (child := os.fork()):
    os.dup2(writer, 1)
    print(private(5), flush=True)
    os._exit(0)
os.waitpid(child, 0)
helper = "print('private' + '6'); import distlog; distlog.event('helped')"
answer = subprocess.run([sys.executable, "-c", helper], stdout=subprocess.PIPE, check=True).stdout

os.environ["HUB_TOKEN"] = private(7)
print({"lr": 0.1, "hub": os.environ["HUB_TOKEN"]})
subprocess.run(["sh", "-c", "echo native $HUB_TOKEN"], check=True)
warnings.warn(f"{os.environ.pop('HUB_TOKEN')} expires", stacklevel=1)
print(argparse.Namespace(eos_token="</s>", api_key=private(8)))
os.write(1, f"RESULT {len(os.read(reader, 99))} {len(answer)}\n".encode())
print("unfinished", private(7), end="")
dist.destroy_process_group()
