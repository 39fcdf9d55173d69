"""Explains a failed planner call: what did not fit where, and the least change that helps."""

import heapq
import math
from typing import Any, NamedTuple

from distlog.analysis.plans.shapes import of_rank
from distlog.analysis.plans.why import has_no_option
from distlog.analysis.wording import count, listing, size
from distlog.events.sharding import (
    Candidates,
    Option,
    PlannerCall,
    Storage,
    Topology,
)

_SHOWN_TABLES = 5
_AS_LEAN = 1.05  # an option with up to this many times the least bytes counts as equally lean
_WORDS = {"hbm_bytes": ("HBM", "hbm_cap"), "ddr_bytes": ("host memory", "ddr_cap")}


class Shortfall(NamedTuple):
    summary: str
    tables: list[str]
    evidence: list[str]
    advice: str


def explain(call: PlannerCall) -> Shortfall:
    assert call.error
    if stuck := [table for table in call.candidates if has_no_option(call, table)]:
        return _no_option(call, stuck)
    if call.topology and call.reservation and call.error.type == "PlannerError":
        if not call.reservation.available:
            return _reservation_too_large(call, call.topology)
        if found := _no_room(call, call.topology):
            return found
    last_error = call.error.message.rpartition("Last planner error:")[2].strip()
    return Shortfall(
        f"{call.error.type}: {call.error.message.strip().partition(chr(10))[0]}",
        [],
        ["The recorded sizes do not show what failed to fit.", last_error[:2000]],
        "`distlog replan` with a larger --hbm or --world-size shows whether a lack of memory is the"
        " cause.",
    )


def _no_option(call: PlannerCall, stuck: list[Candidates]) -> Shortfall:
    device = call.topology.compute_device if call.topology else "this device"
    if bare := [table.name for table in stuck if not any(table.offered.values())]:
        return Shortfall(
            f"the sharder offers no way to shard {listing(bare)} on {device}.",
            bare,
            ["No constraint is the cause: a sharder's options depend on the device."],
            "Plan for another compute_device, or place those tables with"
            " construct_module_sharding_plan.",
        )
    evidence = []
    for table in stuck[:_SHOWN_TABLES]:
        given = call.constraints.get(table.name, {})
        asked = [f"{k}={given[k]}" for k in ("sharding_types", "compute_kernels") if k in given]
        offered = "; ".join(f"{kind} ({', '.join(ks)})" for kind, ks in table.offered.items())
        evidence.append(
            f"{table.name} has {' and '.join(asked)}. On {device}, the sharder offers: {offered}."
        )
    names = [table.name for table in stuck]
    return Shortfall(
        f"the constraints leave {listing(names)} no way to be sharded on {device}.",
        names,
        evidence,
        f"Allow one of the offered options, as in {names[0]!r}:"
        f" ParameterConstraints({_on_offer(stuck[0], call.constraints.get(names[0], {}))}).",
    )


def _on_offer(table: Candidates, given: dict[str, Any]) -> str:
    """Keeps the kernel that was asked for if it can, else the sharding type."""
    pairs = [(kind, kernel) for kind, kernels in table.offered.items() for kernel in kernels]
    kind, kernel = max(
        pairs,
        key=lambda pair: (
            pair[1] in (given.get("compute_kernels") or ()),
            pair[0] in (given.get("sharding_types") or ()),
            pair[1] == "fused",
            pair[0] == "table_wise",
        ),
    )
    kernels = f", compute_kernels={[kernel]}" if given.get("compute_kernels") else ""
    return f"sharding_types={[kind]}{kernels}"


def reserved_share(call: PlannerCall, tier: str) -> float:
    """TorchRec's percentage applies to HBM alone."""
    given = call.reservation.policy.settings.get("percentage") if call.reservation else None
    return float(given) if tier == "hbm_bytes" and isinstance(given, float | int) else 0.0


