"""Takes a FullyShardedDataParallel, or the outermost `fully_shard` module, for the root model."""

from collections.abc import Callable
from typing import Any

from distlog.integrations.torch import layout, root_model
from distlog.recording.guard import guarded
from distlog.recording.integration import Integration
from distlog.recording.patching import between_graphs, wrap
from distlog.recording.torch_versions import FSDP2_STATE, never_compile

# These are given the arguments, by name, of an outermost FullyShardedDataParallel that is built.
before_init: list[Callable[[dict[str, Any]], None]] = []
before_first_call: list[Callable[[Any], None]] = []  # given the root of a `fully_shard` model


def _attach_wrapper(module: Any) -> None:
    wrapper = module.FullyShardedDataParallel
    root_model.adopt_after_init(wrapper, before_init, layout.note_fsdp_replicas)


def _attach_fully_shard(module: Any) -> None:
    wrap(module.FSDPState, "_lazy_init", _wrap_lazy_init)


def _wrap_lazy_init(original: Any) -> Any:
    def lazy_init(state: Any, *args: Any, **kwargs: Any) -> Any:
        is_root = getattr(state, "_is_root", False)  # None until the first call
        if is_root is False:  # each layer comes here in each step
            return original(state, *args, **kwargs)
        if is_root is None:
            _announce(state)
        result = original(state, *args, **kwargs)
        _adopt(state)
        return result

    never_compile(_announce)
    never_compile(_adopt)
    return between_graphs(lazy_init)


@guarded
def _announce(state: Any) -> None:
    """The first state to be called is the root's."""
    for observe in before_first_call:
        observe(state._modules[0])


@guarded
def _adopt(state: Any) -> None:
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
