"""A run is safe to share: none of its files holds what the job hid."""

import pytest
from launching import JOBS, messages, torchrun
from run_files import holding

import distlog


@pytest.mark.slow
def test_no_file_of_the_run_holds_a_secret_and_the_job_is_unchanged():
    job = "--tee=3", JOBS / "keeps_secrets.py"
    on, off = torchrun(*job, ranks=1), torchrun(*job, ranks=1, DISTLOG=None)
    assert "RESULT 9 9\n" in on.wait().stdout
    assert sorted(on.stdout.splitlines()) == sorted(off.wait().stdout.splitlines())
    run = distlog.load()
    assert holding(run.path, r"private\d") == []
    assert {
        "connecting with ***",
        "{'lr': 0.1, 'hub': '<redacted>'}",
        "native <redacted>",
        "UserWarning: <redacted> expires",
        "Namespace(eos_token='</s>', api_key='<redacted>')",
        "unfinished <redacted>",
    } <= set(messages(run))
