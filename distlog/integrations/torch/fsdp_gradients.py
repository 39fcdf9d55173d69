"""Names the parameters that `fully_shard` leaves out of a reduction, since they got no gradient.

FSDP packs whatever gradients a rank has, so ranks with different ones add up unrelated values.
"""

import weakref
from typing import Any

from distlog.events.layout import MissingGradients
from distlog.events.ranks import encode_ranks
from distlog.integrations.torch import holdings
from distlog.recording.integration import Integration
from distlog.recording.patching import before_eager, subscribe, wrap
from distlog.recording.recorder import active
from distlog.recording.torch_versions import FSDP2_STATE

_MOST_EVENTS = 200  # all ranks may drop other layers in every step


class _Reduced:
    """What was last reduced of one group of parameters."""

    def __init__(self, group: Any) -> None:
        self.group = weakref.ref(group)
        self.ids: list[int] = []
        self.missing: list[str] = []


_by_parameter: dict[int, _Reduced] = {}  # by the id of FSDP's object for a parameter
_events = 0


def _attach(module: Any) -> None:
    subscribe(module.FSDPParamGroup, "lazy_init", after=_follow)
    wrap(module, "foreach_reduce", before_eager(_before_reduction))


def _follow(result: object, group: Any, *args: Any, **kwargs: Any) -> None:
    _by_parameter.update(dict.fromkeys(map(id, group.fsdp_params), _Reduced(group)))


def _before_reduction(parameters: Any, *args: Any, **kwargs: Any) -> None:
    """Runs for each group in every step, and only compares two short lists."""
    global _events
    ids = list(map(id, parameters))
    reduced = _by_parameter.get(ids[0]) if ids else None
    if not reduced or ids == reduced.ids or not (group := reduced.group()):
        return
    reduced.ids = ids
    trained = [one for one in group.fsdp_params if one.sharded_param.requires_grad]
    missing = [str(one._param_fqn) for one in trained if id(one) not in ids]
    if missing != reduced.missing and _events < _MOST_EVENTS:
        reduced.missing, _events = missing, _events + 1
        ranks = encode_ranks(holdings.mesh_ranks(group.mesh_info.mesh))
        first = str(group.fsdp_params[0]._param_fqn)
        active().observe(MissingGradients(first_parameter=first, ranks=ranks, names=missing))


_MODULES = tuple(name.replace("_fsdp_state", "_fsdp_param_group") for name in FSDP2_STATE)
INTEGRATION = Integration("torch.fsdp_gradients", {_MODULES: _attach})