def reserved_bytes(call: PlannerCall, tier: str, rank: int = 0) -> int:
    """Returns the bytes that the reservation took beyond its percentage."""
    if not (call.reservation and call.topology):
        return 0
    if not (available := call.reservation.available):
        parts = (call.reservation.dense, call.reservation.inputs)
        return sum(getattr(part, tier) for part in parts if part)
    capacity = getattr(of_rank(call.topology.capacity, rank), tier)
    left = getattr(of_rank(available, rank), tier)
    return int((1 - reserved_share(call, tier)) * capacity) - int(left)


def _reservations(call: PlannerCall, topology: Topology, tier: str) -> str:
    assert call.reservation
    capacity, share = getattr(topology.capacity[0], tier), reserved_share(call, tier)
    fixed, parts = reserved_bytes(call, tier), []
    if share:
        parts.append(f"{size(capacity * share)} ({share:.0%})")
    if call.reservation.dense and fixed:
        parts.append(f"{size(getattr(call.reservation.dense, tier))} for the dense part")
        parts.append(f"{size(getattr(call.reservation.inputs or Storage(), tier))} for inputs")
    elif fixed:
        parts.append(size(fixed))
    taken = f"{call.reservation.policy.name} took {listing(parts)}" if parts else "none is reserved"
    return f"A rank has {size(capacity)} of {_WORDS[tier][0]}, of which {taken}."


def _capacity_for(call: PlannerCall, tier: str, needed: int) -> str:
    capacity = (needed + reserved_bytes(call, tier)) / max(1 - reserved_share(call, tier), 0.01)
    shift = 30 if capacity > 8 << 30 else 20
    return f"Topology({_WORDS[tier][1]}={math.ceil(capacity / (1 << shift))} << {shift})"


def _reservation_too_large(call: PlannerCall, topology: Topology) -> Shortfall:
    tier = "hbm_bytes"
    usable = getattr(topology.capacity[0], tier) * (1 - reserved_share(call, tier))
    return Shortfall(
        f"the reservation alone takes {size(reserved_bytes(call, tier) - usable)} more HBM than a"
        " rank has, before any table is placed.",
        [],
        [_reservations(call, topology, tier)],
        "Lower the batch size, pass dense_tensor_estimate if the dense part is sharded too, or give"
        f" the ranks more memory than {_capacity_for(call, tier, 0)}.",
    )


def _leanest(options: list[Option], tier: str) -> Option:
    """Picks the option with the smallest shards among those that take about the least memory."""
    least = min(getattr(option.storage, tier) for option in options)
    close = [option for option in options if getattr(option.storage, tier) <= least * _AS_LEAN]
    return min(close, key=lambda option: getattr(option.largest_shard, tier))


def _fullest_rank(options: list[Option], tier: str, ranks: int) -> int:
    """Packs the shards, the largest first, each onto the emptiest rank."""
    everywhere = [option for option in options if option.shard_count == ranks]
    loads = [sum(getattr(option.largest_shard, tier) for option in everywhere)] * ranks
    pieces = [
        getattr(option.largest_shard, tier)
        for option in options
        if option.shard_count != ranks
        for _ in range(option.shard_count)
    ]
    for piece in sorted(pieces, reverse=True):
        heapq.heapreplace(loads, loads[0] + piece)
    return int(max(loads))


def _demands(call: PlannerCall, topology: Topology) -> list[tuple[str, dict[str, Option]]]:
    """Lists, for each kind of memory, the leanest option of each table that it has to hold."""
    assert call.reservation
    tables = {table.name: table.options for table in call.candidates if table.options}
    if topology.compute_device == "cpu":
        return [
            (
                "ddr_bytes",
                {name: _leanest(options, "ddr_bytes") for name, options in tables.items()},
            )
        ]
    room = sum(rank.hbm_bytes for rank in call.reservation.available)
    room *= topology.world_size // len(call.reservation.available)
    least = {name: _leanest(options, "hbm_bytes") for name, options in tables.items()}
    room -= sum(option.storage.hbm_bytes for option in least.values())
    on_host = {}
    for name in sorted(tables, key=lambda name: -least[name].storage.ddr_bytes):
        resident = [o.storage.hbm_bytes for o in tables[name] if not o.storage.ddr_bytes]
        if (more := min(resident, default=math.inf) - least[name].storage.hbm_bytes) <= room:
            room -= int(more)
        elif least[name].storage.ddr_bytes:
            on_host[name] = _leanest([o for o in tables[name] if o.storage.ddr_bytes], "ddr_bytes")
    return [("hbm_bytes", least), ("ddr_bytes", on_host)]


