"""`make bench`, or `python -m benchmarks NAME...`: each target beside its peer, as ratios."""

import os
import platform
import subprocess
import sys
import tempfile

from benchmarks.measuring import ROOT

ON_FAKE_GPUS = [ROOT / "tests/fake_gpu/run", *2 * [ROOT / ".venv-gpu/bin/python"]]
ALL = (
    "events",
    "collectives",
    "steps",
    "tiny_steps",
    "sharded_steps",
    "plans",
    "advice",
    "tensors",
    "job",
    "merging",
    "writers",
    "shipping",
    "scale",
    "reading",
    "mesh",
    "gathering",
    "reporting",
    "querying",
)

NAMES = (*ALL, "real_gpu")  # that one runs only when it is named

if unknown := set(sys.argv[1:]) - set(NAMES):
    sys.exit(f"no benchmark named {', '.join(unknown)}; there are {', '.join(NAMES)}")
print(f"Python {platform.python_version()}, {os.cpu_count()} cores, load {os.getloadavg()[0]:.1f}")
failed = False
for name in sys.argv[1:] or ALL:
    # A process and a folder for each, since distlog cannot be turned off again.
    with tempfile.TemporaryDirectory(prefix="distlog-bench-") as folder:
        env = {name: text for name, text in os.environ.items() if "DISTLOG" not in name}
        env |= {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"}
        env |= {
            "GLOO_SOCKET_IFNAME": "lo",
            "PET_LOCAL_ADDR": "127.0.0.1",
            "PYTHONWARNINGS": "ignore",
            "TORCH_CPP_LOG_LEVEL": "ERROR",
        }
        python = ON_FAKE_GPUS if name == "sharded_steps" else [sys.executable]
        command = [*python, "-m", f"benchmarks.{name}"]
        failed |= bool(subprocess.run(command, cwd=folder, env=env).returncode)
sys.exit(failed)
