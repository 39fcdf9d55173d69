"""Saves and loads, what a failed run has left, and the run that a resumed one came from."""

import io
import os
import shutil
import signal
from pathlib import Path

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from ddp_job import BATCH, DDP, Net, batches, samples, train
from launching import cli, cli_json, told
from torch.utils.data import DataLoader

from distlog.analysis.findings.finding import verdict
from distlog.testing import run_ranks


def saving(save, fails_after=12, every=5):
    def job(rank):
        model = DDP(Net())

        def after_step(step):
            if step % every == every - 1:
                save(model, step, rank)
            if (rank, step) == (1, fails_after):
                raise ValueError("bad sample")

        train(model, after_step=after_step)

    return job


def left(run):
    return " ".join(verdict(run.findings).split()).partition("Checkpoint: ")[2]


def by_rank_0(model, step, rank):
    if rank == 0:
        torch.save({"model": model.state_dict(), "step": step}, f"model-{step}.pt")
        torch.save({"step": step, "scores": torch.ones(3)}, "scores.pt")
    torch.save(model.state_dict(), io.BytesIO())


def renamed(model, step, rank):
    if rank == 0:
        with open("partial", "wb") as file:
            torch.save(model.state_dict(), file)
        os.replace("partial", "model-9.pt")


def distributed(model, step, rank):
    dcp.save(model.state_dict(), checkpoint_id=f"model-{step}.pt")


def in_the_background(model, step, rank):
    dcp.async_save(model.state_dict(), checkpoint_id=f"model-{step}.pt").result()


@pytest.mark.every_torch
@pytest.mark.parametrize("save", [by_rank_0, renamed, distributed, in_the_background])
def test_a_failed_runs_verdict_names_the_last_checkpoint_and_the_steps_lost(save):
    run = run_ranks(saving(save), 2, check=False)
    path = Path("model-9.pt").absolute()
    assert left(run).startswith(
        f"the last complete one is {path}, saved after step 9. Resuming from it loses 3"
    )
    [row] = run.sql("FROM checkpoints WHERE step = 9 AND rank = 0 AND is_state")
    files = list(path.glob("*.distcp")) or [path]
    assert row["size_bytes"] == sum(file.stat().st_size for file in files)
    assert row["duration_ms"] > 0 and "model-9.pt" in cli("perf", run.path)


class Dies:
    def __reduce__(self):
        os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        (
            "model-{step}-{rank}.pt",
            "model-4-1.pt, saved after step 4. Resuming from it loses 5 steps.",
        ),
        ("model-{rank}.pt", "no complete one is left"),
    ],
)
def test_a_save_that_was_cut_short_is_no_checkpoint_and_spoils_what_it_overwrote(name, words):
    def save(model, step, rank):
        last = Dies() if (rank, step) == (1, 9) else None
        torch.save([model.state_dict(), last], name.format(step=step, rank=rank))

    text = left(run_ranks(saving(save), 2, check=False))
    assert "on rank 1 did not finish" in text
    assert words in text or words.replace("4-1", "4-0") in text


def test_a_rank_that_died_before_its_own_part_leaves_that_checkpoint_incomplete():
    def save(model, step, rank):
        if (rank, step) == (1, 9):
            raise OSError("no room")
        torch.save(model.state_dict(), f"model-{step}-{rank}.pt")

    assert "saved after step 4" in left(run_ranks(saving(save), 2, check=False))


def as_trainer_does(model, step, rank, folder="checkpoint-{}", dies_at=None):
    if rank == 0:
        (folder := Path(folder.format(step + 1))).mkdir()
        torch.save({"lr": 1e-3}, folder / "training_args.bin")
        if step == dies_at:
            os.kill(os.getpid(), signal.SIGKILL)
        safetensors.torch.save_file(model.module.state_dict(), folder / "model.safetensors")
        torch.save(torch.optim.Adam(model.parameters()).state_dict(), folder / "optimizer.pt")


def test_a_folder_with_arguments_and_no_weights_is_no_checkpoint():
    text = left(run_ranks(saving(lambda *args: as_trainer_does(*args, dies_at=9)), 2, check=False))
    whole, half = Path("checkpoint-5").absolute(), Path("checkpoint-10").absolute()
    assert text.startswith(
        f"the last complete one is {whole}, saved after step 4. Resuming from it loses 5"
    )
    assert f"no weights were seen to be saved with {half}." in text


def test_a_deleted_checkpoint_is_not_the_file_that_gets_its_inode():
    def save(model, step, rank):
        if rank == 0:
            torch.save(model.state_dict(), "model.pt")
            os.rename("model.pt", "notes.txt")  # which is sure to have the same inode
            Path("notes.txt").write_text("uploaded")

    run = run_ranks(saving(save), 2, check=False)
    assert "model.pt, saved after step 9, is no longer there" in left(run)
    assert "notes.txt" not in left(run) and "last complete" not in left(run)
    assert [one["is_gone"] for one in cli_json("perf", run.path)["checkpoints"]] == [True, True]


