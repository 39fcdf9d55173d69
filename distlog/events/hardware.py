"""These events describe a node's GPUs and network ports. All but the first come from outside."""

from typing import ClassVar, NamedTuple

from distlog.events.codec import Payload

# What a device can report. The number of an event is given beside its kind of report.
XID = "xid"  # the driver's code
ECC = "ecc"  # new uncorrectable errors
CORRECTED_ECC = "corrected_ecc"  # new errors that did no harm
ROWS_REMAPPED = "rows_remapped"  # new rows
REMAP_FAILED = "remap_failed"
LOST = "lost"
NVLINK_DOWN = "nvlink_down"  # the link
PORT_DOWN = "port_down"
PORT_ERRORS = "port_errors"  # new counts of the counter that `text` names
ADAPTER_FAILED = "adapter_failed"  # `text` is NCCL's line

# NVML's bits for why a clock is lowered. The others say that it is idle, or was set so.
SLOWED_BY = {
    0x04: "power cap",
    0x08: "hardware slowdown",
    0x20: "heat",
    0x40: "heat",
    0x80: "power brake",
}
INTEGRATION_NAME = "torch.gpus"  # without it, nothing is sampled


class GpusInUse(Payload, kw_only=True):
    """A rank names the GPUs that it works on. The latest such event counts."""

    kind: ClassVar[str] = "torch.gpus"
    uuids: list[str]


class Gpu(Payload, kw_only=True):
    """NVML has found a GPU that a rank works on."""

    kind: ClassVar[str] = "job.gpu"
    uuid: str
    index: int  # as nvidia-smi counts, whatever CUDA_VISIBLE_DEVICES says
    name: str | None = None
    bus_id: str | None = None
    hears_xids: bool = False


class GpuSample(NamedTuple):
    """A figure that the GPU does not give is None."""

    rank: int  # ranks that share a GPU each have its figures
    gpu: int  # its index
    utilization_percent: int | None
    celsius: int | None
    watts: int | None
    clock_mhz: int | None
    used_bytes: int | None  # by all processes
    slowed_by: int | None  # the bits of SLOWED_BY


class GpuSamples(Payload, kw_only=True):
    """Holds all of a node's GPUs at one moment, so that a thinned series keeps each of them."""

    kind: ClassVar[str] = "job.gpu_samples"
    essential: ClassVar[bool] = False
    us: int
    samples: list[GpuSample]


class DeviceReport(Payload, kw_only=True):
    """A GPU or port reported something during this attempt. The reading side judges it."""

    kind: ClassVar[str] = "job.device_report"
    device: str  # a GPU's UUID, or a port such as mlx5_0:1
    what: str
    number: int | None = None
    text: str | None = None
    ranks: list[int] = []  # that use the device
