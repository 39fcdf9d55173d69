"""Keeps the loss the job's own where torch scales the gradients after `backward`.

A pipeline's schedule divides them by its microbatches, and FSDP2 may sum them over the ranks.
"""

import weakref
from typing import Any

from distlog.integrations.metrics.loss import losses
from distlog.recording.guard import guarded
from distlog.recording.integration import Integration
from distlog.recording.patching import after, after_eager, between_graphs, wrap, wrap_family
from distlog.recording.recorder import active
from distlog.recording.torch_versions import FSDP2_API, fsdp_parameter_groups

_summed_over: weakref.WeakKeyDictionary[Any, float] = weakref.WeakKeyDictionary()  # by module


def _attach_schedules(module: Any) -> None:
    # Some schedules never call `backward` on the loss, but `autograd.grad`.
    wrap_family(module._PipelineSchedule, "_step_microbatches", _wrap_step)
    wrap(module._PipelineSchedule, "_compute_loss", after_eager(_see_loss))


def _wrap_step(original: Any) -> Any:
    def step(schedule: Any, *args: Any, **kwargs: Any) -> Any:
        _begin_step(schedule)
        losses.is_in_schedule = True
        try:
            return original(schedule, *args, **kwargs)
        finally:
            losses.is_in_schedule = False

    return between_graphs(step)


@guarded
def _begin_step(schedule: Any) -> None:
    """A stage's first backward pass comes long after its first microbatch was sent on."""
    if schedule._has_backward:
        active().updates.begin_if_over()


def _see_loss(loss: Any, schedule: Any, *args: Any, **kwargs: Any) -> None:
    if losses.is_in_schedule and schedule._has_backward:
        is_divided = getattr(schedule, "scale_grads", False)  # from torch 2.7
        losses.see_microbatch(loss, 1 / schedule._n_microbatches if is_divided else 1)


def _attach_fsdp(module: Any) -> None:
    if hasattr(getattr(module, "FSDPModule", None), "set_gradient_divide_factor"):  # from torch 2.8
        wrap(module.FSDPModule, "set_gradient_divide_factor", after(_see_divisor))


def _see_divisor(result: object, module: Any, factor: float, *args: Any, **kwargs: Any) -> None:
    """Experts are sharded over fewer ranks than the rest, so the largest mesh is the job's."""
    ranks = [g.mesh_info.mesh.size() for g in fsdp_parameter_groups(module._get_fsdp_state())]
    if ranks and type(factor) in (int, float) and factor > 0:
        _summed_over[module] = max(ranks) / factor
        losses.summed_over = max(1.0, *_summed_over.values())


INTEGRATION = Integration(
    "metrics.parallel_loss",
    {
        "torch.distributed.pipelining.schedules": _attach_schedules,
        FSDP2_API: _attach_fsdp,
    },
)
