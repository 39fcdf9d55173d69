"""Goes through a tensor of any size and strides in bounded memory.

Many operators copy their whole input: `reshape` and `aminmax` where it is not contiguous, and
`sum` where it changes the dtype, as it does for a mask. So they are only given pieces.
"""

import sys
from collections.abc import Callable, Iterator
from typing import Any

# Recording may take 16 MiB of a GPU. Temporaries of 16 bytes a value take half of that.
MAX_VALUES = 1 << 19


def split(tensor: Any, max_values: int = MAX_VALUES) -> Iterator[Any]:
    """Yields views that have all the values, in the order of `tensor.flatten()`."""
    if tensor.numel() <= max_values:
        yield tensor
    elif rows := max_values // (tensor.numel() // len(tensor)):
        for start in range(0, len(tensor), rows):
            yield tensor[start : start + rows]
    else:
        for row in range(len(tensor)):
            yield from split(tensor[row], max_values)


def with_starts(flat: Any, max_values: int = MAX_VALUES) -> Iterator[tuple[int, Any]]:
    """Yields the pieces of a 1-D tensor, each with the index of its first value."""
    for start in range(0, len(flat), max_values):
        yield start, flat[start : start + max_values]


def count(condition: Callable[..., Any], *tensors: Any) -> Any:
    """Counts where `condition` holds, on the device. The tensors have one shape."""
    together = zip(*map(split, tensors), strict=True)
    total = condition(*next(together)).sum()
    for parts in together:
        total += condition(*parts).sum()
    return total


def running_totals(piece: Any, ends: Any) -> tuple[Any, Any]:
    """Returns a 1-D piece's running total, and the sum of `piece[:end]` for each of `ends`.

    An end before the piece gives 0 and one after it gives all, so the pieces' sums add up.
    """
    running = piece.cumsum(0)
    return running, running[ends.clamp(1, len(piece)) - 1] * (ends > 0)


def sample(tensor: Any, max_values: int) -> Any:
    """Returns evenly spaced values as contiguous integers of the same bits.

    Which values they are depends on the tensor's size alone, not on its strides. A small tensor
    that is contiguous needs no kernel, and the result then shares its memory.
    """
    torch = sys.modules["torch"]
    bits = tensor.detach().view(getattr(torch, f"int{8 * tensor.itemsize}"))
    # An odd spacing does not fall in step with the widths that tensors have.
    spacing = bits.numel() // max_values * 2 + 1
    if spacing == 1 or bits.is_contiguous():
        return bits.reshape(-1)[::spacing].contiguous()
    return bits.take(torch.arange(0, bits.numel(), spacing, device=bits.device))


def as_stored(tensor: Any) -> tuple[Any, int]:
    """Undoes `expand` and `permute`, for work that the values' order does not matter to.

    Returns a view, and how many times the tensor repeats it.
    """
    by_stride = sorted(zip(tensor.stride(), tensor.shape, strict=True), reverse=True)
    kept = [(stride, size) for stride, size in by_stride if stride or not size]
    stored = tensor.as_strided([size for _, size in kept], [stride for stride, _ in kept])
    return stored, tensor.numel() // max(stored.numel(), 1)
