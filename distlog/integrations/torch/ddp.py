"""Takes a DistributedDataParallel for the root model."""

from typing import Any

from distlog.integrations.torch import root_model
from distlog.recording.integration import Integration


def _attach(module: Any) -> None:
    root_model.adopt_after_init(module.DistributedDataParallel)


INTEGRATION = Integration("torch.ddp", {"torch.nn.parallel.distributed": _attach})
