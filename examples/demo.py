"""`make demo`: the ITEP example as two nodes on loopback, through the TorchX component."""

import os
import socket
import subprocess
import sys
from pathlib import Path

with socket.create_server(("127.0.0.1", 0)) as probe:
    port = probe.getsockname()[1]

# With these two, neither torchrun nor gloo looks up the host's name.
loopback = f"PET_LOCAL_ADDR=127.0.0.1,GLOO_SOCKET_IFNAME={socket.if_indextoname(1)}"
script = os.path.relpath(Path(__file__).with_name("itep.py"))
launch = ["torchx", "run", "-s", "local_cwd", "distlog.ddp", "-j", "2x1", "--name", "demo"]
launch += ["--rdzv_port", str(port), "--env", loopback, "--script", script, "--", "--cpu-stand-ins"]

print("$", *launch, flush=True)
job = subprocess.run(launch, capture_output=True, text=True, timeout=600)
if job.returncode:
    sys.exit(job.stdout + job.stderr)
for command in ("show", "plan", "evictions", "report"):
    print(f"\n$ distlog {command}", flush=True)
    subprocess.run(["distlog", command, "demo"], check=True)
