"""Finds the tables that are left in a model after TorchRec has sharded it."""

import sys
from collections.abc import Iterator
from typing import Any

from distlog.events.tables import Unsharded, UnshardedTable
from distlog.integrations.torch import holdings
from distlog.integrations.torchrec import describe
from distlog.recording.guard import guarded
from distlog.recording.recorder import active

_DTYPES = {"float32": "FP32", "float16": "FP16", "bfloat16": "BF16"}  # TorchRec's names


@guarded
def record(model: Any, call: int) -> None:
    if tables := list(_tables(model, "", set())):
        active().emit(Unsharded(call=call, tables=tables))


def _tables(module: Any, path: str, seen: set[int]) -> Iterator[UnshardedTable]:
    module = holdings.unwrapped(module)
    if id(module) in seen or holdings.is_a(module, "ShardedModule"):
        return
    seen.add(id(module))
    nn = sys.modules["torch"].nn
    if configs := describe.own_configs(module):
        yield from (_of_collection(module, path, config) for config in configs)
    elif isinstance(module, nn.Embedding | nn.EmbeddingBag):
        yield _of_torch(module, path)
    else:
        for name, child in module.named_children():
            yield from _tables(child, f"{path}.{name}" if path else name, seen)


def _of_collection(collection: Any, path: str, config: Any) -> UnshardedTable:
    holders = (
        held for name, held in collection.named_modules() if name.endswith(f".{config.name}")
    )
    return UnshardedTable(
        name=config.name,
        module=path,
        module_type=type(collection).__name__,
        rows=int(config.num_embeddings),
        dim=int(config.embedding_dim),
        dtype=describe.value(config.data_type),
        features=list(config.feature_names),
        weight_bytes=_whole_bytes(getattr(next(holders, None), "weight", None)),
    )


def _of_torch(table: Any, path: str) -> UnshardedTable:
    dtype = describe.value(table.weight.dtype)
    return UnshardedTable(
        name=path,
        module=path.rpartition(".")[0],
        module_type=type(table).__name__,
        rows=int(table.num_embeddings),
        dim=int(table.embedding_dim),
        dtype=_DTYPES.get(dtype, dtype),
        weight_bytes=_whole_bytes(table.weight),
    )


def _whole_bytes(weight: Any) -> int | None:
    is_tensor = isinstance(weight, sys.modules["torch"].Tensor)
    if not is_tensor or holdings.is_piece(weight) or weight.ndim != 2:
        return None
    return int(weight.numel() * weight.itemsize)