def _no_room(call: PlannerCall, topology: Topology) -> Shortfall | None:
    assert call.reservation
    ranks = topology.world_size
    for tier, chosen in _demands(call, topology):
        room = max(getattr(rank, tier) for rank in call.reservation.available)
        needed = _fullest_rank(list(chosen.values()), tier, ranks)
        if needed > room:
            return _describe(call, topology, tier, chosen, room, needed)
    return None


def _describe(
    call: PlannerCall,
    topology: Topology,
    tier: str,
    chosen: dict[str, Option],
    room: int,
    needed: int,
) -> Shortfall:
    ranks, memory = topology.world_size, _WORDS[tier][0]
    whole = {name: getattr(option.storage, tier) for name, option in chosen.items()}
    piece = {name: getattr(option.largest_shard, tier) for name, option in chosen.items()}
    by_size = sorted(chosen, key=lambda name: -whole[name])
    oversized = [name for name in by_size if piece[name] > room]
    named = oversized or [name for name in by_size if whole[name] >= whole[by_size[0]] / 10]
    demand, supply = sum(whole.values()), room * ranks
    summary = (
        f"the fullest rank would need {size(needed)} of {memory} and has {size(room)} for tables,"
        f" {size(needed - room)} too little."
    )
    if oversized:
        verb = "fits" if len(oversized) == 1 else "fit"
        summary = f"{listing(oversized)} {verb} on no rank; {summary}"
    evidence = [
        f"The tables need {size(demand)} in all, and {count(ranks, 'rank')} have {size(supply)}"
        + (
            f": {size(demand - supply)} too little."
            if demand > supply
            else ", but the shards cannot be packed into them."
        ),
        _reservations(call, topology, tier),
    ]
    for name in named[:_SHOWN_TABLES]:
        option = chosen[name]
        over = f", {size(piece[name] - room)} more than a rank has" if name in oversized else ""
        shape = f"{option.sharding_type}, {option.compute_kernel}"
        evidence.append(
            f"{name} needs {size(whole[name])}; {shape}, {size(piece[name])} a shard{over}."
        )
    if tier == "ddr_bytes" and topology.compute_device != "cpu":
        evidence.append("These tables go to host memory once HBM is full.")
    return Shortfall(summary, named, evidence, _advice(call, tier, chosen, room, needed, oversized))


def _advice(
    call: PlannerCall,
    tier: str,
    chosen: dict[str, Option],
    room: int,
    needed: int,
    oversized: list[str],
) -> str:
    assert call.topology
    ways = [f"The smallest capacity that would fit is {_capacity_for(call, tier, needed)}."]
    demand = sum(getattr(option.storage, tier) for option in chosen.values())
    ranks = max(math.ceil(demand / max(room, 1)), call.topology.world_size)
    held = [n for n in oversized if call.constraints.get(n, {}).get("sharding_types")]
    if room > 0 and ranks > call.topology.world_size:
        split = f", with {listing(oversized)} split further" if oversized else ""
        ways.append(f"With the present capacity, the plan needs at least {ranks} ranks{split}.")
    elif held:
        ways.append(f"Or widen sharding_types for {listing(held)}, so that they can be split.")
    kernels = any("compute_kernels" in call.constraints.get(name, {}) for name in chosen)
    if tier == "hbm_bytes" and kernels:
        ways.append("Or allow the kernel fused_uvm_caching, which keeps a table in host memory.")
    return " ".join([*ways, "`distlog replan --hbm SIZE --world-size N` tries a change."])
