"""Follows the `global_step` of Hugging Face's Trainer, and records what it logs."""

from typing import Any

from distlog.events.metrics import TRAINER
from distlog.integrations.frameworks import loops
from distlog.recording.integration import Integration
from distlog.recording.patching import before, wrap
from distlog.recording.recorder import active
from distlog.store.progress import BETWEEN


def _attach_events(module: Any) -> None:
    # A callback of ours would show in the trainer's list, and in its saved state.
    wrap(module.CallbackHandler, "call_event", before(_see_event))


def _see_event(
    handler: Any, event: str, arguments: Any, state: Any, *args: Any, **kwargs: Any
) -> None:
    if event == "on_step_begin":
        loops.work_on(state.global_step)
    elif event == "on_step_end":
        loops.enter(BETWEEN)
    elif event in ("on_substep_end", "on_prediction_step"):
        active().steps.beat()
    elif event == "on_log":
        loops.record(TRAINER, kwargs.get("logs") or {})
    elif event == "on_train_begin":
        loops.start()
    elif event == "on_train_end":
        loops.finish()


INTEGRATION = Integration(
    "frameworks.transformers", {"transformers.trainer_callback": _attach_events}
)
