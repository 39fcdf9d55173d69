"""Tensors' statistics: the device measures each piece, and the host puts the pieces together."""

import math
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from distlog.events.tensors import Statistics
from distlog.integrations.torch import readback
from distlog.integrations.torch.tensors import pieces

_LEAST_SCALE = 1e-300  # zeros need a scale too
_EXPONENT = 0x7FF << 52  # a float64's bits


class _Row(NamedTuple):
    """The measures of one piece: views of a float64 row on the device, numbers on the host."""

    low: Any  # for integers, these two hold the bits of an int64
    high: Any
    nonzero: Any
    nans: Any
    not_finite: Any
    scale: Any  # the unit of the next two; 0 stands for 1
    total: Any  # of the finite values less `low`; about 0, 1000 +- 0.01 would lose its spread
    squares: Any


def describe(name: str, tensor: Any) -> Statistics:
    """Returns what is known without reading the tensor. `measure` adds the rest."""
    dtype = str(tensor.dtype).removeprefix("torch.")
    return Statistics(name=name, shape=list(tensor.shape), dtype=dtype)


def measure(described: list[Statistics], tensors: list[Any], done: Callable[[], None]) -> None:
    """Fills in `described`, now or after the read-back, for tensors that are on one device."""
    torch = sys.modules["torch"]
    found, layouts = [], []
    for tensor in tensors:
        stored, repeats = pieces.as_stored(tensor.detach())
        parts = list(pieces.split(stored, pieces.MAX_VALUES)) if stored.numel() else []
        found += parts
        layouts.append(([part.numel() for part in parts], repeats))
    rows = torch.zeros(len(found), len(_Row._fields), dtype=torch.float64, device=tensors[0].device)
    buffers = rows.new_empty(2, max((piece.numel() for piece in found), default=0))
    for index, piece in enumerate(found):
        _measure_piece(piece, _Row(*rows[index].unbind()), *buffers[:, : piece.numel()].unbind())

    def fill(copy: Any) -> None:
        by_tensor = copy.split([len(sizes) for sizes, _ in layouts])
        for statistics, measured, layout in zip(described, by_tensor, layouts, strict=True):
            _fill(statistics, measured, *layout)
        done()

    readback.on_host(rows, fill)


def _measure_piece(piece: Any, row: _Row, values: Any, scratch: Any) -> None:
    """Writes only to `row` and the two float64 buffers, so that it allocates next to nothing."""
    torch = sys.modules["torch"]
    values.view(piece.shape).copy_(piece)
    torch.sum(torch.ne(values, 0, out=scratch), 0, out=row.nonzero)
    low, is_finite = row.low, True
    if not piece.is_floating_point():
        integers, low = scratch.view(torch.int64), row.low.view(torch.int64)
        integers.view(piece.shape).copy_(piece)
        torch.aminmax(integers, out=(low, row.high.view(torch.int64)))
    elif not (is_finite := _has_finite_extremes(values, row)):
        _mask_not_finite(values, row, scratch)
    if piece.dtype == torch.float64:
        # A power of two, so that scaling rounds nothing and the squares of 1e200 do not overflow.
        largest = torch.maximum(row.low.abs(), row.high.abs()).clamp_(min=_LEAST_SCALE)
        torch.bitwise_and(largest.view(torch.int64), _EXPONENT, out=row.scale.view(torch.int64))
        values.div_(row.scale)
        low = low / row.scale
    values.sub_(low)
    if not is_finite:
        values.nan_to_num_(0, 0, 0)
    torch.sum(values, 0, out=row.total)
    if values.is_cpu:
        torch.dot(values, values, out=row.squares)
    else:  # cuBLAS would take a workspace of many MiB
        torch.sum(values.square_(), 0, out=row.squares)


def _has_finite_extremes(values: Any, row: _Row) -> bool:
    """Takes the shortcut that a CPU has. On a GPU, a look at the extremes would be a sync."""
    if not values.is_cpu:
        return False
    sys.modules["torch"].aminmax(values, out=(row.low, row.high))
    return math.isfinite(row.low) and math.isfinite(row.high)


def _mask_not_finite(values: Any, row: _Row, scratch: Any) -> None:
    """Counts the values that are not finite, and finds the extremes of the others."""
    torch, inf = sys.modules["torch"], math.inf
    torch.sum(torch.ne(values, values, out=scratch), 0, out=row.nans)
    torch.amax(torch.nan_to_num(values, -inf, -inf, -inf, out=scratch), 0, out=row.high)
    torch.amin(torch.nan_to_num(values, inf, inf, inf, out=scratch), 0, out=row.low)
    torch.sum(scratch.eq_(inf), 0, out=row.not_finite)


def _fill(statistics: Statistics, measured: Any, sizes: list[int], repeats: int) -> None:
    rows = [_Row(*numbers) for numbers in measured.tolist()]
    if "float" not in statistics.dtype:
        extremes = measured.view(sys.modules["torch"].int64)[:, :2].tolist()
        pairs = zip(rows, extremes, strict=True)
        rows = [row._replace(low=low, high=high) for row, (low, high) in pairs]
    statistics.zeros = repeats * (sum(sizes) - sum(int(row.nonzero) for row in rows))
    statistics.nans = repeats * sum(int(row.nans) for row in rows)
    statistics.infinities = repeats * sum(int(row.not_finite - row.nans) for row in rows)
    counted = [(size - int(row.not_finite), row) for size, row in zip(sizes, rows, strict=True)]
    if finite := [(count, row) for count, row in counted if count]:
        statistics.min = min(row.low for _, row in finite)
        statistics.max = max(row.high for _, row in finite)
        statistics.mean, statistics.std = _mean_and_std(finite)


def _mean_and_std(finite: list[tuple[int, _Row]]) -> tuple[float, float]:
    """The variance is that within the pieces, plus that between their means."""
    scale = max(row.scale for _, row in finite) or 1
    total_count = sum(count for count, _ in finite)
    means, within = [], 0.0
    for count, row in finite:
        unit = (row.scale or 1) / scale
        means.append((count, row.low / scale + row.total / count * unit))
        within += max(row.squares - row.total**2 / count, 0) * unit**2
    first = means[0][1]  # about which equal means add up to exactly themselves
    mean = first + math.fsum(count * (part - first) for count, part in means) / total_count
    between = math.fsum(count * (part - mean) ** 2 for count, part in means)
    return mean * scale, math.sqrt((within + between) / total_count) * scale
