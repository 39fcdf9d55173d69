"""Numbered events are all there, once, however a rank ends and whatever happens to the disk."""

import gc
import logging
import os
import resource
import shutil
import signal
import sys
import threading
import time
import traceback
from pathlib import Path

import pytest
import torch.distributed as dist
from launching import alarms, cli_json, messages, until

import distlog
from distlog.events.secrets import find_secrets, redact_command
from distlog.store import layout
from distlog.testing import run_ranks

ENDINGS = {
    "sigkill": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "sigstop": lambda: os.kill(os.getpid(), signal.SIGSTOP),
    "os_exit": lambda: os._exit(0),
    "sys_exit": lambda: sys.exit(0),
    "abort": os.abort,
}


def count(numbers, kind="n"):
    for number in numbers:
        distlog.event(kind, number=number)


def numbers(run, rank, kind="n"):
    return [event.data["number"] for event in run.events(kind, rank=rank)]


@pytest.mark.parametrize("ending", ENDINGS)
def test_every_event_outlives_rank_0(ending):
    def job(rank):
        count(range(500))
        dist.barrier()
        if rank == 1:
            sys.exit(1)
        count(range(500, 600))
        ENDINGS[ending]()

    run = run_ranks(job, 2, check=False)
    assert (numbers(run, 0), numbers(run, 1)) == (list(range(600)), list(range(500)))
    assert cli_json("show", run.path)["complete"]


def test_threads_signal_handlers_finalizers_and_forks_all_record():
    def job():
        class Garbage:
            def __init__(self, number):
                self.number, self.cycle = number, self

            def __del__(self):
                count([self.number], "finalized")

        rang = []
        signal.signal(signal.SIGALRM, lambda *_: rang.append(count([0], "rang")))
        signal.setitimer(signal.ITIMER_REAL, 0.001, 0.002)
        threads = [
            threading.Thread(target=count, args=(range(n, 6000, 3), "threaded")) for n in range(3)
        ]
        for thread in threads:
            thread.start()
        for number in range(2000):
            Garbage(number)
            count([number])
            if number % 500 == 0:
                if not (child := os.fork()):
                    gc.disable()
                    count([number], "forked")
                    os._exit(0)
                os.waitpid(child, 0)
        for thread in threads:
            thread.join()
        signal.setitimer(signal.ITIMER_REAL, 0)
        gc.collect()
        count([len(rang)], "rings")

    run = run_ranks(job, 1, max_bytes="8MB")  # small segments, so that they rotate meanwhile
    assert numbers(run, 0) == list(range(2000))
    assert sorted(numbers(run, 0, "threaded")) == list(range(6000))
    assert set(numbers(run, 0, "finalized")) == set(range(2000))
    assert numbers(run, 0, "forked") == [0, 500, 1000, 1500]
    assert numbers(run, 0, "rings") == [len(numbers(run, 0, "rang"))]


@pytest.mark.parametrize("show", [traceback.print_exc, lambda: print(traceback.format_exc())])
def test_a_printed_traceback_is_one_event(show):
    def job():
        print("before")
        try:
            raise ValueError("two\nlines") from KeyError("first")
        except ValueError:
            show()
        print("after")

    *_, printed, after = messages(run_ranks(job, 1))
    assert printed.startswith("Traceback (most recent call last):\n")
    assert (printed.splitlines()[-2:], after) == (["ValueError: two", "lines"], "after")


def test_a_flood_keeps_to_the_budget_and_spares_errors_peers_and_its_last_lines():
    def job(rank):
        count(range(100))
        for number in range(40_000 * rank):
            if number == 20_000:
                logging.getLogger("job").error("in the middle")
            distlog.event("flood", number=number, padding="x" * 100)
        dist.barrier()
        if rank:
            raise ValueError("at the end")

    run = run_ranks(job, 2, check=False, max_bytes="1MB")
    assert sum(segment.size for segment in layout.run_segments(run.path)) < 1_000_000
    assert numbers(run, 0) == numbers(run, 1) == list(range(100))
    kept = numbers(run, 1, "flood")
    assert kept[-100:] == list(range(39_900, 40_000))
    assert "in the middle" in messages(run)
    [crash], incomplete = alarms(run), run.findings[-1]
    assert "at the end" in crash.summary
    assert f"{40_000 - len(kept):,} dropped events of rank 1" in incomplete.summary


