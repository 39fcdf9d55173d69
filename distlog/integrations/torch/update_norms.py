"""Measures one update: the norm of each weight, of its gradient and of its change.

No weight is copied. A few of its values go to the host before the update and again after it.
"""

import collections
import functools
import math
import sys
from typing import Any

from distlog.events.layers import UpdatedWeights, WeightUpdate
from distlog.integrations.torch import checksums, holdings, optimizers
from distlog.recording.recorder import active

_VALUES_A_WEIGHT, _MAX_VALUES = 1024, 1 << 17
# The fused norm's scratch memory grows with the number of tensors times the largest one's size.
_MAX_FUSED, _MAX_FUSED_VALUES = 128, 1 << 26


class Measurement:
    """It begins before the update. Make it and `finish` it inside `leaves.unseen()`.

    It holds no tensor meanwhile, since an update may give a weight new memory, or run out of it.
    """

    def __init__(self, optimizer: Any, listed: UpdatedWeights, weights: list[Any]) -> None:
        self._listed = listed.weights
        self._places = {id(weight): at for at, weight in enumerate(weights)}
        self._most = min(_VALUES_A_WEIGHT, _MAX_VALUES // len(weights))
        rates = [group.get("lr") for group in optimizer.param_groups]
        self._rates = [float(rate) if isinstance(rate, int | float) else None for rate in rates]
        self._number = listed.number
        self._step: int | None = None
        self._passes = active().updates.passes
        self._arrived: dict[str, dict[int, Any]] = {}  # what is on the host, by a weight's place
        self._waiting = 1  # `finish` counts too
        # A fused optimizer unscales the gradients itself, and skips an update that overflowed.
        given = (getattr(optimizer, name, None) for name in ("grad_scale", "found_inf"))
        self._fetch("scaler", {at: one for at, one in enumerate(given) if hasattr(one, "numel")})
        self._fetch("before", _pieces(dict(enumerate(weights))))
        self._fetch_gradients(dict(enumerate(weights)))

    def finish(self, optimizer: Any) -> None:
        by_id = {id(weight): weight for weight in optimizers.weights_of(optimizer)}
        weights = {at: by_id[key] for key, at in self._places.items() if key in by_id}
        if active().updates.passes != self._passes:  # a closure has made the gradients only now
            self._fetch_gradients(weights)
        self._fetch("after", _pieces(weights))
        self._step = active().steps.number
        self._count_down()

    def _fetch_gradients(self, weights: dict[int, Any]) -> None:
        pieces = _pieces(weights)
        found = ((at, _gradient(weights[at], piece)) for at, piece in pieces.items())
        gradients = {at: gradient for at, gradient in found if gradient is not None}
        # A large gradient's norm stands in for its values, and has the same norm as they do.
        large = [at for at, gradient in gradients.items() if gradient.numel() > self._most]
        norms = dict(zip(large, _norms([gradients[at] for at in large]), strict=True))
        self._fetch("gradients", gradients | norms)
        # Which values are sampled depends on the strides.
        of_16_bits = {
            at: gradient
            for at, gradient in gradients.items()
            if pieces[at].itemsize == 2 and gradient.stride() == pieces[at].stride()
        }
        self._fetch("gradient values", of_16_bits)

    def _fetch(self, name: str, tensors: dict[int, Any]) -> None:
        filled = {at: tensor for at, tensor in tensors.items() if tensor.numel()}
        self._arrived[name] = {}
        if filled:
            self._waiting += 1
            use = functools.partial(self._arrive, name, list(filled))
            checksums.spaced_values(list(filled.values()), self._most, use)

    def _arrive(self, name: str, places: list[int], samples: list[Any]) -> None:
        self._arrived[name] = dict(zip(places, samples, strict=True))
        self._count_down()

    def _count_down(self) -> None:
        self._waiting -= 1
        if not self._waiting:
            self._record()

    def _record(self) -> None:
        """Runs on the host alone."""
        torch, arrived = sys.modules["torch"], self._arrived
        scale, overflows = (arrived["scaler"].get(at) for at in (0, 1))
        before, after = arrived["before"], arrived["after"]
        sizes = [[(at, len(one)) for at, one in taken.items()] for taken in (before, after)]
        if (overflows is not None and overflows.item()) or sizes[0] != sizes[1]:
            return
        old, new = list(before.values()), list(after.values())
        changes = dict(zip(before, torch._foreach_sub(new, old) if old else (), strict=True))
        gradients = _host_norms(arrived["gradients"], 1 if scale is None else scale.item())
        places = range(len(self._listed))
        event = WeightUpdate(
            of=self._number,
            rates=self._rates,
            gradients=[_rounded(gradients[at]) if at in gradients else None for at in places],
            weights=self._estimates(before),
            updates=self._estimates(changes),
            changed=[
                (at, int(values.count_nonzero()), int(changes[at][values != 0].count_nonzero()))
                for at, values in arrived["gradient values"].items()
            ],
        )
        active().observe(event, self._step)

    def _estimates(self, samples: dict[int, Any]) -> list[float]:
        """Scales the norms of samples up to those of the rank's pieces."""
        estimates = [0.0] * len(self._listed)
        for at, norm in _host_norms(samples).items():
            estimates[at] = _rounded(norm * math.sqrt(self._listed[at].values / len(samples[at])))
        return estimates


def _rounded(norm: float) -> float:
    return float(f"{norm:.4g}")


def _host_norms(samples: dict[int, Any], scale: float = 1) -> dict[int, float]:
    if not samples:
        return {}
    torch = sys.modules["torch"]
    norms = torch.stack(torch._foreach_norm(list(samples.values()))) / scale
    return dict(zip(samples, norms.tolist(), strict=True))


def _pieces(weights: dict[int, Any]) -> dict[int, Any]:
    found = ((at, holdings.local(weight)) for at, weight in weights.items())
    return {at: piece for at, piece in found if piece is not None}


def _gradient(weight: Any, piece: Any) -> Any:
    """Returns this rank's piece of the gradient, or None if its norm would mean nothing."""
    gradient = weight.grad
    if gradient is None or any(one.is_partial() for one in getattr(gradient, "placements", ())):
        return None
    local = holdings.local(gradient)
    return local if local is not None and local.shape == piece.shape else None


def _norms(tensors: list[Any]) -> list[Any]:
    """Takes a few kernels for all of them, and copies none."""
    torch = sys.modules["torch"]
    batches = collections.defaultdict(list)
    for place, one in enumerate(tensors):
        is_huge = one.numel() > _MAX_FUSED_VALUES
        batches[one.device, one.dtype, ~place if is_huge else place // _MAX_FUSED].append(place)
    norms: dict[int, Any] = {}
    for (device, dtype, _), places in batches.items():
        # A norm can overflow float16. A CPU would first convert the whole tensor.
        wider = torch.float32 if device.type == "cuda" and dtype.itemsize == 2 else None
        if len(places) < 3:  # the fused operation has three kernels
            found = [torch.linalg.vector_norm(tensors[at], dtype=wider) for at in places]
        else:
            found = torch._foreach_norm([tensors[at] for at in places], 2, dtype=wider)
        norms.update(zip(places, found, strict=True))
    return [norms[place] for place in range(len(tensors))]
