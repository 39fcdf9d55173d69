"""The table of the batches that were fingerprinted."""

from distlog.events.learning import Batch
from distlog.merge.tables import Table

# Equal batches of several ranks are one event, so only `seq` has each rank's own order.
BATCHES = Table(
    "batches",
    (Batch,),
    """SELECT attempt, rank, coalesce(step, 0) AS step, e.fingerprint, e.epoch,
        coalesce(e.replicas, '') AS replicas, e.samples, e.tokens
    FROM (SELECT *, unnest(ranks) AS rank, unnest(seqs) AS seq,
        from_json(data, '{"fingerprint": "BIGINT", "replicas": "VARCHAR",
        "epoch": "BIGINT", "samples": "BIGINT", "tokens": "BIGINT"}') AS e FROM events)
    ORDER BY attempt, rank, step, seq""",
)
