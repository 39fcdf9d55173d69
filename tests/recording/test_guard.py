"""An error inside distlog is recorded, reported once and survived."""

import signal

import pytest

from distlog.recording import guard, notices
from distlog.recording.guard import guarded


@pytest.fixture(autouse=True)
def recorded(monkeypatch):
    errors = []
    monkeypatch.setattr(guard, "sink", errors.append)
    monkeypatch.setattr(guard, "_reported", set())
    monkeypatch.setattr(notices, "_said", set())
    return errors


@guarded
def run(action):
    return action()


def test_a_result_is_returned(recorded):
    assert run(lambda: 7) == 7
    assert recorded == []


def test_an_error_is_recorded_and_reported_once(recorded, capfd):
    assert [run(lambda: {}["gone"]) for _ in range(3)] == [None] * 3
    [error] = recorded
    assert error.error == "KeyError: 'gone'" and error.where.endswith(".run")
    assert "in <lambda>" in error.traceback
    assert capfd.readouterr().err.count("KeyError") == 1


def test_a_failure_to_record_the_error_is_survived_too(monkeypatch):
    monkeypatch.setattr(guard, "sink", lambda error: 1 / 0)
    assert run(lambda: {}["gone"]) is None


@pytest.mark.parametrize("kind", [KeyboardInterrupt, SystemExit])
def test_what_ends_a_job_passes(kind, recorded):
    def end():
        raise kind

    with pytest.raises(kind):
        run(end)
    assert recorded == []


def test_what_a_signal_handler_raises_passes(recorded):
    def expire(number, frame):
        raise TimeoutError

    before = signal.signal(signal.SIGUSR1, expire)
    try:
        with pytest.raises(TimeoutError):
            run(lambda: signal.raise_signal(signal.SIGUSR1))
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert recorded == []
