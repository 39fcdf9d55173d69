"""All that differs between the versions of torch and TorchRec that distlog supports.

Each function asks for the feature, not for a version number, and imports nothing.
"""

import datetime
import functools
import os
import sys
import time
import types
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])

# The second is torch 2.5's.
FSDP2_STATE = (
    "torch.distributed.fsdp._fully_shard._fsdp_state",
    "torch.distributed._composable.fsdp._fsdp_state",
)
# torch 2.5 lacks the first, and later versions keep its `fully_shard` module as an alias.
FSDP2_API = ("torch.distributed.fsdp._fully_shard._fully_shard", FSDP2_STATE[1])
_LOST_PUSH_SECONDS = 2
_MOST_LOST_PUSHES = 5  # in a row; more means that a stranger has moved the counter


def is_fx_tracing() -> bool:
    """Before torch 2.9 there is only the older function, which later versions warn of."""
    fx = sys.modules["torch"].fx._symbolic_trace
    return (getattr(fx, "is_fx_symbolic_tracing", None) or fx.is_fx_tracing)()


def is_recorded_by_hook(backend: str) -> bool:
    """In torch 2.16 one hook feeds the Flight Recorders of a group's backends, and counts once."""
    c10d = sys.modules["torch.distributed.distributed_c10d"]
    native = getattr(c10d, "_FR_SELF_RECORDING_BACKENDS", None)
    return native is not None and backend not in (*native, "nccl")


def flight_recorder_dump(backend: str) -> Callable[[bool, bool], bytes] | None:
    """Takes a backend's `name()`. Returns None where there is no dump that is safe and true."""
    torch = sys.modules["torch"]
    native = torch._C._distributed_c10d
    if backend == "nccl":
        # On ROCm this one dumps every communicator too, which logs a warning and may hang.
        return None if torch.version.hip else getattr(native, "_dump_nccl_trace_json", None)
    dump = getattr(native, "_dump_fr_trace_json", None)  # from torch 2.8
    if dump is None or backend == "gloo":
        return dump
    # From torch 2.15, `nccl` makes a backend that is named "nccl2". Under a blocking wait it has no
    # watchdog, so calls that have ended stay open in its Flight Recorder.
    if os.environ.get("TORCH_NCCL_BLOCKING_WAIT", "").lower() in ("1", "t", "true", "y", "yes"):
        return None
    return functools.partial(dump, backend=backend) if "backend" in dump.__doc__ else None


def never_compile(function: F, nor_callees: bool = True) -> F:
    """Keeps Dynamo out of a hook that eager code calls between two compiled graphs."""
    frames = sys.modules["torch"]._C._dynamo.eval_frame
    if hasattr(frames, "set_code_exec_strategy"):
        skip, default = frames._FrameAction.SKIP, frames._FrameAction.DEFAULT
        strategy = frames._FrameExecStrategy(skip, skip if nor_callees else default)
        frames.set_code_exec_strategy(function.__code__, strategy)
    else:
        frames.skip_code(function.__code__)
    return function


def recompile_checks(convert_frame: Any) -> tuple[str, str]:
    """Names Dynamo's functions that find the failed guards, and that check its limit."""
    reasons, limit = "get_and_maybe_log_recompilation_reasons", "exceeds_recompile_limit"
    return (  # the other names are those before torch 2.7
        reasons if hasattr(convert_frame, reasons) else "get_and_maybe_log_recompilation_reason",
        limit if hasattr(convert_frame, limit) else "exceeds_cache_size_limit",
    )


def shape_inference(stage_class: type) -> str | None:
    """Names the method that runs a stage on uninitialised inputs. Older versions use zeros."""
    name = "_forward_metadata_inference"
    return name if hasattr(stage_class, name) else None


def fsdp_parameter_groups(state: Any) -> list[Any]:
    """A state of `fully_shard` has one group or none before torch 2.11, and then a list."""
    if hasattr(state, "_fsdp_param_groups"):
        return state._fsdp_param_groups
    return [state._fsdp_param_group] if state._fsdp_param_group else []


