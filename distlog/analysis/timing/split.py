"""Each rank's wall time in parts, its steps, and the lines responsible."""

import collections
import math
import statistics
from collections.abc import Iterable, Iterator

import msgspec

from distlog.analysis.failures import endings
from distlog.analysis.failures.rank_ending import Ending
from distlog.analysis.layout import axes
from distlog.analysis.record import Record
from distlog.analysis.timing import stretches
from distlog.analysis.timing.stretches import Stretch
from distlog.events.timing import (
    COMMUNICATION,
    COMPUTE,
    DATA,
    DEVICE,
    HOST,
    IN_A_STEP,
    OTHER,
    PARTS,
)

STARTUP = "startup"
SHOWN_PARTS = (STARTUP, "data", "communication", "compute", "evaluation", "checkpoint", "other")
PAUSES = (STARTUP, "evaluation", "checkpoint")  # the parts that are no part of a step
Spent = dict[str, float]  # ms, by the names in SHOWN_PARTS
_TAIL = 0.95


class RankTime(msgspec.Struct, kw_only=True):
    rank: int
    steps: int
    wall_ms: float
    spent_ms: Spent
    unrecorded_ms: float  # counted under other: its last moments, or what the byte budget removed
    clock: str  # of the parts within a step
    # The rest leave out the first step, evaluation and checkpoints.
    median_step_ms: float | None
    p95_step_ms: float | None
    max_step_ms: float | None
    samples_per_second: float | None
    step_ms: Spent  # the mean step
    phases_ms: dict[str, float]  # of a TorchRec pipeline's sampled steps


class Period(msgspec.Struct, kw_only=True):
    """The mean of the ranks."""

    first_step: int
    last_step: int
    step_ms: Spent  # evaluation and checkpoints included


class CodeLine(msgspec.Struct, kw_only=True):
    line: str
    part: str
    ranks: list[int]  # on which it was seen
    ms: float  # the mean of those


class Split(msgspec.Struct, kw_only=True):
    attempt: int
    ranks: list[RankTime]
    lines: list[CodeLine]
    samples_per_second: float | None = None  # of the whole job

    @property
    def median_step_ms(self) -> float | None:
        return _middle(rank.median_step_ms for rank in self.ranks)

    @property
    def p95_step_ms(self) -> float | None:
        return _middle(rank.p95_step_ms for rank in self.ranks)

    @property
    def spent_ms(self) -> Spent:
        return mean_of([rank.spent_ms for rank in self.ranks])

    @property
    def step_ms(self) -> Spent:
        return mean_of([rank.step_ms for rank in self.ranks if rank.median_step_ms is not None])

    @property
    def phases_ms(self) -> Spent:
        return mean_of([rank.phases_ms for rank in self.ranks if rank.phases_ms])

    @property
    def clock_text(self) -> str:
        if any(rank.clock == DEVICE for rank in self.ranks):
            return "The parts of a step are by the GPU's clock, and all else by the host's."
        return "All times are by the host's clock."


def by_attempt(record: Record) -> dict[int, Split]:
    return {one.number: _split(record, one.number) for one in record.manifest.attempts}


def of_last_attempt(record: Record) -> Split:
    return record.derived(by_attempt)[record.manifest.attempts[-1].number]


def mean_of(splits: list[Spent]) -> Spent:
    names = dict.fromkeys(name for one in splits for name in one)
    return {name: sum(one.get(name, 0) for one in splits) / len(splits) for name in names}


def mean_step(steady: list[Stretch]) -> Spent:
    return {PARTS[part]: stretches.ms_a_step(steady, part) for part in IN_A_STEP}


def own_ms(step_ms: Spent) -> float:
    """All ranks' steps take as long. The slowest rank is the one that waits least."""
    return sum(step_ms.values()) - step_ms[PARTS[COMMUNICATION]]


def sample_rate(steady: list[Stretch]) -> float | None:
    """One rank's samples a second."""
    samples, stepping_ms = sum(s.samples for s in steady), sum(s.stepping_ms for s in steady)
    return samples / stepping_ms * 1000 if samples and stepping_ms else None


def named(stretch: Stretch) -> Spent:
    spent = {STARTUP: 0.0} | dict(zip(PARTS, stretch.spent_ms, strict=True))
    if stretch.is_startup:
        for part in (OTHER, COMPUTE, COMMUNICATION):
            spent[STARTUP] += spent[PARTS[part]]
            spent[PARTS[part]] = 0
    return {name: spent[name] for name in SHOWN_PARTS}


