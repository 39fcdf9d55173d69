"""What a saved object holds."""

import argparse
import dataclasses

import pytest
import torch
from torch import nn

from distlog.integrations.torch.saved_contents import contents_of

NET = nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 1))
PLAIN = dict(NET.state_dict())
ADAM = torch.optim.Adam(NET.parameters())
TENSOR = torch.ones(2)


@dataclasses.dataclass
class State:
    step: int
    net: object


@pytest.mark.parametrize(
    ("name", "saved", "holds"),
    [
        ("a.pt", NET, "weights"),
        ("a.pt", NET.state_dict(), "weights"),
        ("a.safetensors", PLAIN, "weights"),
        ("a.pt", list(NET.parameters()), "weights"),
        ("a.pt", {"optimizer": ADAM.state_dict(), "model": {"w": TENSOR}}, "weights"),
        ("a.pt", State(3, PLAIN), "weights"),
        ("model-00002-of-00002.safetensors", {"norm.scale": TENSOR}, "weights"),
        ("ckpt-3.pt", {"w": TENSOR, "step": 3}, "weights"),
        ("model_and_optimizer.pt", {"model": PLAIN, "opt": ADAM.state_dict()}, "weights"),
        ("a.pt", ADAM.state_dict(), "optimizer"),
        ("a.pt", {"optimizer_state_dict": ADAM.state_dict()}, "optimizer"),
        ("a.pt", {"state": PLAIN, "param_groups": []}, "optimizer"),
        ("training_args.bin", argparse.Namespace(lr=0.1, model="gpt"), "other"),
        ("rng_state_0.pth", {"cpu": torch.get_rng_state()}, "other"),
        ("ckpt.pt", {"rng": torch.get_rng_state(), "loss.weight": 0.5}, "other"),
        ("grads-9.pt", PLAIN, "other"),
        ("debug.pt", {"gradients": PLAIN}, "other"),
        ("model_outputs.safetensors", {"logits": TENSOR}, "other"),
        ("class_weights.pt", TENSOR, "other"),
        ("tokenised.pt", [{"input_ids": TENSOR}] * 1000, "other"),
    ],
)
def test_weights_are_told_from_all_else(name, saved, holds):
    assert contents_of(saved, f"/checkpoints/{name}").holds == holds


def test_copies_of_the_weights_have_one_digest_and_another_model_has_another():
    wider = nn.Sequential(nn.Linear(2, 4), nn.Linear(4, 1))
    best, last, other = (
        contents_of(saved, "/a.pt").keys_digest
        for saved in (NET.state_dict(), {"model": PLAIN, "step": 3}, wider.state_dict())
    )
    assert best == last != other


def test_none_of_the_jobs_code_runs():
    class Touchy(dict):
        def __getattribute__(self, name):
            raise AssertionError(name)

    assert contents_of([Touchy(PLAIN)], "/a.pt").holds == "weights"