def is_autograd_compiled() -> bool:
    """Compiled autograd traces the hooks of the graph's nodes."""
    module = sys.modules.get("torch._dynamo.compiled_autograd")
    return getattr(module, "compiled_autograd_enabled", False)


def keep_dynamo_out_of_callees() -> None:
    """Before torch 2.7 Dynamo cannot skip a function's callees, so each of ours is marked."""
    frames = sys.modules["torch"]._C._dynamo.eval_frame
    if not hasattr(frames, "set_code_exec_strategy"):
        for name, module in list(sys.modules.items()):
            if name.startswith("distlog."):
                for code in _own_code(module):
                    frames.skip_code(code)


def _own_code(value: Any) -> Iterator[types.CodeType]:
    """Yields the code of a module, class or function of distlog's, and all that it defines."""
    inner: list[Any] = []
    if isinstance(value, types.CodeType):
        yield value
        inner = list(value.co_consts)
    elif isinstance(value, types.ModuleType | type):
        home = getattr(value, "__module__", value.__name__)
        inner = [item for item in vars(value).values() if getattr(item, "__module__", "") == home]
    elif callable(value):
        inner = [getattr(value, "__code__", None), getattr(value, "__wrapped__", None)]
    for item in inner:
        yield from _own_code(item)


def pipeline_argument_reader(utils: Any) -> tuple[Any, str]:
    """The owner and name of what follows a module's arguments back to the batch."""
    if hasattr(utils, "_get_node_args"):  # before TorchRec 1.3
        return utils, "_get_node_args"
    return utils.NodeArgsHelper, "get_node_args"


def itep_collections(module: Any) -> list[Any]:
    """TorchRec 1.1 prunes only bags."""
    sequences = getattr(module, "ITEPEmbeddingCollection", None)
    return [module.ITEPEmbeddingBagCollection, *filter(None, [sequences])]


def learning_rate(kernel: Any) -> float:
    """Returns a fused kernel's rate, which is on the host. FBGEMM 1.1 has no method for it."""
    if hasattr(kernel, "get_learning_rate"):
        return kernel.get_learning_rate()
    return kernel.optimizer_args.learning_rate


def store_on_socket(listen_fd: int, host: str, port: int, timeout: datetime.timedelta) -> Any:
    """Hosts a TCPStore. In torch 2.6, only the server without libuv takes a bound socket."""
    serve = functools.partial(
        sys.modules["torch.distributed"].TCPStore,
        host,
        port,
        is_master=True,
        wait_for_workers=False,
        timeout=timeout,
        master_listen_fd=listen_fd,
    )
    try:
        return serve()
    except NotImplementedError:
        return serve(use_libuv=False)


def queues_of(store: Any) -> Any:
    """Something with TCPStore's `queue_push` and `queue_pop`, which came with torch 2.8."""
    return store if hasattr(store, "queue_push") else NumberedKeys(store)


class NumberedKeys:
    """Queues made of a counter and a key for each item. Each queue has one reader."""

    def __init__(self, store: Any) -> None:
        self._store = store
        self._popped: dict[str, int] = {}

    def queue_push(self, name: str, item: bytes) -> None:
        self._store.set(f"{name}/{self._store.add(name, 1)}", item)

    def queue_pop(self, name: str) -> bytes:
        """Raises the store's own error when its timeout has passed."""
        deadline = time.monotonic() + self._store.timeout.total_seconds()
        last_to_skip = self._popped.get(name, 0) + _MOST_LOST_PUSHES
        while True:
            number = self._popped.get(name, 0) + 1
            was_announced = self._store.add(name, 0) >= number
            try:
                self._store.wait([f"{name}/{number}"], datetime.timedelta(0, _LOST_PUSH_SECONDS))
            except RuntimeError:
                if was_announced and number <= last_to_skip:  # its sender died in mid-push
                    self._popped[name] = number
                elif time.monotonic() > deadline:
                    raise
                continue
            self._popped[name] = number
            item = self._store.get(f"{name}/{number}")
            self._store.delete_key(f"{name}/{number}")
            return item
