"""Takes a FullyShardedDataParallel, or the outermost `fully_shard` module, for the root model."""

from collections.abc import Callable
from typing import Any

from distlog.integrations.torch import layout, root_model
from distlog.recording.integration import Integration
from distlog.recording.patching import subscribe
from distlog.recording.torch_versions import FSDP2_STATE

# These are given the arguments, by name, of an outermost FullyShardedDataParallel that is built.
before_init: list[Callable[[dict[str, Any]], None]] = []


def _attach_wrapper(module: Any) -> None:
    wrapper = module.FullyShardedDataParallel
    root_model.adopt_after_init(wrapper, before_init, layout.note_fsdp_replicas)


def _attach_fully_shard(module: Any) -> None:
    subscribe(module.FSDPState, "_lazy_init", after=_adopt)


def _adopt(result: object, state: Any, *args: Any, **kwargs: Any) -> None:
    """fully_shard is applied layer by layer, and only the first call shows which is the root."""
    if state._is_root:
        root_model.adopt_in_its_call(state._modules[0], "fully_shard")


INTEGRATION = Integration(
    "torch.fsdp",
    {
        "torch.distributed.fsdp.fully_sharded_data_parallel": _attach_wrapper,
        FSDP2_STATE: _attach_fully_shard,
    },
)
