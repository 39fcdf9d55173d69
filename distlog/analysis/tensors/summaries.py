"""Reads the summaries of watched tensors, and the regroupings of embeddings."""

import contextlib
import fnmatch
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import msgspec

from distlog.analysis.record import Record
from distlog.analysis.wording import at_step, listing
from distlog.events.tensors import KeepLimit, Regroup, Tensors, Watching
from distlog.store.files import open_regular
from distlog.store.layout import RunError


class TensorSummary(msgspec.Struct, kw_only=True):
    """min, max, mean and std (of the population) are over the finite values."""

    attempt: int
    step: int
    rank: int
    module: str
    name: str  # where in the module's output, such as "" or "[0]" or "[user_id]"
    call: int  # a module may be called several times in a step
    gradient: bool
    shape: list[int]
    dtype: str
    min: int | float | None
    max: int | float | None
    mean: float | None
    std: float | None
    zeros: int
    nans: int
    infinities: int
    kept: str | None  # the path of its safetensors file

    @property
    def label(self) -> str:
        again = f" call {self.call + 1}" if self.call else ""
        return f"{self.module}{self.name}{again}{' grad' if self.gradient else ''}"

    def load(self) -> Any:
        """Loads the tensor itself, as a torch.Tensor on CPU."""
        if not self.kept:
            raise RunError(
                f"{self.label} was not kept at step {self.step}: set DISTLOG_WATCH_KEEP to a size,"
                " and on several nodes join their directories with `distlog merge`."
            )
        from safetensors.torch import load

        # Not through a memory map, which on a network disk can end in SIGBUS.
        with open_regular(self.kept) as file:
            return load(file.read())["tensor"]


class Regrouping(msgspec.Struct, kw_only=True):
    module: str | None
    groups: dict[str, list[str]]
    widths: dict[str, int]  # by group
    inputs: list[list[tuple[str, int]]]
    fused: bool | None  # None where it was never called outside compiled code


def tensors(
    record: Record,
    modules: Iterable[str] = ("*",),
    ranks: Sequence[int] = (),
    steps: tuple[int, int] | None = None,
) -> list[TensorSummary]:
    """Lists the summaries by attempt, step and rank, and then in the order of computing."""
    patterns, found = list(modules), []
    for attempt, step, rank, data in _in_rank_order(record, ranks, steps):
        if not any(fnmatch.fnmatchcase(data.module, pattern) for pattern in patterns):
            continue
        for item in data.tensors:
            fields = msgspec.structs.asdict(item)
            fields["kept"] = record.files.get(item.kept or "")
            found.append(
                TensorSummary(
                    attempt=attempt,
                    step=step,
                    rank=rank,
                    module=data.module,
                    call=data.call,
                    gradient=data.gradient,
                    **fields,
                )
            )
    return found


def _in_rank_order(
    record: Record, ranks: Sequence[int], steps: tuple[int, int] | None
) -> Iterator[tuple[int, int, int, Tensors]]:
    low, high = map(int, steps or (-(1 << 62), 1 << 62))
    wanted = f"rank IN {[int(rank) for rank in ranks]}" if ranks else "true"
    rows = record.rows_of(Tensors.kind)
    query = f"""SELECT attempt, step, rank, data FROM (
            SELECT attempt, step, data, unnest(ranks) AS rank, unnest(seqs) AS seq
            FROM {rows.source} WHERE kind = 'torch.tensors' AND step BETWEEN {low} AND {high}
        ) WHERE {wanted} ORDER BY attempt, step, rank, seq"""
    for attempt, step, rank, data in rows.fetch(query):
        with contextlib.suppress(msgspec.DecodeError):  # `incomplete` counts it
            yield attempt, step, rank, msgspec.json.decode(data, type=Tensors)


def watch_gaps(record: Record) -> list[str]:
    """Says what the user asked to watch and distlog could not see."""
    requests = [event.data for event in record.typed(Watching)]
    if not requests:
        return []
    query = (
        f"SELECT DISTINCT data ->> 'module' FROM {record.rows.source} WHERE kind = 'torch.tensors'"
    )
    seen = {module for (module,) in record.rows.fetch(query)}
    compiled = dict.fromkeys(path for request in requests for path in request.compiled)
    silent = dict.fromkeys(p for request in requests for p in request.modules if p not in seen)
    unmatched = dict.fromkeys(pattern for request in requests for pattern in request.unmatched)
    gaps = [f"The pattern {pattern!r} matches no module." for pattern in unmatched]
    if compiled:
        gaps.append(f"Hidden inside compiled code: {listing(compiled, most=8)}.")
    if silent:
        gaps.append(
            "Never seen, since they are inside compiled code or were not called:"
            f" {listing(silent, most=8)}."
        )
    if limits := record.typed(KeepLimit):
        gaps.append(
            f"DISTLOG_WATCH_KEEP ran out {at_step(limits[0].step)}; later tensors have no file."
        )
    return gaps


def regroupings(record: Record) -> list[Regrouping]:
    events = [event.data for event in record.typed(Regroup)]
    called = [event for event in events if event.fused is not None]
    never = [event for event in events if all(event.groups != other.groups for other in called)]
    found = []
    for event in {msgspec.json.encode(event): event for event in called + never}.values():
        widths = {key: width for keys in event.inputs for key, width in keys}
        totals = {name: sum(widths.get(k, 0) for k in keys) for name, keys in event.groups}
        found.append(
            Regrouping(
                module=event.module,
                groups=dict(event.groups),
                widths=totals if widths else {},
                inputs=event.inputs,
                fused=event.fused,
            )
        )
    return found
