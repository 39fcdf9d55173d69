"""The knobs of the fake GPUs, for a process that was started through `run`.

`device` is CUDA's index in this process, or a torch.device. Where it may be left out, it is torch's
current device."""

import collections
import ctypes
from ctypes import c_double, c_uint64, c_void_p

# CUDA's sticky errors.
ECC_UNCORRECTABLE, NVLINK_UNCORRECTABLE = 214, 220
ILLEGAL_ADDRESS, DEVICE_ASSERT, LAUNCH_FAILURE = 700, 710, 719
# NVML's reasons for lower clocks.
POWER_CAP, HARDWARE_SLOWDOWN, POWER_BRAKE = 0x4, 0x8, 0x80
SOFTWARE_THERMAL, HARDWARE_THERMAL = 0x20, 0x40

_library = ctypes.CDLL(None)
if not hasattr(_library, "fake_gpu_busy"):
    raise ImportError("the fake GPUs are not loaded: start this process through tests/fake_gpu/run")
_library.fake_gpu_counts.restype = ctypes.c_char_p


def _devices():
    return range(_library.fake_gpu_device_count())


def _index(device):
    index = getattr(device, "index", device)
    if index is None:
        import torch

        return torch.cuda.current_device()
    if index not in _devices():
        raise ValueError(f"no such device: {device!r}")
    return index


def _launch(function, device, *arguments):
    import torch

    index = _index(device)
    error = function(index, c_void_p(torch.cuda.current_stream(index).cuda_stream), *arguments)
    torch.cuda.check_error(error)


# This process


def busy(seconds, device=None, kernels=1):
    """Launches kernels on the current stream that take this long together. The host goes on, unless
    1,024 wait."""
    _launch(_library.fake_gpu_busy, device, c_double(seconds), kernels)


def hang(device=None):
    """Launches a kernel on the current stream that never ends. Once it starts, all of the device's
    streams stop."""
    _launch(_library.fake_gpu_hang, device)


def fail(device=None, error=ECC_UNCORRECTABLE):
    """Stops the device at once. Every later CUDA call of this process on it returns the error."""
    _library.fake_gpu_fail(_index(device), error)


def set_kernel_seconds(seconds):
    """Sets the time of each of torch's own kernels and copies that is launched from now on."""
    _library.fake_gpu_set_kernel_seconds(c_double(seconds))


def set_collective_seconds(seconds):
    """Sets the time of each collective that is issued from now on, counted from the arrival of its
    last member."""
    _library.fake_gpu_set_collective_seconds(c_double(seconds))


def contexts():
    """The devices on which this process has a context."""
    return [index for index in _devices() if _library.fake_gpu_has_context(index)]


def counts(device=None):
    """A Counter of this process's calls on one device, or on all of them. The README lists its
    keys."""
    found = collections.Counter()
    for index in _devices() if device is None else [_index(device)]:
        for line in _library.fake_gpu_counts(index).decode().splitlines():
            name, value = line.split()
            found[name] += int(value)
    return found


# The machine, which all of the job's processes and NVML see


def set_memory_limit(device, size_bytes):
    """Sets the device's memory. torch reads the total once, so call this before the first use of
    CUDA."""
    _library.fake_gpu_set_memory_limit(_index(device), c_uint64(size_bytes))


def throttle(device, slowdown=2.0, reasons=HARDWARE_SLOWDOWN | HARDWARE_THERMAL, celsius=90):
    """Lowers the clock, so that kernels take `slowdown` times as long. `throttle(device, 1, 0, 0)`
    ends it."""
    _library.fake_gpu_throttle(_index(device), c_double(slowdown), c_uint64(reasons), celsius)


def raise_xid(device, xid):
    """Sends an Xid to NVML's event sets. After 79, "fallen off the bus", NVML answers that the GPU
    is lost."""
    _library.fake_gpu_raise_xid(_index(device), xid)


def add_ecc_errors(device, corrected=0, uncorrected=0):
    _library.fake_gpu_add_ecc_errors(_index(device), corrected, uncorrected)


def remap_rows(device, rows=1, failed=False):
    _library.fake_gpu_remap_rows(_index(device), rows, failed)


def set_nvlink(device, link, up):
    if _library.fake_gpu_set_nvlink(_index(device), link, up):
        raise ValueError(f"no such link: {link}")
