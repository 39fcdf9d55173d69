"""This event says that a model is trained in the mode that is meant for evaluation."""

from typing import ClassVar

from distlog.events.codec import Payload


class EvalMode(Payload, kw_only=True):
    """A model that was trained in training mode is in `eval()` mode at a sampled update."""

    kind: ClassVar[str] = "torch.eval_mode"
    model: str  # its class
    layers: list[str]  # the classes of its layers that act otherwise in that mode
