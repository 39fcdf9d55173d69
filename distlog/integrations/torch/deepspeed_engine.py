"""Takes a DeepSpeed engine for the root model, and says how it holds and updates the weights."""

from typing import Any

from distlog.integrations.torch import holdings, layout, root_model, weights
from distlog.recording.integration import Integration
from distlog.recording.patching import subscribe


def _attach(module: Any) -> None:
    subscribe(module.DeepSpeedEngine, "__init__", after=_adopt)
    subscribe(module.DeepSpeedEngine, "_take_model_step", before=_before_update)


def _adopt(result: object, engine: Any, *args: Any, **kwargs: Any) -> None:
    # ZeRO 3 partitions the weights themselves, and each expert is on only some of the ranks.
    named = engine.module.named_parameters()
    whole = [(n, w) for n, w in named if getattr(w, "allreduce", True) and not holdings.is_piece(w)]
    holdings.note_replicas(engine.module, holdings.ranks_of(engine.seq_data_parallel_group), whole)
    layout.built.hides_sizes |= engine.mp_world_size > 1 or engine.has_moe_layers
    if engine.sequence_parallel_size > 1:
        layout.note_context(holdings.ranks_of(engine.seq_parallel_group))
    root_model.adopt_wrapper(engine, "DeepSpeedEngine")


def _before_update(engine: Any, *args: Any, **kwargs: Any) -> None:
    weights.note_managed_update(engine.module)


INTEGRATION = Integration("torch.deepspeed_engine", {"deepspeed.runtime.engine": _attach})
