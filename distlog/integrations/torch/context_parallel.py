"""Notes the ranks that split each sequence among them, and fingerprints what they split."""

import sys
from typing import Any

from distlog.events.layout import WholeBatch
from distlog.integrations.torch import batches, holdings, layout
from distlog.integrations.torch.tensors import leaves
from distlog.recording.integration import Integration
from distlog.recording.patching import before_eager, wrap
from distlog.recording.recorder import active

_MODULES = (
    "torch.distributed.tensor.experimental._context_parallel._attention",
    "torch.distributed.tensor.experimental._attention",  # before torch 2.10
)


def _attach(module: Any) -> None:
    # Every way to shard a batch ends there. The older module lives on beside the newer.
    if module.__name__ == _MODULES[0] or _MODULES[0] not in sys.modules:
        wrap(module, "_context_parallel_buffers", before_eager(_see))


def _see(mesh: Any, buffers: Any, *args: Any, **kwargs: Any) -> None:
    steps = active().steps
    if steps.count and not steps.compared and layout.built.context:
        return
    layout.note_context(holdings.mesh_ranks(mesh))
    with leaves.unseen():
        batches.record_fingerprint(buffers, WholeBatch(fingerprint=0), steps.number)


INTEGRATION = Integration("torch.context_parallel", {_MODULES: _attach})
