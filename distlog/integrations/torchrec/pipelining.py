"""Records which sharded modules a pipeline overlaps, and what keeps it from the others."""

import sys
import weakref
from collections.abc import Iterator
from typing import Any

from distlog.events.measured import Pipelining
from distlog.integrations.torch.tensors import leaves
from distlog.recording.guard import guarded
from distlog.recording.integration import Integration
from distlog.recording.patching import after, wrap
from distlog.recording.recorder import active
from distlog.recording.torch_versions import pipeline_argument_reader

_FREE = ("getattr", "getitem", "get", "__getitem__")  # a pipeline can follow these into a batch
_computed_by: dict[str, str] = {}
_recorded: weakref.WeakSet[Any] = weakref.WeakSet()


def _attach(utils: Any) -> None:
    wrap(*pipeline_argument_reader(utils), after(_note))


def _note(result: Any, *args: Any, **kwargs: Any) -> None:
    node = next(given for given in (*args, *kwargs.values()) if type(given).__name__ == "Node")
    found = result[1]  # how many of its arguments come straight from the batch
    if found != len(node.args) + len(node.kwargs):
        _computed_by[node.target] = next(_computations(node), "code in forward")


def _computations(node: Any) -> Iterator[str]:
    for source in node.all_input_nodes:
        name = getattr(source.target, "__name__", str(source.target))
        if source.op == "placeholder" or name in _FREE:
            yield from _computations(source)
        else:
            forms = {"call_module": "the module {}", "call_method": ".{}()", "get_attr": "self.{}"}
            yield forms.get(source.op, "{}()").format(name)


@guarded
def record_once(pipeline: Any) -> None:
    """Records the overlap after `progress()`, by when the pipeline has rewritten its model."""
    if INTEGRATION.is_disabled:
        return
    overlapped, model = vars(pipeline).get("_pipelined_modules"), vars(pipeline).get("_model")
    if overlapped is None or model is None or pipeline in _recorded:
        return
    _recorded.add(pipeline)
    if isinstance(model, sys.modules["torchrec.distributed"].DistributedModelParallel):
        model = model.module
    modules = dict(_sharded_modules(model, ""))
    done = [path for path, module in modules.items() if any(module is m for m in overlapped)]
    rest = [path for path in modules if path not in done]
    active().emit(
        Pipelining(
            pipeline=type(pipeline).__name__,
            pipelined=done,
            computed_by={path: _computed_by[path] for path in rest if path in _computed_by},
            untraced=[path for path in rest if path not in _computed_by],
        )
    )
    _computed_by.clear()


def batches_ahead(pipeline: Any, module: Any, features: Any) -> int:
    """Returns how many steps ahead of the current one a pipeline is sending this batch."""
    if pipeline is None or "forward" not in vars(module):  # it replaces that where it overlaps
        return 0
    queued = list(vars(pipeline).get("batches") or ())
    for index, batch in reversed(list(enumerate(queued))):
        if any(leaf is features for *_, leaf in leaves.leaves(batch)):
            return index
    return int(len(queued) > 1)  # the model derives its features from the batch


def _sharded_modules(module: Any, path: str) -> Iterator[tuple[str, Any]]:
    if isinstance(module, sys.modules["torchrec.distributed.types"].ShardedModule):
        yield path, module
        return
    for name, child in module.named_children():
        yield from _sharded_modules(child, f"{path}.{name}" if path else name)


INTEGRATION = Integration(
    "torchrec.pipelining", {"torchrec.distributed.train_pipeline.utils": _attach}
)
