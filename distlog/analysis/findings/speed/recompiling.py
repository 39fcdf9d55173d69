"""recompiling: torch.compile keeps compiling a function, or has given up on it."""

from collections.abc import Collection, Iterator
from typing import NamedTuple

from distlog.analysis.findings import facts
from distlog.analysis.findings.check import Check, Scope, Stage
from distlog.analysis.findings.finding import NOTE, WARNING, Finding
from distlog.analysis.record import Record
from distlog.analysis.timing import compiles
from distlog.analysis.timing.times import TIMES
from distlog.analysis.timing.wording import span
from distlog.analysis.wording import at_step, count, listing
from distlog.events.compiling import Compilation, CompileLimit
from distlog.events.ranks import name_ranks

# A healthy job compiles a function again for evaluation, for each size that turns out to vary, and
# for a batch of one. These are the fewest steps with a further compile that none of that explains.
_STEPS_FOR_ONE_GUARD, _STEPS_FOR_ANY_GUARD = 4, 7
# Dynamo compiles torch's own modules, such as nn.Sequential, through a function in this file.
_TORCHS_WRAPPER = "external_utils.py:"
_FIRST_FORMAT = 3  # earlier ones did not record compiles


class _Loss(NamedTuple):
    share: float  # of the time since the first step
    total_ms: float


_WORTH_SAYING = (_Loss(share=0.1, total_ms=500), _Loss(share=0.02, total_ms=300_000))


class _Steps(NamedTuple):
    """A rank's steps after its first."""

    first: int
    total_ms: float
    longest_ms: float


class _Culprit(NamedTuple):
    name: str
    ranks: list[int]
    step: int | None
    what: str  # how often it was compiled, and whether torch gave up
    guard: str | None
    site: str | None


def find(record: Record) -> Iterator[Finding]:
    attempt = record.manifest.attempts[-1].number
    repeated = compiles.recompiled(record, attempt, _STEPS_FOR_ONE_GUARD, _STEPS_FOR_ANY_GUARD)
    culprits = _given_up(record, attempt)
    names = [*culprits, *(one.name for one in repeated)]
    lost_ms = compiles.recompiling_ms(record, attempt, names) if names else 0
    if _is_worth_saying(record, lost_ms):
        for one in repeated:
            what = f"{one.compiles} times up to step {one.last_step}, and has not reached its limit"
            culprit = _Culprit(one.name, one.ranks, one.first_step, what, one.guard, one.site)
            culprits.setdefault(one.name, culprit)
    if culprits:
        yield _warning(record, list(culprits.values()), lost_ms)
    elif Compilation.kind in record.kinds:
        yield from _lone_compile(record, attempt)


def _given_up(record: Record, attempt: int) -> dict[str, _Culprit]:
    found: dict[str, _Culprit] = {}
    for event in record.typed(CompileLimit, attempt):
        limit = event.data
        what = f"{limit.compiles} times, and gave up {at_step(event.step)}, at its {limit.limit}"
        first = _Culprit(limit.name, [], event.step, what, limit.guard, limit.site)
        found.setdefault(limit.name, first).ranks.extend(event.ranks)
    return found


def _steps_by_rank(record: Record) -> dict[int, _Steps]:
    query = f"""SELECT rank, min(first_step), sum(total_ms), max(longest_ms) FROM times
        WHERE attempt = {record.manifest.attempts[-1].number} AND NOT is_startup AND steps > 0
        GROUP BY rank"""
    return {rank: _Steps(*rest) for rank, *rest in record.select(TIMES, query)}


def _share(record: Record, ms: float) -> float:
    total_ms = max((one.total_ms for one in record.derived(_steps_by_rank).values()), default=0)
    return min(ms / total_ms, 1) if total_ms else 0


def _is_worth_saying(record: Record, ms: float) -> bool:
    return any(ms >= one.total_ms and _share(record, ms) >= one.share for one in _WORTH_SAYING)


