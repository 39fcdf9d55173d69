"""A summary of 4096 x 512 floats on CPU."""

import torch

from benchmarks.measuring import interleaved, report, seconds
from distlog.integrations.torch.tensors.statistics import describe, measure

tensor = torch.randn(4096, 512)


def ours():
    measure([describe("", tensor)], [tensor], lambda: None)


def separately():
    reductions = tensor.min(), tensor.max(), tensor.mean(), tensor.std(), (tensor == 0).sum()
    return reductions, tensor.isnan().sum(), tensor.isinf().sum()


times = interleaved({"ours": lambda: seconds(ours), "theirs": lambda: seconds(separately)}, 31)
detail = f"{times['ours'] * 1000:.1f} ms"
report(
    "tensor summary / separate reductions",
    times["ours"] / times["theirs"],
    at_most=1 / 3,
    detail=detail,
)
