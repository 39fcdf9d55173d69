"""A bad setting gets one warning, and the job goes on."""

import pytest
from launching import messages, python, script, torchrun

import distlog
from distlog import settings


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        ("max_bytes", "500MB", 500_000_000),
        ("max_bytes", "1.5 GiB", 3 << 29),
        ("max_bytes", "1e9", 10**9),
        ("level", "warn", 30),
        ("level", "15", 15),
        ("stall_seconds", "2m", 120),
        ("exit_seconds", "0.5", 0.5),
        ("console", "MERGED", "merged"),
        ("port", " ", 0),
    ],
)
def test_a_value_is_read(name, text, value, monkeypatch):
    monkeypatch.setenv(f"DISTLOG_{name.upper()}", text)
    chosen, problems = settings.read()
    assert (getattr(chosen, name), problems) == (value, [])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("max_bytes", "lots"),
        ("max_bytes", "12"),
        ("max_bytes", "1.2.3G"),
        ("level", "loud"),
        ("stall_seconds", "-1"),
        ("exit_seconds", "nan"),
        ("console", "fancy"),
        ("port", "70000"),
    ],
)
def test_a_bad_value_is_named_and_the_default_is_used(name, text, monkeypatch):
    monkeypatch.setenv(f"DISTLOG_{name.upper()}", text)
    chosen, [problem] = settings.read()
    assert getattr(chosen, name) == getattr(settings.Settings(), name)
    assert problem.startswith(f"DISTLOG_{name.upper()}={text!r} is ignored")


def test_a_job_of_several_ranks_warns_once_for_each_problem():
    job = torchrun(script("print('ran')"), DISTLOG_LEVL="info", DISTLOG_PORT="http").wait()
    assert job.stderr.count("DISTLOG_LEVL") == job.stderr.count("DISTLOG_PORT") == 1
    assert "did you mean DISTLOG_LEVEL?" in job.stderr
    assert messages(distlog.load()) == ["ran"]


def test_init_warns_once_about_an_unknown_argument():
    code = "import distlog; distlog.init(colour=1); distlog.init(colour=1)"
    assert python("-c", code, DISTLOG=None).wait().stderr.count("DISTLOG_COLOUR") == 1


def test_a_switch_that_is_neither_on_nor_off_warns_once():
    code = "import subprocess, sys; subprocess.run([sys.executable, '-c', ''])"
    assert python("-c", code, DISTLOG="maybe").wait().stderr.count("stays off") == 1


def test_a_url_is_no_directory(monkeypatch, tmp_path):
    monkeypatch.setenv("DISTLOG_DIR", "s3://bucket/runs")
    chosen, [problem] = settings.read()
    assert "DISTLOG_UPLOAD" in problem
    assert chosen.dir == str(tmp_path / "distlog-runs")


@pytest.mark.parametrize("quote", ["'", '"'])
def test_quotes_from_an_env_file_are_not_part_of_a_value(quote):
    plain = {
        "DISTLOG": "1",
        "DISTLOG_DIR": "my runs",
        "DISTLOG_UPLOAD": "copy",
        "DISTLOG_LEVEL": "info",
    }
    quoted = {name: f"{quote}{value}{quote}\r" for name, value in plain.items()}
    job = script("import distlog; distlog.event('hello')")
    assert "ignored" not in python(job, **quoted).wait().stderr
    assert distlog.load("my runs").events("hello") and distlog.load("copy").events("hello")
    assert python(job, DISTLOG=f"{quote}0{quote}").wait().stderr == ""


def test_a_misspelt_exporter_is_named_before_the_job_begins():
    job = script("import os, distlog; distlog.event('hello'); os._exit(0)")
    stderr = python(job, DISTLOG_EXPORT="parquet,perfeto").wait().stderr
    assert "'perfeto', which is not one of" in stderr and "did you mean perfetto?" in stderr