@pytest.mark.parametrize("write", ["files", "distributed"])
def test_a_renamed_folder_is_followed_and_links_the_run_that_resumes_from_it(write):
    def save(model, step, rank):
        if write == "files":
            as_trainer_does(model, step, rank, folder="unfinished")
        else:
            dcp.save(model.module.state_dict(), checkpoint_id="unfinished")
        if rank == 0:
            os.rename("unfinished", f"checkpoint-{step + 1}")
            shutil.rmtree(f"checkpoint-{step - 4}", ignore_errors=True)

    def resume():
        if write == "files":
            safetensors.torch.load_model(Net(), "checkpoint-10/model.safetensors")
        else:
            dcp.load(Net().state_dict(), checkpoint_id="checkpoint-10")
        train(data=batches(3))

    first = run_ranks(saving(save), 2, check=False)
    assert left(first).startswith(f"the last complete one is {Path('checkpoint-10').absolute()},")
    assert "no longer there" not in left(first)
    origin = cli_json("perf", run_ranks(resume, 2).path)["resumed_from"]
    assert (origin["run"], origin["step"]) == (first.path.name, 9)


def test_a_rank_does_not_come_back_to_a_network_disk_after_its_save():
    def job():
        from distlog.store import disks

        disks.is_local = lambda path: False
        model, touched, stat = Net(), [], os.stat

        def after_step(step):
            if step == 4:
                torch.save(model.state_dict(), "partial")
                os.rename("partial", "model.pt")
                os.stat = lambda path, **how: touched.append(str(path)) or stat(path, **how)
            if step == 7:
                raise ValueError(f"touched {[path for path in touched if 'partial' in path]}")

        train(model, after_step=after_step)

    run = run_ranks(job, 1, check=False)
    assert "touched []" in run.findings[0].summary
    assert left(run).startswith(f"the last complete one is {Path('model.pt').absolute()},")


def test_a_data_set_among_the_checkpoints_is_not_resumed_from_and_not_left_behind():
    def job():
        os.mkdir("checkpoints")
        torch.save({"input_ids": torch.ones(9, 4)}, "checkpoints/tokenised.pt")
        torch.load("checkpoints/tokenised.pt")
        raise ValueError("bad sample")

    run = run_ranks(job, 1, check=False)
    assert left(run) == "" and cli_json("perf", run.path)["resumed_from"] is None


def test_a_resumed_run_links_to_the_save_even_if_the_file_has_moved():
    first = run_ranks(saving(by_rank_0, None), 2)
    run_ranks(saving(lambda model, step, rank: torch.save(model.state_dict(), f"o{rank}"), None), 2)
    os.rename("model-14.pt", "best.pt")

    def resume():
        model = DDP(Net())
        model.load_state_dict(torch.load("best.pt")["model"])
        train(model, batches(5))

    resumed = run_ranks(resume, 2)
    origin = cli_json("perf", resumed.path)["resumed_from"]
    assert (origin["run"], origin["step"]) == (first.path.name, 14)


def test_files_of_samples_are_data_and_no_checkpoints():
    class Files:
        def __len__(self):
            return 150

        def __getitem__(self, index):
            return torch.load("batch.pt")

    def job():
        torch.save(samples(BATCH, 0), "batch.pt")
        train(data=DataLoader(Files(), batch_size=None))
        train(data=(torch.load("batch.pt") for _ in range(150)))

    run = run_ranks(job, 1)
    [counts] = run.sql("SELECT count(*) AS seen, count_if(is_state) AS kept FROM checkpoints")
    assert counts == {"seen": 100, "kept": 0} and len(run.events("job.limit")) == 1
    assert cli_json("perf", run.path)["resumed_from"] is None


def test_a_load_that_fails_says_that_the_world_size_and_the_plan_have_changed():
    pytest.importorskip("torchrec")
    from small_model import FEATURES, Model, by_hand, placed
    from small_model import train as train_tables

    def sharded(**owners):
        model = Model()
        choices = {name: by_hand.table_wise(owners.get(name, 0)) for name in FEATURES}
        return train_tables(model, placed(model, **choices))

    def save(rank):
        torch.save(sharded(b=1).state_dict(), f"tables-{rank}.pt")

    def load(rank):
        state = torch.load(f"tables-{rank}.pt", weights_only=False)
        model = Model()
        plan = placed(model, **{name: by_hand.table_wise(0) for name in FEATURES})
        DistributedModelParallel(model, device=torch.device("cpu"), plan=plan).load_state_dict(
            state
        )

    from torchrec.distributed import DistributedModelParallel

    first = run_ranks(save, 2)
    text = told(run_ranks(load, 2, check=False).findings[0])
    assert f"which {first.path.name} saved after step 2" in text
    assert "since that save, the sharding plan differs for b." in text
    assert "the world size was 2 and is now 1" in told(run_ranks(load, 1, check=False).findings[0])


def test_a_crash_after_a_load_that_worked_is_not_put_down_to_the_load():
    first = run_ranks(saving(by_rank_0, None), 2)

    def resume():
        Net().load_state_dict({k[7:]: v for k, v in torch.load("model-19.pt")["model"].items()})
        dist.barrier()
        raise ValueError("no such dataset")

    text = told(run_ranks(resume, 1, check=False).findings[0])
    assert "failed to load" not in text and f"which {first.path.name} saved" in text