def periods(record: Record, attempt: int, most: int) -> list[Period]:
    """Equal spans of steps, without the first step."""
    ranks = record.derived(stretches.by_attempt)[attempt].values()

    def timed() -> Iterator[Stretch]:
        return (s for of_rank in ranks for s in of_rank if s.lengths_ms and not s.is_startup)

    if not (spans := {(one.first_step, one.steps) for one in timed()}):
        return []
    first = min(start for start, _ in spans)
    last = max(start + max(count - 1, 0) for start, count in spans)
    width = math.ceil((last - first + 1) / most)
    spent = collections.defaultdict[int, list[float]](lambda: [0.0] * len(PARTS))
    steps = collections.Counter[int]()
    for one in timed():
        begin, end = one.first_step - first, one.first_step - first + one.steps
        for place in range(begin // width, (end - 1) // width + 1):
            inside = min(end, (place + 1) * width) - max(begin, place * width)
            steps[place] += inside
            for part, ms in enumerate(one.spent_ms):
                spent[place][part] += ms * inside / one.steps
    return [
        Period(
            first_step=first + place * width,
            last_step=min(first + (place + 1) * width - 1, last),
            step_ms={n: spent[place][PARTS.index(n)] / steps[place] for n in SHOWN_PARTS[1:]},
        )
        for place in sorted(steps)
    ]


def phases_by_rank(record: Record, attempt: int) -> dict[int, Spent]:
    """Returns the mean step's phases: a pipeline's own, or else forward, backward and the like."""
    found = {}
    for rank, timed in record.derived(stretches.by_attempt)[attempt].items():
        steady = [one.window for one in [s for s in timed if s.is_steady] or timed]
        plain = _divided([w.phases_ms for w in steady], sum(w.steps for w in steady))
        found[rank] = _pipeline_phases(timed) or plain
    return found


def _pipeline_phases(timed: list[Stretch]) -> Spent:
    sampled = [one for one in timed if one.window.pipeline_steps > 0]
    windows = [one.window for one in [s for s in sampled if not s.is_startup] or sampled]
    return _divided([w.pipeline_ms for w in windows], sum(w.pipeline_steps for w in windows))


def _divided(sums: list[Spent], steps: int) -> Spent:
    return {name: ms * len(sums) / steps for name, ms in mean_of(sums).items()} if steps else {}


def _middle(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return statistics.median(known) if known else None


def _split(record: Record, attempt: int) -> Split:
    by_rank = record.derived(stretches.by_attempt)[attempt]
    outcomes = record.derived(endings.by_attempt)
    ended = next(one for one in outcomes if one.attempt.number == attempt).ranks
    ranks = [_of_rank(rank, timed, _last_seen(ended.get(rank))) for rank, timed in by_rank.items()]
    layout = record.derived(axes.by_attempt)[attempt]
    rate = layout.samples({rank.rank: rank.samples_per_second for rank in ranks})
    return Split(attempt=attempt, ranks=ranks, lines=_lines(by_rank), samples_per_second=rate)


def _last_seen(ending: Ending | None) -> float:
    """Returns when a rank was last seen, if it had no chance to record its last window."""
    seen = ending and not ending.finished and ending.state and ending.state.snapshot
    return seen.us / 1e6 if seen else 0


def _of_rank(rank: int, timed: list[Stretch], last_seen: float) -> RankTime:
    spent = dict.fromkeys(SHOWN_PARTS, 0.0)
    for one in timed:
        for name, ms in named(one).items():
            spent[name] += ms
    steps, recorded_ms = sum(one.steps for one in timed), sum(spent.values())
    lived_ms = (max(timed[-1].end, last_seen) - timed[0].end) * 1000 + timed[0].total_ms
    unrecorded_ms = max(lived_ms - recorded_ms, 0)
    spent[PARTS[OTHER]] += unrecorded_ms + (0 if steps else spent.pop(STARTUP))
    steady = [one for one in timed if one.is_steady]
    spent = {name: round(spent.get(name, 0), 3) for name in SHOWN_PARTS}
    return RankTime(
        rank=rank,
        steps=steps,
        wall_ms=round(sum(spent.values()), 3),
        spent_ms=spent,
        unrecorded_ms=round(unrecorded_ms),
        clock=DEVICE if any(one.clock == DEVICE for one in timed) else HOST,
        median_step_ms=stretches.step_quantile(steady, 0.5),
        p95_step_ms=stretches.step_quantile(steady, _TAIL),
        max_step_ms=stretches.step_quantile(steady, 1),
        samples_per_second=sample_rate(steady),
        step_ms=mean_step(steady),
        phases_ms=_pipeline_phases(timed),
    )


def _lines(by_rank: stretches.ByRank) -> list[CodeLine]:
    """Returns the lines outside the model, the costliest first."""
    found = collections.defaultdict[stretches.Line, dict[int, float]](dict)
    for rank, timed in by_rank.items():
        for line, ms in stretches.lines_ms(s for s in timed if not s.is_startup).items():
            if line[0] in (DATA, OTHER):
                found[line][rank] = ms
    lines = [
        CodeLine(line=line, part=PARTS[part], ranks=list(ms), ms=sum(ms.values()) / len(ms))
        for (part, line), ms in found.items()
    ]
    return sorted(lines, key=lambda one: -one.ms)
