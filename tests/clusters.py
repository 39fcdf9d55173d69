"""A real Slurm, and the environment that has the frameworks. Neither sees the host's network."""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from launching import Job

_FRAMEWORKS = Path(sys.prefix, "frameworks")


def skip_without_namespaces():
    if not (shutil.which("ip") and shutil.which("unshare")) or os.geteuid() != 0:
        pytest.skip("a network namespace needs root, iproute2 and unshare")
    if subprocess.run(["unshare", "--net", "--uts", "true"], capture_output=True).returncode:
        pytest.skip("this machine lets no network namespace be made")


def with_frameworks(*arguments, is_cut_off=False, **variables):
    """Runs the Python of `make frameworks`, which compiles what it imports only once."""
    if not (_FRAMEWORKS / ".ready").exists():
        pytest.skip("the frameworks are not installed; `make frameworks` does that")
    command = [_FRAMEWORKS / "bin" / "python", *arguments]
    if is_cut_off:
        skip_without_namespaces()
        up = 'ip link set lo up && ip address add 127.0.0.2/8 dev lo && exec "$@"'
        command = ["unshare", "--net", "sh", "-c", up, "sh", *command]
    offline = {"HF_HUB_OFFLINE": 1, "HOME": Path.cwd(), "PYTHONDONTWRITEBYTECODE": None}
    return Job(*command, **offline, **variables)


class Slurm:
    def __init__(self, pid, home):
        self._enter = ["nsenter", f"--target={pid}", "--net", "--uts"]
        self._conf = f"{home}/slurm.conf"

    def start(self, *command, **variables):
        return Job(*self._enter, *command, SLURM_CONF=self._conf, **variables)

    def ask(self, *command):
        return self.start(*command, DISTLOG=None).wait().stdout.strip()


@contextlib.contextmanager
def slurm():
    skip_without_namespaces()
    if not all(map(shutil.which, ("slurmctld", "slurmd", "srun", "munged"))):
        assert not os.environ.get("CI"), "CI installs Slurm"
        pytest.skip("it needs Debian's slurmctld, slurmd, slurm-client and munge")
    script = Path(__file__).with_name("slurm.sh")
    # Not below pytest's folder: a socket's path has to be short.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home:
        log = Path(home, "log")
        with (
            log.open("wb") as errors,
            subprocess.Popen(
                ["unshare", "--net", "--uts", script, home],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
            ) as process,
        ):
            assert b"ready\n" in process.stdout, log.read_text()
            yield Slurm(process.pid, home)