def _others_waited(record: Record, ranks: Collection[int], compile_ms: float) -> bool:
    """Judges by the length of the other ranks' steps, since on a GPU a host can wait anywhere."""
    by_rank = record.derived(_steps_by_rank)
    return any(by_rank[rank].longest_ms >= compile_ms / 2 for rank in by_rank.keys() - set(ranks))


def _warning(record: Record, culprits: list[_Culprit], lost_ms: float) -> Finding:
    attempt, (first, *others) = record.manifest.attempts[-1], culprits
    ranks = sorted({rank for one in culprits for rank in one.ranks})
    is_everyone = len(ranks) >= attempt.world_size
    where = "" if is_everyone else f"on {name_ranks(ranks)} alone, "
    is_wrapped = first.name.startswith(_TORCHS_WRAPPER)
    summary = f"{where}torch compiled {'a module' if is_wrapped else first.name} {first.what}."
    if share := _share(record, lost_ms):
        summary += f" Compiling again took {span(lost_ms)}, or {share:.0%} of the steps' time"
        alone = None if is_everyone else _longest_alone(record, attempt.number)
        has_waited = alone and _others_waited(record, ranks, alone.ms)
        summary += ", while the other ranks waited." if has_waited else "."
    summary += f" The failing guard: {first.guard}" if first.guard else " torch named no guard."
    evidence = [f"The compiled code is called at {first.site}."] if first.site else []
    if record.typed(CompileLimit, attempt.number):
        evidence.append(
            "After the limit, a call that fits none of the compiled graphs runs uncompiled."
        )
    if others:
        evidence.append(f"Also compiled again: {listing(one.name for one in others)}.")
    return Finding(
        code="recompiling",
        severity=WARNING,
        ranks=[] if is_everyone else ranks,
        step=first.step,
        attempt=attempt.number,
        summary=summary,
        evidence=evidence,
        advice=_advice(first.guard),
    )


def _advice(guard: str | None) -> str:
    if not guard:
        return "Call torch.compile once, outside the loop, and keep what it returns."
    if any(word in guard for word in ("size mismatch", "stride mismatch", ".size()")):
        return (
            "Pad the inputs to a few sizes, or let the size vary: leave out dynamic=False, or call"
            " torch._dynamo.mark_dynamic on the input."
        )
    return (
        "Keep the value that the guard checks constant, or pass it as a tensor."
        " TORCH_LOGS=recompiles shows every guard that fails."
    )


def _longest_alone(record: Record, attempt: int) -> compiles.LoneCompile | None:
    if not (by_rank := record.derived(_steps_by_rank)):
        return None
    since = min(one.first for one in by_rank.values())
    return compiles.longest_alone(record, attempt, len(by_rank), since)


def _lone_compile(record: Record, attempt: int) -> Iterator[Finding]:
    alone = _longest_alone(record, attempt)
    if not (alone and _is_worth_saying(record, alone.ms)):
        return
    if _others_waited(record, alone.ranks, alone.ms):
        yield Finding(
            code="recompiling",
            severity=NOTE,
            ranks=alone.ranks,
            step=alone.step,
            attempt=attempt,
            summary=f"at step {alone.step}, {name_ranks(alone.ranks)} alone compiled {alone.name}"
            f" for {span(alone.ms)}, while the other ranks waited.",
            evidence=[f"The failing guard: {alone.guard}"] if alone.guard else [],
            advice="To compile on all ranks at once, give them the same shapes in the same step.",
        )


def _compiles(record: Record) -> facts.Lack | None:
    return (
        facts.require(
            record.manifest.format >= _FIRST_FORMAT,
            "the version of distlog that recorded this run did not record compiles",
        )
        or facts.attached(record, "torch.compiling")
        or facts.applies(record, Compilation.kind in record.kinds, "the job compiled nothing")
    )


def _compared(record: Record) -> str:
    functions, compiled = compiles.totals(record, record.manifest.attempts[-1].number)
    return (
        "torch gave up on no function, and lost little time to recompiling, in"
        f" {count(compiled, 'compile')} of {count(functions, 'function')}"
    )


CHECK = Check(Stage.SPEED, find, {"recompiling": Scope((_compiles,), _compared)})
