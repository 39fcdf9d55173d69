"""What the verdict says is left, for made-up saves of real files."""

import itertools
import os
import shutil
import socket
import threading
import zlib
from pathlib import Path

import pytest
from launching import cli_json
from made_up import MadeUp, at

import distlog
from distlog.analysis.timing import remains
from distlog.events.timing import Checkpoint

_numbers = itertools.count(1)


@pytest.fixture(autouse=True)
def on_the_jobs_host(monkeypatch):
    monkeypatch.setattr(socket, "gethostname", lambda: "host-a")


class Job(MadeUp):
    def saves(self, name, step, holds="weights", rank=0, keys="net", ends=True, **facts):
        number, path = next(_numbers), Path(name).absolute()
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(b"x" * (100 if ends else 10))
        os.utime(path, (number * 10, number * 10))
        if holds == "weights":
            facts["keys_digest"] = zlib.crc32(keys.encode())
        if ends:
            facts |= {"duration_ms": 1, "size_bytes": 100, "modified_ns": path.stat().st_mtime_ns}
            facts["inode"] = path.stat().st_ino if holds else None
        about = {"op": "save", "function": "torch.save", "path": str(path), "is_state": True}
        return self.add(Checkpoint(number=number, holds=holds, **about, **facts), step, [rank])

    def saves_folder(self, step, files=5):
        for name, holds, rank in [
            ("model-00001-of-00002.safetensors", "weights", 0),
            ("model-00002-of-00002.safetensors", "weights", 0),
            ("training_args.bin", "other", 0),
            ("optimizer.pt", "optimizer", 0),
            ("rng_state_1.pth", "other", 1),
        ][:files]:
            self.saves(f"out/checkpoint-{step + 1}/{name}", step, holds, rank, keys=name)
        return self

    def left(self, fails_at=9):
        self.raises(1, "bad sample", fails_at).exits(0, -15, at(fails_at), stopped_by_launcher=True)
        return told_of(self.load())


def told_of(run):
    lines = [line for line in run.findings[0].evidence if line.startswith("Checkpoint: ")]
    return " ".join(lines).replace("Checkpoint: ", "").replace(f"{Path.cwd()}/", "")


@pytest.mark.parametrize("files", [1, 2, 3, 4])
def test_a_folder_that_lacks_a_shard_or_a_usual_file_is_incomplete(files):
    text = Job().saves_folder(4).saves_folder(9, files).left()
    assert text.startswith("the last complete one is out/checkpoint-5, saved after step 4.")
    assert "out/checkpoint-10 is incomplete" in text


def test_a_whole_folder_is_named_and_none_of_its_files():
    text = Job().saves_folder(4).saves_folder(9).left(fails_at=12)
    assert text == (
        "the last complete one is out/checkpoint-10, saved after step 9."
        " Resuming from it loses 2 steps."
    )


def test_the_first_folder_lacks_a_shard_by_the_name_of_the_other():
    assert "no complete one is left" in Job().saves_folder(9, files=1).left()


def test_a_folder_that_accelerate_overwrites_is_named():
    job = Job()
    for step in (4, 9):
        job.saves("state/model.safetensors", step).saves("state/random_states_0.pkl", step, "other")
    assert job.left().startswith("the last complete one is state, saved after step 9.")


@pytest.mark.parametrize("folder", ["out", "20260101"])
def test_in_a_flat_folder_the_weights_are_named(folder):
    job = Job().saves(f"{folder}/model-9.pt", 9).saves(f"{folder}/optimizer-9.pt", 9, "optimizer")
    job.saves(f"{folder}/dump.pt", 9, "other", ends=False)
    assert job.left().startswith(f"the last complete one is {folder}/model-9.pt, saved")


@pytest.mark.parametrize(("keys", "named"), [("net", "a-9.pt,"), ("critic", "a-4.pt and b-4.pt,")])
def test_a_copy_that_was_cut_short_does_no_harm_but_a_second_model_does(keys, named):
    job = Job().saves("a-4.pt", 4).saves("b-4.pt", 4, keys=keys)
    text = job.saves("a-9.pt", 9).saves("b-9.pt", 9, keys=keys, ends=False).left()
    assert text.startswith(f"the last complete one is {named}")
    assert "the save of b-9.pt on rank 0 did not finish" in text


