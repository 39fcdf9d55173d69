"""`distlog check` on this machine, which has no GPU for the tests."""

from pathlib import Path

import pytest
from cores import EXTENSION
from launching import cli, cli_json

from distlog.check import jobs, trials


@pytest.mark.slow
def test_every_check_passes_or_is_skipped_and_nothing_is_left(monkeypatch):
    monkeypatch.setenv("DISTLOG_DISABLE", "*")  # the user's settings are not the check's
    checks = cli_json("check")["checks"]
    assert checks[0]["detail"].endswith(f"the hot core ran in {'C' if EXTENSION else 'Python'}")
    outcomes = {check["name"]: check["outcome"] for check in checks}
    on_gloo = ["healthy", "crash", "hang", "mismatch", "gather"]
    assert outcomes == {
        **dict.fromkeys([*on_gloo, "disk"], "passed"),
        **{f"{name} on NCCL": "skipped" for name in on_gloo},
    }
    assert list(Path().iterdir()) == []


@pytest.mark.slow
def test_a_slow_first_step_is_not_taken_for_the_planted_hang(monkeypatch, tmp_path):
    script = (Path(jobs.__file__).parent / "job.py.txt").read_text()
    line = "        loss.backward()\n"
    assert line in script
    until_it_is_told = """\
        while (RANK, step) == (0, 0) and "at step 0" not in open("console.txt").read():
            time.sleep(0.1)
"""
    Path("job.py.txt").write_text(script.replace(line, until_it_is_told + line))
    monkeypatch.setattr(jobs.resources, "files", lambda package: tmp_path)
    said = trials._hang(trials._Machine(tmp_path, "gloo", 2))
    assert said == "hang names rank 1 and `wait_for_data`"


def test_a_directory_that_cannot_be_written_fails_the_check(monkeypatch):
    Path("file").touch()
    monkeypatch.setenv("DISTLOG_DIR", "file/runs")
    monkeypatch.setattr(trials, "_TRIALS", {})
    monkeypatch.setattr(trials, "_count_gpus", lambda: 0)
    assert "cannot write to" in cli("check", code=1)
