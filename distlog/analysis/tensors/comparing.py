"""Finds where two runs' watched tensors first differ."""

import collections
import math
from typing import Any

import msgspec

from distlog.analysis.tensors.summaries import TensorSummary
from distlog.store.files import open_regular
from distlog.store.layout import RunError

_NUMPY_TYPES = {"F": "f", "I": "i", "U": "u"}
_EXACT = ("shape", "dtype", "nans", "infinities")
_MEASURED = ("min", "max", "mean", "std")


class FirstDifference(msgspec.Struct, kw_only=True):
    step: int
    rank: int
    module: str
    name: str
    gradient: bool
    compared: str  # tensors or summaries
    what: str  # values, or the field of the summary
    absolute: float | None  # the largest difference
    relative: float | None  # against the largest magnitude
    differing: int | None = None  # values, where whole tensors were compared
    a: TensorSummary
    b: TensorSummary


class TensorComparison(msgspec.Struct, kw_only=True):
    compared: int
    compared_whole: int
    first: FirstDifference | None


def compare(a: list[TensorSummary], b: list[TensorSummary], tolerance: float) -> TensorComparison:
    mine, theirs = _by_place(a), _by_place(b)
    # All ranks' first modules come before any rank's later ones, since a difference spreads.
    positions: collections.Counter[tuple[int, int]] = collections.Counter()
    pairs = []
    for place, item in mine.items():
        positions[item.step, item.rank] += 1
        if place in theirs:
            pairs.append((item.step, positions[item.step, item.rank], item, theirs[place]))
    if not pairs:
        raise RunError("the two runs watched no module at the same step; see DISTLOG_WATCH.")
    result = TensorComparison(compared=0, compared_whole=0, first=None)
    for _, _, one, other in sorted(pairs, key=lambda pair: pair[:2]):
        result.compared += 1
        result.compared_whole += bool(one.kept and other.kept)
        if difference := _first_difference(one, other, tolerance):
            result.first = difference
            break
    return result


def _by_place(items: list[TensorSummary]) -> dict[object, TensorSummary]:
    """Where a restart repeats a step, the later attempt counts."""
    return {(t.step, t.rank, t.module, t.name, t.call, t.gradient): t for t in items}


def _first_difference(
    a: TensorSummary, b: TensorSummary, tolerance: float
) -> FirstDifference | None:
    scale = max(abs(value or 0) for item in (a, b) for value in (item.min, item.max))
    arrays = [_load(item.kept) for item in (a, b) if a.kept and b.kept]
    whole = len(arrays) == 2 and all(array is not None for array in arrays)
    what = next((name for name in _EXACT if getattr(a, name) != getattr(b, name)), None)
    absolute = differing = None
    if not what and whole:
        what, (absolute, differing) = "values", _difference(*arrays)
    elif not what:
        gaps = {name: abs((getattr(a, name) or 0) - (getattr(b, name) or 0)) for name in _MEASURED}
        what = max(gaps, key=gaps.__getitem__)
        absolute = gaps[what]
        if not absolute and not tolerance and a.zeros != b.zeros:
            what, absolute = "zeros", None
    if absolute is not None and absolute <= tolerance * scale:
        return None
    return FirstDifference(
        step=a.step,
        rank=a.rank,
        module=a.module,
        name=a.name,
        gradient=a.gradient,
        compared="tensors" if whole else "summaries",
        what=what,
        absolute=absolute,
        relative=absolute / scale if absolute and scale else None,
        differing=differing,
        a=a,
        b=b,
    )


def _load(path: str | None) -> Any:
    """Reads a tensor without torch. Returns None for a damaged file or a type that NumPy lacks."""
    import numpy
    import safetensors

    try:
        with open_regular(path or "") as file:
            [(_, stored)] = safetensors.deserialize(file.read())
    except (OSError, safetensors.SafetensorError):
        return None
    kind, data = stored["dtype"].replace("BOOL", "U8"), stored["data"]
    if kind == "BF16":  # the upper half of a float32
        return (numpy.frombuffer(data, "<u2").astype("<u4") << 16).view("<f4")
    if not kind[1:].isdecimal():
        return None
    return numpy.frombuffer(data, f"<{_NUMPY_TYPES[kind[0]]}{int(kind[1:]) // 8}")


def _difference(a: Any, b: Any) -> tuple[float, int]:
    import numpy

    differs = (a != b) & ~(numpy.isnan(a) & numpy.isnan(b))
    if not differs.any():
        return 0.0, 0
    with numpy.errstate(all="ignore"):
        gap = float(abs(a[differs].astype("f8") - b[differs].astype("f8")).max())
    return math.inf if math.isnan(gap) else gap or 1.0, int(differs.sum())  # huge ints round alike
