"""Starts real jobs for the tests, and reads their runs as a user would."""

import contextlib
import importlib.util
import json
import os
import runpy
import socket
import subprocess
import sys
import tempfile
import textwrap
import time
from pathlib import Path

import psutil
import pytest
from click.testing import CliRunner

import distlog
from distlog.cli import distlog as commands

BIN = Path(sys.executable).parent
JOBS = Path(__file__).parent / "jobs"
EXAMPLES = Path(__file__).parent.parent / "examples"
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "PET_LOCAL_ADDR": "127.0.0.1", "OMP_NUM_THREADS": "1"}
# On a busy host, shipping and the verdict may not fit into the default. No job waits it out.
PATIENT = {"DISTLOG_EXIT_SECONDS": 60}


class Job:
    """A process with distlog on. Pass a variable as None to unset it."""

    def __init__(self, *command, **variables):
        for part in command:
            skip_unless_importable(str(part))
        path = f"{BIN}{os.pathsep}{os.environ['PATH']}"
        given = {**os.environ, **LOOPBACK, "PATH": path, "DISTLOG": "1", **variables}
        self._out, self._err = (Path(tempfile.mkstemp(".txt", dir=".")[1]) for _ in range(2))
        with self._out.open("ab") as out, self._err.open("ab") as err:
            self.process = subprocess.Popen(
                [str(part) for part in command],
                env={name: str(value) for name, value in given.items() if value is not None},
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=err,
            )

    @property
    def stdout(self):
        return self._out.read_text(errors="replace")

    @property
    def stderr(self):
        return self._err.read_text(errors="replace")

    def wait(self, code=0, timeout=180):
        try:
            self.process.wait(timeout)
        except subprocess.TimeoutExpired:
            state = psutil.Process(self.process.pid).as_dict(["status", "cpu_times", "memory_info"])
            pytest.fail(f"no end after {timeout} s: {state}\n{self.stdout}{self.stderr}")
        finally:
            self.kill()
        assert code is None or self.process.returncode == code, self.stdout + self.stderr
        return self

    def kill(self):
        """An agent in its exit barrier ignores SIGTERM."""
        if self.process.poll() is None:
            leader = psutil.Process(self.process.pid)
            leader.suspend()  # or it might record its ranks' deaths, and start new helpers
            for process in [*leader.children(recursive=True), leader]:
                with contextlib.suppress(psutil.Error):
                    process.kill()
            self.process.wait()


def script(source, name="job.py"):
    Path(name).write_text(textwrap.dedent(source))
    return name


def python(*arguments, **variables):
    return Job(sys.executable, *arguments, **variables)


def torchrun(*arguments, ranks=2, **variables):
    shape = ["--standalone", f"--nproc-per-node={ranks}"]
    return Job(BIN / "torchrun", *shape, *arguments, **PATIENT | variables)


def free_port():
    """Leaves the port in TIME_WAIT, so for a minute only a server that names it can get it."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        with socket.create_connection(probe.getsockname()):
            probe.accept()[0].close()
        return probe.getsockname()[1]


def two_nodes(*arguments, rendezvous="static", ranks=1, variables=({}, {})):
    """Two real agents on loopback. Under c10d, either may become node 0."""
    port, jobs = free_port(), []
    for node, own in enumerate(variables):
        meeting = [f"--node-rank={node}", "--master-addr=127.0.0.1", f"--master-port={port}"]
        if rendezvous == "c10d":
            meeting = ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{port}", "--rdzv-id=test"]
            meeting.append(f"--rdzv-conf=is_host={int(node == 0)}")
        shape = ["--nnodes=2", f"--nproc-per-node={ranks}"]
        jobs.append(Job(BIN / "torchrun", *shape, *meeting, *arguments, **PATIENT | own))
    return jobs


def skip_unless_importable(job):
    """TorchRec has no build for the newest torch."""
    if (
        Path(job).parent == JOBS
        and Path(job).is_file()
        and "from torchrec" in Path(job).read_text()
        and not importlib.util.find_spec("torchrec")  # importing it would start CUDA here
    ):
        pytest.skip("TorchRec is not installed")


def forked(job, *arguments, ranks=2, **options):
    """Runs a script on forked ranks, which is much quicker than torchrun."""

    def main():
        sys.argv = [str(job), *map(str, arguments)]
        sys.path.insert(0, str(Path(job).parent))
        runpy.run_path(str(job), run_name="__main__")

    skip_unless_importable(job)
    return distlog.testing.run_ranks(main, ranks, **options)


def told(finding):
    return "\n".join([finding.summary, *finding.evidence])


def until(condition, timeout=90):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.05)
    return result


def has_ended(pid):
    """A container may have no init process to reap an orphan."""
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def cli(*arguments, code=0):
    result = CliRunner().invoke(
        commands, [str(a) for a in arguments], catch_exceptions=False, standalone_mode=False
    )
    assert (result.return_value or 0) == code, result.output
    return result.stdout


def cli_json(*arguments, code=0):
    return json.loads(cli(*arguments, "--json", code=code))


def messages(run, **filters):
    return [event.data["message"] for event in run.events("log", **filters)]


def alarms(run):
    return [finding for finding in run.findings if finding.severity != "note"]


def cause(run):
    """The first alarm, once it is certain that the others name no further rank."""
    first, *effects = alarms(run)
    assert all(set(effect.ranks) <= set(first.ranks) for effect in effects), effects
    return first
