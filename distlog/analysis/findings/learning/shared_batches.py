"""repeated_data: ranks get the same batches some steps apart, or a loader's workers all do."""

from collections.abc import Iterator

from distlog.analysis.findings import facts
from distlog.analysis.findings.check import Check, Scope, Stage
from distlog.analysis.findings.finding import WARNING, Finding
from distlog.analysis.record import Record
from distlog.analysis.training.batches import BATCHES
from distlog.analysis.wording import count
from distlog.events.passes import WorkerBatches
from distlog.events.ranks import name_ranks
from distlog.merge.tables import Table

_LEAST_BATCHES = 3  # fewer may be equal by chance, where a batch holds little
_NEARLY_ALL = 0.8
# Ranks may go round the same data, each from its own place. Then every one of them soon gets what
# another has had. In a fault, the one in front goes on to new batches for far longer than the
# others lag behind.
_LEAST_LEAD = 2
WORKER_BATCHES = Table(
    "worker_batches",
    (WorkerBatches,),
    """SELECT attempt, unnest(ranks) AS rank, step, unnest(from_json(data, '{"workers": "INTEGER",
        "fingerprints": ["BIGINT"], "dataset": "VARCHAR", "is_iterable": "BOOLEAN",
        "site": "VARCHAR"}')) FROM events""",
)
# `turn` counts a rank's batches, of which a step may have several. A batch that a rank gets again
# stands here only with its first turn.
_FOLLOWERS = f"""WITH numbered AS (
        SELECT *, row_number() OVER (PARTITION BY rank, step ORDER BY place) - 1 AS call
        FROM batches WHERE attempt = (SELECT max(attempt) FROM batches) AND replicas != ''),
    firsts AS (
        SELECT attempt, rank, replicas, fingerprint, min(step) AS step, min(turn) AS turn
        FROM (SELECT *, step * (max(call) OVER () + 1) + call AS turn FROM numbered) GROUP BY ALL),
    earlier AS (
        SELECT replicas, fingerprint, turn, lag(min(rank)) OVER same AS leader,
            turn - lag(turn) OVER same AS shift
        FROM firsts GROUP BY replicas, fingerprint, turn
        WINDOW same AS (PARTITION BY replicas, fingerprint ORDER BY turn)),
    linked AS (FROM firsts JOIN earlier USING (replicas, fingerprint, turn)),
    leads AS (
        SELECT replicas, max(lead) AS lead FROM (
            SELECT replicas, coalesce(min(turn) FILTER (shift > 0), max(turn)) - min(turn) AS lead,
            FROM linked GROUP BY replicas, rank) GROUP BY replicas),
    pairs AS (
        SELECT attempt, replicas, rank, leader, shift, count(*) AS equal, min(step) AS step
        FROM linked WHERE shift > 0 GROUP BY ALL HAVING count(*) >= {_LEAST_BATCHES})
    SELECT pairs.attempt, pairs.rank, leader, shift, equal, count(*), pairs.step
    FROM pairs JOIN leads USING (replicas)
        JOIN firsts AS behind ON behind.rank = pairs.rank
        JOIN firsts AS ahead ON ahead.rank = leader AND ahead.turn = behind.turn - shift
    WHERE lead > {_LEAST_LEAD} * shift
    GROUP BY ALL HAVING equal >= {_NEARLY_ALL} * count(*) ORDER BY pairs.rank, equal DESC"""


def find(record: Record) -> Iterator[Finding]:
    for finding in filter(None, [_from_each_worker(record), _shifted(record)]):
        yield finding.of_attempt(finding.attempt, len(record.manifest.attempts))


def _shifted(record: Record) -> Finding | None:
    if record.manifest.most_ranks < 2 or not (pairs := list(record.select(BATCHES, _FOLLOWERS))):
        return None
    attempt, rank, leader, shift, equal, compared, step = pairs[0]
    ranks = sorted({one for pair in pairs for one in pair[1:3]})
    later = count(shift, "batch")
    more = f" In all, {name_ranks(ranks)} share batches in this way." if len(ranks) > 2 else ""
    return Finding(
        code="repeated_data",
        severity=WARNING,
        ranks=ranks,
        step=step,
        attempt=attempt,
        summary=f"rank {rank} trains on the batches of rank {leader}, {later} later.",
        evidence=[
            f"{equal:,} of the {compared:,} compared batches were equal at that offset.{more}"
        ],
        advice="The ranks read one stream from different offsets, as when they share a seed. Give"
        " each rank its own seed, or its own part of the data.",
    )


def _from_each_worker(record: Record) -> Finding | None:
    """Finds workers that repeat each other: all deliver the same batch in each round of turns."""
    query = f"""WITH rounds AS (
            SELECT *, len(fingerprints) // workers AS rounds,
                [list_distinct(fingerprints[n * workers + 1 : (n + 1) * workers])
                    FOR n IN range(rounds)] AS by_round
            FROM worker_batches WHERE workers > 1),
        judged AS (
            SELECT *, rounds >= {_LEAST_BATCHES} AND len(flatten(by_round)) = rounds
                AND len(list_distinct(flatten(by_round))) = rounds AS is_repeated FROM rounds)
        SELECT attempt, list(DISTINCT rank) FILTER (is_repeated), workers, max(rounds),
            dataset, bool_or(is_iterable), site
        FROM judged GROUP BY attempt, workers, dataset, site
        HAVING 2 * count(DISTINCT rank) FILTER (is_repeated) > count(DISTINCT rank)
        ORDER BY attempt DESC, min(step) LIMIT 1"""
    if not (row := next(record.select(WORKER_BATCHES, query), None)):
        return None
    attempt, ranks, workers, rounds, dataset, is_iterable, site = row
    advice = (
        "Each worker has a copy of the dataset's random generator. Seed it in `worker_init_fn`."
    )
    if is_iterable:
        advice = (
            "Each worker runs the whole of the dataset's `__iter__`. Give each its own part, by"
            " the `id` and `num_workers` of `torch.utils.data.get_worker_info()`."
        )
    return Finding(
        code="repeated_data",
        severity=WARNING,
        ranks=sorted(ranks),
        attempt=attempt,
        summary=f"the loader of {name_ranks(ranks)} gives each batch {workers} times, once from"
        " each of its workers.",
        evidence=[
            f"Of the first {rounds * workers:,} batches of {dataset}, only {rounds} differ"
            + (f" ({site})." if site else ".")
        ],
        advice=advice,
    )


def _loaders(record: Record) -> facts.Lack | None:
    return facts.attached(record, "torch.loaders", "torch.passes")


def _compared(record: Record) -> str:
    return "no loader's workers repeated each other" if WorkerBatches.kind in record.kinds else ""


CHECK = Check(
    Stage.MODEL_QUALITY, find, {"repeated_data": Scope((facts.batches, _loaders), _compared)}
)
