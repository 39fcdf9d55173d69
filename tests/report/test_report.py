"""`distlog report`: where the file goes, and how large it gets."""

import shutil
from pathlib import Path

import pytest
from browsing import report
from launching import BIN, Job
from made_up import MadeUp

from distlog.events.job import Log


def saying(*messages):
    made = MadeUp(1)
    for message in messages:
        made.add(Log(level="INFO", message=message, source="stdout"))
    return made.load().path


def test_it_goes_into_the_run_unless_told_otherwise():
    Path("runs").mkdir()
    run = saying("hello from everyone").rename("runs/newest").absolute()
    assert report() == run / "report.html"
    assert report("-o", "new/folder/r.html") == Path.cwd() / "new/folder/r.html"
    assert report("--output", "new") == Path.cwd() / "new/report.html"
    assert "hello from everyone" in Path("new/report.html").read_text()


def test_it_goes_into_the_working_directory_from_the_cache_or_a_run_that_cannot_be_written():
    run = saying("hello")
    cached = shutil.copytree(run, "cache/distlog/copy")
    (run / "report.html").mkdir()  # root ignores permissions
    for source in (run, cached):
        assert report(source) == Path.cwd() / "report.html"
        Path("report.html").unlink()


@pytest.mark.slow
@pytest.mark.parametrize("flag, cause", [("-o", "cannot write"), ("--against", "is neither")])
def test_a_bad_argument_is_one_line(flag, cause):
    Path("file").touch()
    job = Job(BIN / "distlog", "report", saying("hi"), flag, "file/below", DISTLOG=None).wait(2)
    assert cause in job.stderr and job.stderr.count("\n") == 1


def test_long_lines_of_markup_cannot_swell_the_file():
    run = saying(*(f"{number} {'<' * 20_000} end" for number in range(400)))
    page = report(run).read_text()
    assert len(page) < 7_000_000
    assert "of the log&#39;s 400 lines are left out" in page and "The middle of" in page
    assert '"0 \\u003c' in page and '"399 \\u003c' in page
