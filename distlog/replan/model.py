"""Rebuilds the recorded tables on the meta device, with sharders that offer what they offered."""

import collections
import types
from typing import Any

import torch
import torchrec
from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder

from distlog.events.sharding import PlannerCall, TableConfig

_PLANNING_PARAMS = ("cache_load_factor", "prefetch_pipeline")


def build(call: PlannerCall, replaced: list[str]) -> tuple[Any, list[Any]]:
    searched = {(c.module, c.name) for c in call.candidates if c.options}
    by_module = collections.defaultdict(list)
    for table in call.tables:
        if not searched or (table.module, table.name) in searched:
            by_module[table.module].append(table)
    offered = {table.module: table.offered for table in call.candidates}
    root, sharders = torch.nn.Module(), []
    for path, tables in by_module.items():
        collection = _collection(tables)
        sharders.append(_sharder(collection, offered.get(path), _settings(call, tables[0])))
        root = _mount(root, path, collection)
        if "Tower" in tables[0].module_type:
            replaced.append(
                f"{tables[0].module_type} {path} with plain tables, which may go to different ranks"
            )
    replaced += [
        f"the sharder {sharder.name} with one of TorchRec's that has the same sharding types and"
        " kernels"
        for sharder in call.sharders
        if not sharder.module.startswith("torchrec.")
    ]
    return root, sharders


def _mount(root: Any, path: str, collection: Any) -> Any:
    if not path:
        return collection
    *parents, name = path.split(".")
    holder = root
    for parent in parents:
        holder = holder._modules.setdefault(parent, torch.nn.Module())
    holder._modules[name] = collection
    return root


def _collection(tables: list[TableConfig]) -> Any:
    pooled = tables[0].pooling is not None
    base = torchrec.EmbeddingBagCollection if pooled else torchrec.EmbeddingCollection
    config = torchrec.EmbeddingBagConfig if pooled else torchrec.EmbeddingConfig
    configs = [
        config(
            name=table.name,
            num_embeddings=table.rows,
            embedding_dim=table.dim,
            feature_names=table.features,
            data_type=torchrec.DataType(table.dtype),
        )
        for table in tables
    ]
    # A class of its own, since the planner finds a module's sharder by the name of its class.
    # The enumerator also looks for a feature processor there.
    collection_class = type(f"{tables[0].module_type}{id(tables)}", (base,), {})
    # The planner does not see the weights of a collection inside one.
    hidden = "FeatureProcessed" in tables[0].module_type
    weighted = {"is_weighted": tables[0].weighted and not hidden} if pooled else {}
    collection = collection_class(tables=configs, device=torch.device("meta"), **weighted)
    held = collection.embedding_bags if pooled else collection.embeddings
    for table in tables:
        if table.optimizer:
            homes = (torch.optim, torchrec.optim)
            known = [
                getattr(home, table.optimizer) for home in homes if hasattr(home, table.optimizer)
            ]
            # The planner counts any optimizer that it does not know like Adagrad.
            held[table.name].weight._optimizer_classes = known[:1] or [torch.optim.Adagrad]
    return collection


def _settings(call: PlannerCall, table: TableConfig) -> dict[str, Any]:
    matching = [sharder for sharder in call.sharders if sharder.name == table.sharder]
    return matching[0].settings if matching else {}


def _sharder(collection: Any, offered: dict[str, list[str]] | None, settings: Any) -> Any:
    pooled = isinstance(collection, torchrec.EmbeddingBagCollection)
    members: dict[str, Any] = {"module_type": type(collection)}
    if offered is not None:
        members["sharding_types"] = lambda self, device: list(offered)
        members["compute_kernels"] = lambda self, kind, device: offered.get(kind, [])
    base = EmbeddingBagCollectionSharder if pooled else EmbeddingCollectionSharder
    fused = settings.get("fused_params") or {}
    return type(base.__name__, (base,), members)(
        fused_params={name: fused[name] for name in _PLANNING_PARAMS if name in fused},
        qcomm_codecs_registry={
            operation: types.SimpleNamespace(forward=_codec(forward), backward=_codec(backward))
            for operation, (forward, backward) in (
                settings.get("qcomm_codecs_registry") or {}
            ).items()
        }
        or None,
    )


def _codec(dtype: str) -> Any:
    return types.SimpleNamespace(quantized_dtype=getattr(torch, dtype))
