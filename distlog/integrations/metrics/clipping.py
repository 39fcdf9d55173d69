"""Records the gradient norm where the job clips, since only then is it computed."""

import sys
from typing import Any

from distlog.events.metrics import NORM
from distlog.integrations.metrics import scaler, values
from distlog.integrations.metrics.loss import losses
from distlog.recording.integration import Integration
from distlog.recording.patching import after_eager, wrap
from distlog.recording.recorder import active

_MAX_SERIES = 16


class _Norms:
    """A job may clip several sets of weights for one update, and each gets a series."""

    def __init__(self) -> None:
        self._numbers: dict[tuple[int, int], int] = {}  # by the loss, and the clips since its pass
        self._after = (-1, -1)  # the step and the count of backward passes at the latest clip
        self._clips = 0

    def next_number(self) -> int:
        now = active().steps.in_training, active().updates.passes
        self._clips = min(self._clips + 1, _MAX_SERIES) if now == self._after else 0
        self._after = now
        return self._numbers.setdefault((losses.number, self._clips), len(self._numbers))


_norms = _Norms()


def _attach(module: Any) -> None:
    original = module.clip_grad_norm_
    wrap(module, "clip_grad_norm_", after_eager(_record))
    active().on_fork.append(_norms.__init__)  # type: ignore[misc]
    package = sys.modules[module.__package__]
    if getattr(package, "clip_grad_norm_", None) is original:  # it is imported already
        package.clip_grad_norm_ = module.clip_grad_norm_  # type: ignore[attr-defined]


def _attach_in_two_parts(package: Any) -> None:
    if hasattr(package, "clip_grads_with_norm_"):  # from torch 2.6
        wrap(package, "clip_grads_with_norm_", after_eager(_record_given))


def _attach_fsdp(module: Any) -> None:
    wrap(module.FullyShardedDataParallel, "clip_grad_norm_", after_eager(_record))


def _attach_torchrec(module: Any) -> None:
    if hasattr(module.GradientClippingOptimizer, "clip_grad_norm_"):  # not in TorchRec 1.0
        wrap(module.GradientClippingOptimizer, "clip_grad_norm_", after_eager(_record))


def _record_given(result: object, *args: Any, **kwargs: Any) -> None:
    _record(args[2] if len(args) > 2 else kwargs.get("total_norm"), *args)


def _record(norm: Any, *args: Any, **kwargs: Any) -> None:
    scaler.note_clip(args[1] if len(args) > 1 else None)
    number = _norms.next_number()
    if number < _MAX_SERIES:  # beyond that, a script clips each weight by itself
        values.record(values.numbered("grad_norm", number), NORM, norm, active().steps.in_training)


INTEGRATION = Integration(
    "metrics.clipping",
    {
        "torch.nn.utils.clip_grad": _attach,
        "torch.nn.utils": _attach_in_two_parts,
        "torch.distributed.fsdp.fully_sharded_data_parallel": _attach_fsdp,
        "torchrec.optim.clipping": _attach_torchrec,
    },
)
