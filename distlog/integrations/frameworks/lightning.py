"""Follows Lightning's `global_step`, and records what `self.log` logs."""

from typing import Any

from distlog.events.metrics import LIGHTNING
from distlog.integrations.frameworks import loops
from distlog.recording.integration import Integration
from distlog.recording.patching import after, after_eager, before, before_eager, wrap
from distlog.recording.recorder import active
from distlog.store.progress import BACKWARD, BETWEEN, FORWARD, OPTIMIZER

_PHASES = {"on_before_backward": BACKWARD, "on_before_optimizer_step": OPTIMIZER}
_EVALUATING = ("on_validation_batch_start", "on_test_batch_start", "on_predict_batch_start")
_is_sanity_check = False


def in_both_packages(module: str) -> tuple[str, str]:
    return f"lightning.pytorch.{module}", f"pytorch_lightning.{module}"


def _attach_hooks(module: Any) -> None:
    # A callback of ours would show in `trainer.callbacks`, and be pickled with the trainer.
    wrap(module, "_call_callback_hooks", before_eager(_see_hook))


def _attach_automatic(module: Any) -> None:
    wrap(module._AutomaticOptimization, "_training_step", before(_enter_forward))


def _attach_manual(module: Any) -> None:
    wrap(module._ManualOptimization, "_on_after_step", after_eager(_end_step))


def _attach_results(module: Any) -> None:
    wrap(module._ResultMetric, "forward", after_eager(_record_of_step))
    wrap(module._ResultMetric, "compute", after(_record_of_epoch))


def _see_hook(trainer: Any, hook_name: str, *args: Any, **kwargs: Any) -> None:
    """Follows the step through Lightning's hooks. It runs several times in every step."""
    global _is_sanity_check
    if hook_name == "on_train_batch_start":
        loops.work_on(trainer.global_step)
    elif hook_name in _PHASES:
        # With several optimizers, each of their updates is a step.
        loops.work_on(trainer.global_step, _PHASES[hook_name])
    elif hook_name == "on_train_batch_end":
        if trainer.global_step != active().steps.number:
            loops.enter(BETWEEN)
    elif hook_name in _EVALUATING:
        active().steps.beat()
    elif hook_name in ("on_sanity_check_start", "on_sanity_check_end"):
        _is_sanity_check = hook_name.endswith("start")
    elif hook_name == "on_fit_start":
        _is_sanity_check = False
        loops.start()
    elif hook_name in ("on_fit_end", "on_exception"):
        loops.finish()


def _enter_forward(*args: Any, **kwargs: Any) -> None:
    """Enters the forward phase, which Lightning runs in a closure inside the optimizer's step."""
    loops.enter(FORWARD)


def _end_step(*args: Any, **kwargs: Any) -> None:
    loops.enter(BETWEEN)


def _record_of_step(result: object, metric: Any, *args: Any, **kwargs: Any) -> None:
    if metric.meta.on_step:
        _record(metric.meta, metric._forward_cache, on_step=True)


def _record_of_epoch(value: Any, metric: Any, *args: Any, **kwargs: Any) -> None:
    _record(metric.meta, value, on_step=False)


def _record(meta: Any, value: Any, on_step: bool) -> None:
    """Records the value under the name that Lightning's loggers get."""
    name = meta.forked_name(on_step)
    if meta.add_dataloader_idx and meta.dataloader_idx is not None:
        name += f"/dataloader_idx_{meta.dataloader_idx}"
    if not _is_sanity_check:
        loops.record(LIGHTNING, {name: value})


INTEGRATION = Integration(
    "frameworks.lightning",
    {
        in_both_packages("trainer.call"): _attach_hooks,
        in_both_packages("loops.optimization.automatic"): _attach_automatic,
        in_both_packages("loops.optimization.manual"): _attach_manual,
        in_both_packages("trainer.connectors.logger_connector.result"): _attach_results,
    },
)
