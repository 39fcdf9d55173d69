"""Copies plain data out of TorchRec's objects. Nothing here keeps a module or a tensor."""

import dataclasses
import enum
import inspect
from collections.abc import Iterator, Mapping
from typing import Any

from distlog.events.codec import SCALARS
from distlog.events.sharding import Component, TableConfig

_MAX_DEPTH, _MAX_ITEMS = 5, 4096


def value(item: Any, depth: int = 0) -> Any:
    """Turns a setting into plain data, and any other object into the name of its class."""
    kind = type(item)
    if kind in SCALARS:
        return item
    if isinstance(item, enum.Enum):
        return item.value if isinstance(item.value, str) else item.name
    if isinstance(item, float | int):
        return float(item) if isinstance(item, float) else int(item)
    if kind.__module__ == "torch" and kind.__name__ in ("device", "dtype"):
        return str(item).removeprefix("torch.")
    if inspect.isclass(item) or inspect.isroutine(item):
        return {"class" if inspect.isclass(item) else "function": item.__qualname__}
    if depth < _MAX_DEPTH:
        if isinstance(item, Mapping) and len(item) <= _MAX_ITEMS:
            return {str(value(key)): value(entry, depth + 1) for key, entry in item.items()}
        if isinstance(item, list | tuple) and len(item) <= _MAX_ITEMS:
            return [value(entry, depth + 1) for entry in item]
        if dataclasses.is_dataclass(item):
            return {"class": kind.__name__, **changed_fields(item, depth + 1)}
    return {"class": kind.__name__}


def changed_fields(item: Any, depth: int = 0) -> dict[str, Any]:
    """Returns the fields of a dataclass that differ from their defaults."""
    changed = {}
    for field in dataclasses.fields(item):
        default = field.default_factory() if callable(field.default_factory) else field.default
        described = value(getattr(item, field.name), depth)
        if default is dataclasses.MISSING or described != value(default, depth):
            changed[field.name] = described
    return changed


def settings(item: Any, skip: tuple[str, ...] = ()) -> dict[str, Any]:
    """Returns the constructor's arguments, which TorchRec keeps as `name` or `_name`."""
    held = getattr(item, "__dict__", {})
    classes: Any = type(item).__mro__
    codes = [getattr(inspect.unwrap(cls.__init__), "__code__", None) for cls in classes]
    names = [n for c in codes if c for n in c.co_varnames[1 : c.co_argcount + c.co_kwonlyargcount]]
    return {
        name: value(held[key])
        for name in names
        for key in (name, f"_{name}")
        if key in held and name not in skip
    }


def component(item: Any) -> Component:
    # The planner event has these once, for all its components.
    found = settings(item, skip=("topology", "constraints"))
    if hasattr(item, "shardable_parameters"):
        found |= _inner_fused_params(item)
        if codecs := getattr(item, "qcomm_codecs_registry", None):
            found["qcomm_codecs_registry"] = {
                operation: [value(side.quantized_dtype) for side in (pair.forward, pair.backward)]
                for operation, pair in codecs.items()
            }
    return Component(name=type(item).__name__, module=type(item).__module__, settings=found)


def _inner_fused_params(sharder: Any) -> dict[str, Any]:
    """ITEP's and ZCH's sharders leave the tables to a sharder inside them."""
    for candidate in (sharder, *vars(sharder).values()):
        if hasattr(candidate, "shardable_parameters") and getattr(candidate, "fused_params", None):
            return {"fused_params": value(candidate.fused_params)}
    return {}


def own_configs(module: Any) -> list[Any]:
    """Returns the configs of a collection's tables, and nothing for any other module."""
    for method in ("embedding_bag_configs", "embedding_configs"):
        if hasattr(type(module), method) and type(module).__name__ != "ManagedCollisionCollection":
            return list(getattr(module, method)())
    return []


def configs(module: Any) -> Iterator[tuple[Any, Any]]:
    """Yields each table's config with its collection, also from inside ITEP, ZCH or a tower."""
    if found := own_configs(module):
        yield from ((config, module) for config in found)
        return
    for child in module.children():
        yield from configs(child)


def tables(module: Any, path: str, sharder: Any) -> list[TableConfig]:
    parameters = sharder.shardable_parameters(module)
    remapped = _remapped(module)
    found = {}
    for config, owner in configs(module):
        optimizers = getattr(parameters.get(config.name), "_optimizer_classes", None)
        method, logical_rows = remapped.get(config.name, (None, None))
        found[config.name] = TableConfig(
            name=config.name,
            module=path,
            module_type=type(module).__name__,
            sharder=type(sharder).__name__,
            rows=int(config.num_embeddings),
            dim=int(config.embedding_dim),
            dtype=value(config.data_type),
            features=list(config.feature_names),
            pooling=value(getattr(config, "pooling", None)),
            weighted=bool(hasattr(type(owner), "is_weighted") and owner.is_weighted()),
            optimizer=optimizers[0].__name__ if optimizers else None,
            logical_rows=logical_rows,
            remapped_by=method,
        )
    return list(found.values())


def _remapped(module: Any) -> dict[str, tuple[str, int | None]]:
    if itep := getattr(module, "_itep_module", None):
        sizes = itep.table_name_to_unpruned_hash_sizes
        return {name: ("itep", int(rows)) for name, rows in sizes.items()}
    if collection := getattr(module, "_managed_collision_collection", None):
        modules = collection._managed_collision_modules
        return {
            # With a hash function in front, any id will do.
            name: (
                "zch",
                None if getattr(zch, "_input_hash_func", None) else zch.input_size() or None,
            )
            for name, zch in modules.items()
        }
    return {}


def shardable_modules(
    module: Any, sharders: Mapping[type, Any], path: str = ""
) -> Iterator[tuple[str, Any, Any]]:
    if sharder := sharders.get(type(module)):
        yield path, module, sharder
        return
    for name, child in module.named_children():
        yield from shardable_modules(child, sharders, f"{path}.{name}" if path else name)


def kernels(lookups: Any) -> Iterator[tuple[list[Any], Any]]:
    """Yields a rank's FBGEMM kernels, each with the shards that it holds."""
    for lookup in lookups:
        while type(lookup).__name__ == "DistributedDataParallel":
            lookup = lookup.module
        for batched in getattr(lookup, "_emb_modules", ()):
            yield batched._config.embedding_tables, batched.emb_module


def shard_offsets(table: Any) -> list[int]:
    metadata = table.local_metadata  # None for a data-parallel table
    return [int(offset) for offset in metadata.shard_offsets] if metadata else [0, 0]


def itep_bytes_an_id(itep: Any) -> int:
    return itep.address_lookup.itemsize + itep.row_util.itemsize