def test_a_disk_that_fills_and_is_freed_costs_a_counted_gap(capfd):
    def job():
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))
        count(range(2000))
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        count(range(2000, 2100))

    run = run_ranks(job, 1)
    kept = numbers(run, 0)
    assert kept == [*range(len(kept) - 100), *range(2000, 2100)]
    assert cli_json("show", run.path)["dropped_events"] == 2100 - len(kept)
    console = capfd.readouterr().err
    assert console.count("cannot write") == 1
    assert f"dropped {2100 - len(kept)} events" in console


def test_a_damaged_line_is_reported_and_costs_only_itself():
    path = run_ranks(lambda: count(range(10)), 1).path
    [segment] = layout.run_segments(path, "bulk")
    with open(segment.path, "r+b") as file:
        file.seek(file.read().index(b'"number":4'))
        file.write(b"\0\0\0")
        file.seek(-5, os.SEEK_END)
        file.truncate()
    run = distlog.load(path)
    assert numbers(run, 0) == [0, 1, 2, 3, 5, 6, 7, 8]
    assert "2 damaged lines of rank 0" in alarms(run)[0].summary


def test_recording_goes_on_after_its_directory_is_deleted(capfd):
    def job():
        count(range(10))
        runs = os.environ["DISTLOG_DIR"]
        shutil.move(runs, "doomed")
        shutil.rmtree("doomed")
        until(lambda: all(any(Path(runs).rglob(name)) for name in ("*.progress", "*.bulk-*")))
        count(range(10, 20))
        raise ValueError("afterwards")

    run = run_ranks(job, 1, check=False)
    assert numbers(run, 0) == list(range(10, 20))
    assert [finding.code for finding in alarms(run)] == ["crash", "incomplete"]
    assert capfd.readouterr().err.count("was deleted") == 1


@pytest.mark.parametrize(
    "command",
    [
        ["--hf-token", "hunter2"],
        ["--db_password=hunter2"],
        ["trainer.api_key=hunter2"],
        ["--data", "postgres://me:hunter2@db/clicks"],
        ["--rdzv-conf=timeout=5,token=hunter2"],
        ["-c", 'train --config \'{"secret": "hunter2"}\''],
    ],
)
def test_a_secret_in_a_command_is_found(command):
    assert "hunter2" not in " ".join(redact_command(["train.py", *command]))
    assert "hunter2" in find_secrets({}, command)


def test_what_only_looks_like_a_secret_is_kept():
    command = ["train.py", "--eos-token", "<end-of-text>", "--tokenizer", "bert-base"]
    environment = {"SORT_KEY": "user_id", "TOKENIZERS_PARALLELISM": "false", "SECRET": "/usr/key"}
    assert redact_command(command) == command
    assert find_secrets(environment, command) == []


@pytest.mark.parametrize("leave", [lambda: None, lambda: os._exit(0)], ids=["returns", "os._exit"])
def test_an_event_that_the_watchdog_is_writing_is_not_cut_off_by_the_ranks_end(leave):
    def job():
        recorder, has_begun = distlog.recording.recorder.active(), threading.Event()

        def write_slowly():
            if not has_begun.is_set():
                has_begun.set()
                time.sleep(0.2)  # as when it has lost the GIL
                distlog.event("from the thread")

        recorder.on_tick.append(write_slowly)
        has_begun.wait()
        leave()

    assert len(distlog.testing.run_ranks(job, 1).events("from the thread")) == 1
