"""The table of the batches that were fingerprinted."""

from distlog.events.learning import Batch
from distlog.merge.tables import Table

BATCHES = Table(
    "batches",
    (Batch,),
    """SELECT attempt, unnest(ranks) AS rank, coalesce(step, 0) AS step, e.fingerprint, e.epoch,
        coalesce(e.replicas, '') AS replicas, e.samples, e.tokens
    FROM (SELECT *, from_json(data, '{"fingerprint": "BIGINT", "replicas": "VARCHAR",
        "epoch": "BIGINT", "samples": "BIGINT", "tokens": "BIGINT"}') AS e FROM events)
    ORDER BY attempt, rank, row""",
)