def test_one_ranks_export_is_not_held_to_the_files_of_all_ranks():
    job = Job().saves("part-0.pt", 4).saves("part-1.pt", 4, rank=1).saves("best.pt", 9)
    assert job.left().startswith("the last complete one is best.pt,")


def test_a_job_that_went_on_had_saved_all_that_it_meant_to():
    job = Job().saves("model-4.pt", 4).saves("optimizer-4.pt", 4, "optimizer")
    assert "one is model-9.pt," in job.saves("model-9.pt", 9).left(fails_at=12)


def test_latest_that_was_cut_short_falls_back_on_an_older_file():
    job = Job().saves("best.pt", 2).saves("latest.pt", 4).saves("latest.pt", 9, ends=False)
    assert job.left().startswith("the last complete one is best.pt, saved after step 2.")


def test_weights_whose_optimizer_was_cut_short_are_still_named():
    job = Job().saves("model.pt", 4).saves("optimizer.pt", 4, "optimizer")
    text = job.saves("model.pt", 9).saves("optimizer.pt", 9, "optimizer", ends=False).left()
    assert text.endswith("but the weights were written to model.pt, saved after step 9.")


def test_a_temporary_name_that_is_used_again_does_not_spoil_the_renamed_file():
    job = Job().saves("partial", 4)
    os.rename("partial", "latest.pt")
    text = job.saves("partial", 9, ends=False).left()
    assert text.startswith("the last complete one is latest.pt, saved after step 4.")


def test_a_later_reader_sees_what_was_deleted_or_overwritten_since():
    job = Job().saves_folder(4).saves_folder(9)
    assert "one is out/checkpoint-10," in job.left()
    shutil.rmtree("out/checkpoint-10")
    text = told_of(distlog.load(job.path))
    assert "one is out/checkpoint-5," in text and "after step 9, is no longer there" in text
    Path("out/checkpoint-5/model-00002-of-00002.safetensors").write_text("another job's")
    assert told_of(distlog.load(job.path)).endswith("no complete one is left from this attempt.")


def test_another_machine_says_what_it_cannot_see(monkeypatch):
    job = Job().saves("model-4.pt", 4).saves("model-9.pt", 9, is_gone=True)
    monkeypatch.setattr(socket, "gethostname", lambda: "laptop")
    os.remove("model-9.pt")
    assert "one is model-4.pt," in (text := job.left()) and "cannot be reached" not in text
    os.remove("model-4.pt")
    text = told_of(distlog.load(job.path))
    assert "one is model-4.pt," in text and "it may no longer exist" in text
    assert "model-9.pt, saved after step 9, is no longer there" in text


def test_the_verdict_does_not_wait_for_a_frozen_disk(monkeypatch):
    thawed = threading.Event()
    monkeypatch.setattr(remains.disks, "is_local", lambda path: False)
    monkeypatch.setattr(remains, "stamp_of", lambda path: thawed.wait(600) and None)
    text = Job().saves("model-9.pt", 9).left()
    thawed.set()
    assert "one is model-9.pt," in text and "cannot be reached from this machine" in text


def test_weights_that_no_hook_saw_are_not_called_lost():
    text = Job().saves("optimizer.pt", 9, "optimizer").left()
    assert text == "no save of this attempt was seen to hold the weights."


def test_an_earlier_releases_save_is_not_called_complete_and_still_links():
    job = Job().saves("model.pt", 4, holds=None)
    text = job.left()
    assert text.startswith("the last finished save is model.pt, saved after step 4.")
    assert text.endswith("Whether it holds the weights was not recorded.")
    about = {"function": "torch.load", "path": os.path.abspath("model.pt"), "is_state": True}
    job.restart().add(Checkpoint(number=0, op="load", duration_ms=1, **about))
    assert cli_json("perf", job.load().path)["resumed_from"]["step"] == 4
