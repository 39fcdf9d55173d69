"""Takes checksums of the buffers that training leaves alone, since those should start equal.

Running statistics rightly differ between ranks. So each buffer is looked at twice, a step apart.
"""

from typing import Any

from distlog.events.learning import BufferSums
from distlog.events.ranks import encode_ranks
from distlog.integrations.torch import checksums, holdings, layout
from distlog.recording.recorder import active

_MAX_BUFFERS, _LOOKS = 256, 2
_Look = dict[str, tuple[int, int, int, float, float]]  # by name: id, version, values, sum, norm


class Buffers:
    def __init__(self, number: int) -> None:
        self._number = number  # of the model
        self._begun = 0
        self._looks: list[_Look] = []

    def check(self, model: Any) -> None:
        if self._begun >= _LOOKS:
            return
        self._begun += 1
        ranks = holdings.crossed(layout.data_group(model), layout.tensor_group(model)[0])
        # A context group divides the tables of positions, and TorchRec the state of its tables.
        if len(ranks) < 2 or layout.built.context or not (named := _comparable(model)):
            return
        marks = [(name, id(buffer), buffer._version, buffer.numel()) for name, buffer in named]

        def add(sums: list[float], norms: list[float]) -> None:
            rows = zip(marks, sums, norms, strict=True)
            self._looks.append({n: (a, b, c, total, norm) for (n, a, b, c), total, norm in rows})
            if len(self._looks) == _LOOKS:
                self._record(encode_ranks(ranks))

        checksums.take([buffer.data for _, buffer in named], add)

    def _record(self, ranks: str) -> None:
        first, second = self._looks
        if still := {name: look[2:] for name, look in first.items() if second.get(name) == look}:
            active().observe(BufferSums(model=self._number, ranks=ranks, buffers=still))


def _comparable(model: Any) -> list[tuple[str, Any]]:
    """Integers are left out, since they often say which part of the work is this rank's."""
    if any(holdings.is_a(module, "ShardedModule") for module in model.modules()):
        return []
    ignored = getattr(model, "_ddp_params_and_buffers_to_ignore", ())
    return [
        (name, buffer)
        for name, buffer in model.named_buffers()
        if name not in ignored
        and not holdings.is_distributed(buffer)
        and holdings.local(buffer) is not None
        and buffer.is_floating_point()
        and not buffer.is_inference()
    ][:_MAX_BUFFERS]
