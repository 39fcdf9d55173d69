"""torch's real allocator runs out on a fake GPU of 2 GiB, and the verdict says what held it."""

import fake_gpu
import pytest
import torch
from launching import told
from on_gpus import gpu_case, on_gpus
from torch import nn

MIB = 1 << 20


def empty(mib):
    return torch.empty(mib * MIB, dtype=torch.uint8, device="cuda")


def train(in_step, weights_mib=64, optimizer=torch.optim.Adam, before=lambda: None):
    def job(rank):
        fake_gpu.set_memory_limit(rank, 2048 * MIB)
        before()
        weight = nn.Parameter(torch.empty(weights_mib * MIB // 4, device="cuda"))
        updater = optimizer([weight], lr=0.01)
        for step in range(20):
            weight.grad = weight.grad if step else torch.empty_like(weight)
            in_step(step)
            updater.step()

    return on_gpus(job, 1, backend=None, check=False).alarms


def test_activations_that_are_kept_are_growth_step_by_step():
    cause, crash = gpu_case("out_of_memory", check=False).alarms[:2]
    assert (cause.code, cause.ranks, cause.step, crash.code) == ("out_of_memory", [1], 26, "crash")
    assert "GPU 1" in cause.summary and "64.0 MiB a step" in cause.summary
    assert "in forward (gpu_cases.py" in told(cause) and "keeps from step to step" in cause.advice
    assert crash.summary.endswith("unallocated.") or crash.summary.endswith("in use.")


def test_one_large_batch_is_no_growth_and_the_parts_are_told_apart():
    cause = train(lambda step: empty(1800 if step == 12 else 100))[0]
    assert cause.code == "out_of_memory" and "grown" not in cause.summary
    assert "weights 64.0 MiB, gradients 64.0 MiB, optimizer state 128.0 MiB" in told(cause)
    assert cause.advice.startswith("This step needed more")


def test_a_model_whose_state_does_not_fit_is_told_to_shard():
    cause = train(lambda step: None, weights_mib=500)[0]
    assert "weights 500.0 MiB, gradients 500.0 MiB" in told(cause)
    assert cause.advice.startswith("Shard the model")


def test_a_first_step_that_does_not_fit_is_told_to_shrink():
    assert train(lambda step: [empty(900), empty(900)])[0].advice.startswith("Use a smaller batch")


def test_room_that_is_there_in_pieces_is_called_fragments():
    kept = []

    def fragment():
        blocks = [empty(400) for _ in range(4)]
        for _ in range(4):  # each block's room is split, and a small part of it stays in use
            blocks.pop()
            kept.append([empty(380), empty(20)])
        kept[:] = [small for _, small in kept]

    cause = train(lambda step: empty(600), weights_mib=4, before=fragment)[0]
    assert "fragments 1.5 GiB" in told(cause) and "expandable_segments" in cause.advice


def test_a_job_that_catches_the_error_and_goes_on_gets_no_finding():
    def try_too_much(step):
        with pytest.raises(torch.OutOfMemoryError):
            empty(4000)

    assert train(try_too_much) == []
