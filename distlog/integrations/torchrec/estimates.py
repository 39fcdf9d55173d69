"""Copies the numbers out of the planner's topology and sharding options."""

from typing import Any

from distlog.events.sharding import Estimate, Option, Placement, Shards, Storage, Topology, pack
from distlog.integrations.torchrec import describe


def storage(item: Any) -> Storage:
    if item is None:
        return Storage()
    return Storage(
        hbm_bytes=int(item.hbm), ddr_bytes=int(item.ddr), ssd_bytes=int(getattr(item, "ssd", 0))
    )


def per_rank(topology: Any) -> list[Storage]:
    ranks = [storage(device.storage) for device in topology.devices]
    return ranks[:1] if ranks.count(ranks[0]) == len(ranks) else ranks


def topology(item: Any) -> Topology:
    named_fields = ("world_size", "local_world_size", "compute_device")
    bandwidths = {name: getattr(item, name) for name in ("intra_host_bw", "inter_host_bw")}
    return Topology(
        **{name: getattr(item, name) for name in named_fields},
        capacity=per_rank(item),
        settings=describe.settings(item, skip=(*named_fields, "created_by_factory")) | bandwidths,
    )


def placement(option: Any) -> Placement:
    shards = (
        Shards(
            rank=-1 if shard.rank is None else shard.rank,
            offsets=[int(offset) for offset in shard.offset],
            sizes=[int(size) for size in shard.size],
            estimate=_estimate(shard),
        )
        for shard in option.shards
    )
    return Placement(
        name=option.name,
        module=option.path,
        sharding_type=option.sharding_type,
        compute_kernel=option.compute_kernel,
        shards=pack(shards),
    )


def _estimate(shard: Any) -> Estimate:
    perf = shard.perf
    return Estimate(
        storage=storage(shard.storage),
        total_ms=float(perf.total) if perf else 0.0,
        terms_ms={term: float(ms) for term, ms in vars(perf).items()} if perf else {},
    )


def option(item: Any) -> Option:
    stored = [shard.storage for shard in item.shards if shard.storage]
    times = [shard.perf.total for shard in item.shards if shard.perf]
    return Option(
        sharding_type=item.sharding_type,
        compute_kernel=item.compute_kernel,
        shard_count=len(item.shards),
        storage=Storage(
            hbm_bytes=int(sum(s.hbm for s in stored)),
            ddr_bytes=int(sum(s.ddr for s in stored)),
            ssd_bytes=int(sum(getattr(s, "ssd", 0) for s in stored)),
        ),
        largest_shard=storage(max(stored, key=lambda s: s.hbm + s.ddr, default=None)),
        total_ms=float(sum(times)),
        slowest_shard_ms=float(max(times, default=0)),
    )
