"""The errors here are worded as torch's allocator, CUDA and cuBLAS word them."""

import pytest
from launching import told
from made_up import MadeUp

from distlog.events.out_of_memory import GpuHoldings, Reading

GIB = 1 << 30
THIS_PROCESS = "Including non-PyTorch memory, this process has 31.00 GiB memory in use. "


def error(processes):
    return (
        "CUDA out of memory. Tried to allocate 2.00 GiB. GPU 3 has a total capacity of 80.00 GiB of"
        f" which 512.00 MiB is free. {processes}Of the allocated memory 29.00 GiB is allocated by"
        " PyTorch, and 1.00 GiB is reserved by PyTorch but unallocated. If reserved but unallocated"
        " memory is large try setting PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True."
    )


def findings_of(message, allocated_gib=()):
    made = MadeUp()
    if allocated_gib:
        readings = [Reading(step, gib * GIB, 31 * GIB) for step, gib in enumerate(allocated_gib)]
        sizes = dict.fromkeys(["weights_bytes", "gradients_bytes", "optimizer_bytes"], GIB)
        made.add(GpuHoldings(**sizes, readings=readings), ranks=[1])
    return made.raises(1, message, type="OutOfMemoryError").load().findings


def test_another_process_that_holds_the_gpu_is_named():
    cause, crash = findings_of(error(f"Process 77 has 48.50 GiB memory in use. {THIS_PROCESS}"))
    assert (cause.code, cause.ranks, crash.code) == ("out_of_memory", [1], "crash")
    assert "CUDA and NCCL 1.0 GiB, other processes 48.5 GiB" in told(cause)
    assert cause.advice.startswith("Other processes")


def test_a_containers_process_that_the_driver_knows_by_another_id_is_no_other_process():
    cause, _ = findings_of(error("Process 4021 has 79.50 GiB memory in use. "))
    assert "CUDA, NCCL and any other processes 49.5 GiB" in told(cause)
    assert "Other processes" not in cause.advice


@pytest.mark.parametrize(
    ("allocated_gib", "has_grown"),
    [
        ([1, 3, 5, 7, 9, 11, 13], True),
        ([1, 3, 3, 3, 13, 13, 13], False),  # one jump
        ([1, 13, 13, 13, 13, 13, 13], False),  # the optimizer's state
        ([1, 9, 13, 9, 13, 9, 14], False),  # batches of uneven size
    ],
)
def test_only_a_steady_rise_is_growth(allocated_gib, has_grown):
    cause, _ = findings_of(error(THIS_PROCESS), allocated_gib)
    assert ("grown by 2.0 GiB a step" in cause.summary, "grown" in cause.summary) == (
        has_grown,
    ) * 2


@pytest.mark.parametrize(
    ("message", "code"),
    [
        ("CUDA error: out of memory", "out_of_memory"),
        (
            "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
            "out_of_memory",
        ),
        ("DefaultCPUAllocator: can't allocate memory: you tried to allocate 8 bytes", "crash"),
        ("the shard cache is out of memory", "crash"),
    ],
)
def test_only_a_gpus_memory_counts(message, code):
    assert findings_of(message)[0].code == code
