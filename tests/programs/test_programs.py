"""distlog's figures equal those that other people's programs print. `make programs` runs these."""

import json
import random
import re
import statistics
from pathlib import Path

import pytest
from launching import alarms, cli_json, python
from tokenizers import Tokenizer, models, pre_tokenizers

import distlog

pytestmark = pytest.mark.slow

HERE = Path(__file__).parent


def train(program, *arguments, **variables):
    """Returns what the program printed on two ranks."""
    launch = ("-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2")
    job = python(*launch, HERE / program, *arguments, DISTLOG_EXIT_SECONDS=60, **variables).wait()
    return job.stdout + job.stderr


def assert_recorded(*, steps, losses, parameters, samples, tokens):
    shown, perf = cli_json("show"), cli_json("perf")
    assert (shown["steps"], shown["parameters"]) == (steps, parameters)
    assert shown["layout"] == {"data": 2, "tensor": 1, "pipeline": 1}
    assert (perf["samples_per_step"], perf["tokens_per_step"]) == (samples, tokens)
    by_rank = [one["points"] for one in cli_json("metrics")["series"] if one["name"] == "loss"]
    means = [statistics.fmean(dict(points)[step] for points in by_rank) for step in range(steps)]
    assert means == pytest.approx(losses, abs=1e-4)
    # A busy machine makes true stragglers and slowdowns.
    assert {finding.code for finding in alarms(distlog.load())} <= {"straggler", "slowdown"}


def write_tokenizer_and_texts():
    special, words = ["<s>", "</s>", "<unk>"], [f"w{number}" for number in range(100)]
    ids = {word: number for number, word in enumerate(special + words)}
    tokenizer = Tokenizer(models.WordLevel(ids, unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.add_special_tokens(special)
    Path("tokenizer").mkdir()
    tokenizer.save("tokenizer/tokenizer.json")
    Path("tokenizer/tokenizer_config.json").write_text('{"bos_token": "<s>", "eos_token": "</s>"}')
    chance = random.Random(0)
    texts = [" ".join(chance.choices(words, k=100)) for _ in range(200)]
    Path("texts").mkdir()
    Path("texts/data.json").write_text("\n".join(json.dumps({"text": text}) for text in texts))


def test_torchtitan_under_fsdp2():
    write_tokenizer_and_texts()
    length = 32
    options = f"""
        --model.name llama3 --model.flavor debugmodel --model.hf_assets_path tokenizer
        --training.dataset c4_test --training.dataset_path texts --training.seq_len {length}
        --training.local_batch_size 2 --training.steps 12 --training.mixed_precision_param float32
        --lr_scheduler.warmup_steps 2 --activation_checkpoint.mode none
        --metrics.log_freq 1 --metrics.disable_color_printing
    """
    printed = train("titan_on_cpu.py", *options.split(), HF_HUB_OFFLINE=1, HF_HOME=Path.cwd())
    losses = dict(re.findall(r"step: +(\d+) +loss: +([\d.]+)", printed))  # both ranks print each
    samples = int(re.search(r"global batch size (\d+)", printed)[1])
    assert len(losses) == 12
    assert_recorded(
        steps=len(losses),
        losses=[float(loss) for loss in losses.values()],
        parameters=int(re.search(r"([\d,]+) total parameters", printed)[1].replace(",", "")),
        samples=samples,
        tokens=samples * length,
    )


def test_deepspeed_under_zero_2():
    printed = train("zero.py", DS_ACCELERATOR="cpu", HOME=Path.cwd())
    assert_recorded(**json.loads(re.search(r"figures (\{.*\})", printed)[1]))
