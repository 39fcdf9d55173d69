"""Takes the sum and the norm of many weights with one kernel or none, and little memory.

A GPU only hands over the values, or a sample of them. The host does the arithmetic.
"""

import collections
import functools
import math
import sys
from collections.abc import Callable, Iterator
from typing import Any

from distlog.integrations.torch import readback

_MAX_VALUES = 1 << 20
# From 1 MiB on, torch's allocator reserves 20 MiB of the GPU for a tensor.
_MAX_PACK_BYTES = 1 << 20
# A model with few weights has few kernels of its own, so distlog's would count.
_FEW_WEIGHTS, _WEIGHTS_A_KERNEL = 8, 16
_LARGE_BYTES = _MAX_PACK_BYTES // _WEIGHTS_A_KERNEL  # worth a copy of its own
_LONG_VALUES = 1000  # from here on, a call for each part is quicker than one for all
_MAX_BATCHED_SPAN = (1 << 31) - 1  # one longer tensor makes `cat` launch a kernel for each


def take(weights: list[Any], use: Callable[[list[float], list[float]], None]) -> None:
    """Calls `use` with each weight's sum and norm; in a large model, of evenly spaced values."""
    torch = sys.modules["torch"]
    samples = _samples(weights)
    packs = list(_packs(samples))
    sizes = [[samples[place].numel() for place in pack] for pack in packs]
    sums, norms = [0.0] * len(weights), [0.0] * len(weights)
    waiting = len(packs)

    def add(number: int, copy: Any) -> None:
        nonlocal waiting
        for place, total, norm in zip(packs[number], *_figures(copy, sizes[number]), strict=True):
            sums[place], norms[place] = total, norm
        waiting -= 1
        if not waiting:
            use(sums, norms)

    for number, pack in enumerate(packs):
        parts = [samples[at] if samples[at].ndim == 1 else samples[at].reshape(-1) for at in pack]
        packed = torch.cat(parts) if len(parts) > 1 else parts[0]
        readback.on_host(packed, functools.partial(add, number))


def spaced_values(tensors: list[Any], most: int, use: Callable[[list[Any]], None]) -> None:
    """Calls `use` with up to `most` evenly spaced values of each, as float64 copies on the host."""
    torch = sys.modules["torch"]
    samples = [_sample(tensor, most).reshape(-1) for tensor in tensors]
    packs = list(_packs(samples))
    sizes = [[samples[place].numel() for place in pack] for pack in packs]

    def unpack(copies: list[Any]) -> None:
        parts: dict[int, Any] = {}
        for pack, of_parts, copy in zip(packs, sizes, copies, strict=True):
            values = copy.to(torch.float64, copy=True)
            parts.update(zip(pack, values.split_with_sizes(of_parts), strict=True))
        use([parts[place] for place in range(len(parts))])

    packed = [torch.cat([samples[at] for at in p]) if p[1:] else samples[p[0]] for p in packs]
    readback.all_on_host(packed, unpack)


def _figures(pack: Any, sizes: list[int]) -> tuple[list[float], list[float]]:
    """The sum and the norm of each of a pack's parts, on the host."""
    torch = sys.modules["torch"]
    if pack.numel() >= _LONG_VALUES * len(sizes):
        parts = [part.double() for part in pack.split_with_sizes(sizes)]
        norms = [torch.linalg.vector_norm(part).item() for part in parts]
        return [part.sum().item() for part in parts], norms
    values = pack.double()
    lengths = torch.tensor(sizes, device="cpu")
    sums = torch.segment_reduce(values, "sum", lengths=lengths, unsafe=True)
    squares = torch.segment_reduce(values.square(), "sum", lengths=lengths, unsafe=True)
    return sums.tolist(), squares.sqrt().tolist()


def is_costly(weights: list[Any]) -> bool:
    """Whether even the one kernel that samples them is a noticeable share of the model's own."""
    return len(weights) <= _FEW_WEIGHTS and _is_large(weights) and weights[0].is_cuda


def _is_large(weights: list[Any]) -> bool:
    return sum(weight.numel() for weight in weights) > _MAX_VALUES


def _samples(weights: list[Any]) -> list[Any]:
    is_large = _is_large(weights)
    most = _MAX_VALUES // len(weights) if is_large else _MAX_VALUES
    on_gpu = [weight for weight in weights if weight.is_cuda]
    if is_large and on_gpu:
        room = _MAX_PACK_BYTES * max(len(on_gpu) // _WEIGHTS_A_KERNEL, 1)
        most = min(most, room // sum(weight.itemsize for weight in on_gpu))
    # torch cannot convert every type of one byte, so those count as their bits.
    uint8 = sys.modules["torch"].uint8
    return [_sample(w.view(uint8) if w.itemsize == 1 else w, most) for w in weights]


def _sample(tensor: Any, most: int) -> Any:
    """A view of at most `most` values. Odd strides do not fall in step with a tensor's widths."""
    if not tensor.is_contiguous():
        tensor = tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True))
    if tensor.is_contiguous():
        tensor = tensor.view(-1)
    while tensor.numel() > most:  # `reshape` would copy all of a sliced or an expanded tensor
        longest = tensor.shape.index(max(tensor.shape))
        stride = math.ceil(tensor.numel() / most) | 1
        tensor = tensor[(slice(None),) * longest + (slice(None, None, stride),)]
    return tensor


def _packs(samples: list[Any]) -> Iterator[list[int]]:
    """The places of the samples that go to the host in one copy."""
    alike = collections.defaultdict(list)
    for place, sample in enumerate(samples):
        is_large = sample.nbytes >= _LARGE_BYTES and (sample.is_cpu or sample.is_contiguous())
        is_long = sample.numel() * sample.stride(0) > _MAX_BATCHED_SPAN
        if is_large or is_long:
            yield [place]
        else:
            alike[sample.device, sample.dtype].append(place)
    for places in alike.values():
        needs_no_kernel = all(samples[at].is_cuda and samples[at].is_contiguous() for at in places)
        if len(places) <= _FEW_WEIGHTS and needs_no_kernel:
            yield from ([place] for place in places)
            continue
        pack: list[int] = []
        size = 0
        for place in places:
            if pack and size + samples[place].nbytes > _MAX_PACK_BYTES:
                yield pack
                pack, size = [], 0
            pack.append(place)
            size += samples[place].nbytes
        yield pack
