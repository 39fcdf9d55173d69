"""A tensor's statistics, as one small tensor on the same device."""

import math
import sys
from typing import Any

from distlog.events.tensors import Statistics

_CPU_CHUNK = 1 << 16  # as float64 it stays in the cache
_DEVICE_CHUNK = 1 << 22  # bounds the temporaries
_LOW_BITS = 32  # float64 cannot hold every int64, so min and max travel in two halves
_SAFE = 1e100


def measure(tensor: Any) -> Any:
    """min, max, mean, std, zeros, NaN, infinities, and the low halves of min and max."""
    torch = sys.modules["torch"]
    flat = tensor.detach().reshape(-1)
    if not flat.numel():
        return torch.full((9,), 0.0, dtype=torch.float64, device=flat.device)
    if not flat.is_floating_point():
        flat = flat.long()
    elif flat.itemsize == 1:  # few operators know float8
        flat = flat.float()
    gated = _of_finite(flat) if flat.is_cpu and flat.is_floating_point() else None
    return _of_any(flat) if gated is None else gated


def _of_finite(flat: Any) -> Any:
    """The usual case on CPU, where a look at the extremes costs no sync. Else None."""
    torch = sys.modules["torch"]
    low, high = map(float, torch.aminmax(flat))
    largest = max(-low, high)
    if not (math.isfinite(low + high) and (largest == 0 or 1 / _SAFE < largest < _SAFE)):
        return None
    count = flat.numel()
    buffer = torch.empty(min(count, _CPU_CHUNK), dtype=torch.float64, device="cpu")
    # Squares are taken about a rough mean, or 1000 +- 0.01 would lose its spread.
    centre, total, squares, nonzero = None, 0.0, 0.0, 0
    for chunk in flat.split(_CPU_CHUNK):
        wide = buffer[: len(chunk)].copy_(chunk)
        nonzero += int(torch.count_nonzero(chunk.bool())) if low <= 0 <= high else len(chunk)
        centre = min(max(float(wide.mean()), low), high) if centre is None else centre
        total += float(wide.sub_(centre).sum())
        squares += float(wide.dot(wide))
    shift = total / count
    mean, std = (centre or 0) + shift, math.sqrt(max(squares / count - shift * shift, 0))
    values = [low, high, mean, std, count - nonzero, 0, 0, 0, 0]
    return torch.tensor(values, dtype=torch.float64, device="cpu")


def _of_any(flat: Any) -> Any:
    """Masks in place of branches, so that nothing is read from the device."""
    torch = sys.modules["torch"]
    chunks = flat.split(_DEVICE_CHUNK)

    def over_chunks(measure_chunk: Any) -> Any:
        return torch.stack([measure_chunk(chunk) for chunk in chunks])

    zeros, nans, infinities = over_chunks(
        lambda chunk: torch.stack([(chunk == 0).sum(), chunk.isnan().sum(), chunk.isinf().sum()])
    ).sum(0)
    finite = (flat.numel() - nans - infinities).clamp(min=1)
    if flat.is_floating_point():
        low = over_chunks(lambda c: c.nan_to_num(math.inf, math.inf, math.inf).amin()).amin()
        high = over_chunks(lambda c: c.nan_to_num(-math.inf, -math.inf, -math.inf).amax()).amax()
        extremes = [low, high, zeros * 0, zeros * 0]
    else:
        low, high = torch.aminmax(flat)
        mask = (1 << _LOW_BITS) - 1
        extremes = [low >> _LOW_BITS, high >> _LOW_BITS, low & mask, high & mask]
    # A power of two, so that scaling rounds nothing and the squares of 1e200 do not overflow.
    largest = torch.maximum(low.double().abs(), high.double().abs()).nan_to_num(1, 1, 1)
    scale = largest.clamp(min=1e-300).log2().floor().clamp(max=1023).exp2()
    mean = over_chunks(lambda c: (c.double() / scale).nan_to_num(0, 0, 0).sum()).sum() / finite
    squares = over_chunks(lambda c: (c.double() / scale - mean).nan_to_num(0, 0, 0).square().sum())
    std = (squares.sum() / finite).sqrt()
    parts = [*extremes[:2], mean * scale, std * scale, zeros, nans, infinities, *extremes[2:]]
    return torch.stack([part.double() for part in parts])


def describe(name: str, tensor: Any) -> Statistics:
    """What is known without reading the tensor. `fill` adds the rest."""
    dtype = str(tensor.dtype).removeprefix("torch.")
    return Statistics(name=name, shape=list(tensor.shape), dtype=dtype)


def fill(statistics: Statistics, measured: list[float]) -> None:
    low, high, mean, std, zeros, nans, infinities, low_rest, high_rest = measured
    statistics.zeros, statistics.nans, statistics.infinities = (
        int(zeros),
        int(nans),
        int(infinities),
    )
    if math.prod(statistics.shape) > nans + infinities:
        statistics.min, statistics.max, statistics.mean, statistics.std = low, high, mean, std
        if "float" not in statistics.dtype:
            statistics.min = (int(low) << _LOW_BITS) + int(low_rest)
            statistics.max = (int(high) << _LOW_BITS) + int(high_rest)
