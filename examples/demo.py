"""`make demo`: three jobs that know nothing of distlog, and the gist of what it says about each."""

import os
import shlex
import socket
import subprocess
import sys
from pathlib import Path

EXAMPLES = shlex.quote(os.path.relpath(Path(__file__).parent))
TORCHRUN = "DISTLOG=1 torchrun --standalone --nproc-per-node"
# With these two, neither torchrun nor gloo looks up the host's name.
LOOPBACK = {"PET_LOCAL_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": socket.if_indextoname(1)}


def ask(question):
    print(f"\n\033[1m{question}\033[0m" if sys.stdout.isatty() else f"\n{question}")


def run(command, lines=slice(None), prefix="", may_fail=False):
    """Of the command's lines that begin with `prefix`, it shows some."""
    print("$", command, flush=True)
    merged = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    words, env = ["env", *shlex.split(command.replace("\\\n", ""))], os.environ | LOOPBACK
    done = subprocess.run(words, env=env, text=True, timeout=600, **merged)
    said = [line for line in done.stdout.splitlines() if line and line.startswith(prefix)]
    if done.returncode and not (may_fail and said):
        sys.exit(done.stdout)
    for line in said[lines]:
        print(line, flush=True)


ask("Which rank killed the job?")
run(f"{TORCHRUN} 3 {EXAMPLES}/mismatch.py", slice(3), prefix="distlog: ", may_fail=True)

ask("Is the sharding plan any good, and what would be better?")
run(f"{TORCHRUN} 2 {EXAMPLES}/dlrm.py", slice(0))
run("distlog doctor dlrm", slice(4), may_fail=True)
run("distlog replan dlrm --observed --save distlog-runs/better.json", slice(-3, None))

ask("Is it learning, and where does the time go?")
run("distlog top dlrm", slice(2, 6))

ask("What does in-training pruning evict, on two nodes under TorchX?")
with socket.create_server(("127.0.0.1", 0)) as probe:
    port = probe.getsockname()[1]
launch = f"torchx run -s local_cwd distlog.ddp -j 2x1 --rdzv_port {port}"
run(f"{launch} \\\n    --script {EXAMPLES}/itep.py -- --cpu-stand-ins", slice(0))
run("distlog evictions itep", slice(3))

ask("Can I share it? (`distlog --help` has the rest.)")
run("distlog report dlrm")
