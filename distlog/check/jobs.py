"""Starts the check's job under torchrun, with none of the user's DISTLOG_* settings."""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from importlib import resources
from pathlib import Path

import psutil

from distlog.analysis.locate import find_run
from distlog.analysis.record import Record

_TIMEOUT_SECONDS, _GRACE_SECONDS = 150, 45
# Under a scheduler's or a launcher's variables, the job would take itself for a part of theirs.
_NOT_INHERITED = ("DISTLOG", "_DISTLOG", "PET_", "TORCHELASTIC_", "MASTER_")


class CheckFailed(Exception):
    pass


class Job:
    def __init__(
        self, scratch: Path, case: str, backend: str, ranks: int, **variables: str
    ) -> None:
        folder = Path(tempfile.mkdtemp(prefix=f"{backend}-{case}-", dir=scratch))
        script, self._console = folder / "job.py", folder / "console.txt"
        script.write_bytes((resources.files("distlog.check") / "job.py.txt").read_bytes())
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(_NOT_INHERITED)}
        loopback = socket.if_indextoname(1)
        chosen = {"DISTLOG": "1", "DISTLOG_DIR": str(folder / "runs"), "OMP_NUM_THREADS": "1"}
        chosen |= {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback, **variables}
        self.directory = chosen["DISTLOG_DIR"]
        launch = ["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
        with self._console.open("ab") as console:
            self._process = subprocess.Popen(
                [sys.executable, "-m", "torch.distributed.run", *launch, script, case, backend],
                env=inherited | chosen,
                cwd=folder,
                stdin=subprocess.DEVNULL,
                stdout=console,
                stderr=console,
            )

    @property
    def console(self) -> str:
        return self._console.read_text(errors="replace")

    def lines(self, beginning: str) -> list[str]:
        return sorted(line for line in self.console.splitlines() if line.startswith(beginning))

    def end(self, stop_when: Callable[["Job"], object] = lambda job: False) -> int:
        """Waits for its exit code. A job that hangs on purpose is stopped as a user would."""
        deadline, is_stopping = time.monotonic() + _TIMEOUT_SECONDS, False
        try:
            while (code := self._process.poll()) is None:
                if time.monotonic() > deadline:
                    raise CheckFailed(f"the job did not end in time. {self.last_words()}")
                if not is_stopping and stop_when(self):
                    self._process.terminate()
                    deadline, is_stopping = time.monotonic() + _GRACE_SECONDS, True
                time.sleep(0.1)
            return code
        finally:
            self._kill()

    def succeed(self) -> "Job":
        if code := self.end():
            raise CheckFailed(f"the job exited with code {code}. {self.last_words()}")
        return self

    def record(self) -> Record:
        return Record(find_run(self.directory))

    def last_words(self) -> str:
        lines = self.console.strip().splitlines()
        errors = [line for line in lines if "Error" in line and "ChildFailedError" not in line]
        return f"It said: {(errors or lines[-1:] or ['nothing'])[0].strip()[:300]}"

    def _kill(self) -> None:
        if self._process.poll() is None:
            agent = psutil.Process(self._process.pid)
            for process in [*agent.children(recursive=True), agent]:
                with contextlib.suppress(psutil.Error):
                    process.kill()
            self._process.wait()
