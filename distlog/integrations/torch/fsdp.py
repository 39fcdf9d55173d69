"""Takes a FullyShardedDataParallel, or the outermost `fully_shard` module, for the root model."""

import sys
from typing import Any

from distlog.integrations.torch import root_model
from distlog.recording.guard import guarded
from distlog.recording.integration import Integration
from distlog.recording.patching import wrap
from distlog.recording.torch_versions import FSDP2_STATE


def _attach_wrapper(module: Any) -> None:
    root_model.adopt_after_init(module.FullyShardedDataParallel)


def _attach_fully_shard(module: Any) -> None:
    wrap(module.FSDPState, "_lazy_init", _wrap_lazy_init)


def _wrap_lazy_init(original: Any) -> Any:
    """fully_shard is applied layer by layer, and only the first call shows which is the root."""

    def lazy_init(self: Any, *args: Any, **kwargs: Any) -> Any:
        is_first = getattr(self, "_is_root", None) is None
        result = original(self, *args, **kwargs)
        if is_first and not sys.modules["torch"].compiler.is_compiling():
            _adopt(self)
        return result

    return lazy_init


@guarded
def _adopt(state: Any) -> None:
    if state._is_root:
        root_model.adopt_in_its_call(state._modules[0], "fully_shard")


INTEGRATION = Integration(
    "torch.fsdp",
    {
        "torch.distributed.fsdp.fully_sharded_data_parallel": _attach_wrapper,
        FSDP2_STATE: _attach_fully_shard,
    },
)
