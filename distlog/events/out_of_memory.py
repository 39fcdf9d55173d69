"""Says what a rank's GPU held when it ran out of memory."""

import re
from typing import ClassVar, NamedTuple

from distlog.events.codec import Payload

# torch's allocators say the first two. The others come from CUDA, cuBLAS and NCCL.
_GPU_IS_FULL = re.compile(
    r"\b(CUDA|HIP|XPU) (error: )?out of memory|would exceed allowed memory"
    r"|(CU|HIP)BLAS_STATUS_ALLOC_FAILED|(Cuda|HIP) failure (2 )?'out of memory'"
)


def says_gpu_is_full(message: str) -> bool:
    return bool(_GPU_IS_FULL.search(message))


class Reading(NamedTuple):
    """These are the allocator's figures just before an update."""

    step: int
    allocated_bytes: int
    peak_bytes: int


class GpuHoldings(Payload, kw_only=True):
    """It counts the tensors of wrapped models and of optimizers, so it may miss other weights."""

    kind: ClassVar[str] = "torch.gpu_holdings"
    weights_bytes: int  # with buffers
    gradients_bytes: int
    optimizer_bytes: int
    readings: list[Reading]  # of the latest sampled steps, oldest first
