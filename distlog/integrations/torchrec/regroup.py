"""Records each KTRegroupAsDict. Its `forward` is left alone, as TorchScript needs."""

import sys
from typing import Any

from distlog.events.tensors import Regroup
from distlog.integrations.torch import root_model
from distlog.recording.guard import guarded
from distlog.recording.integration import Integration
from distlog.recording.patching import wrap
from distlog.recording.recorder import active
from distlog.recording.torch_versions import never_compile


def _attach(module: Any) -> None:
    is_compiling = sys.modules["torch"].compiler.is_compiling
    record = never_compile(guarded(_record))

    def recording(fused: bool | None) -> Any:
        def wrapper(original: Any) -> Any:
            def method(self: Any, *args: Any, **kwargs: Any) -> Any:
                result = original(self, *args, **kwargs)
                if not is_compiling():
                    record(self, (*args, *kwargs.values()), fused)
                return result

            return method

        return wrapper

    wrap(module.KTRegroupAsDict, "__init__", recording(None))
    # One of these runs once, at the first call, when TorchRec has waited for the inputs itself.
    wrap(module.KTRegroupAsDict, "_init_fbgemm_regroup", recording(True))
    wrap(module.KTRegroupAsDict, "_init_regroup", recording(False))


def _record(regroup: Any, arguments: tuple[Any, ...], fused: bool | None) -> None:
    inputs = [] if fused is None else arguments[0]
    active().emit(
        Regroup(
            groups=list(zip(regroup._keys, map(list, regroup._groups), strict=True)),
            module=None if fused is None else root_model.path_of(regroup),
            inputs=[list(zip(kt.keys(), kt.length_per_key(), strict=True)) for kt in inputs],
            fused=fused,
        )
    )


INTEGRATION = Integration("torchrec.regroup", {"torchrec.modules.regroup": _attach})
