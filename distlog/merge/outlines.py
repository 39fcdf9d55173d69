"""Chooses between an outline and the events that it stands for, so that nothing counts twice."""

from distlog.events.outlines import Outline
from distlog.merge.database import Connection

_IS_OUTLINE = f"kind = '{Outline.kind}' AND key IS NOT NULL"


def resolve(db: Connection) -> None:
    """In the table `lines`, events stay if all are there. Otherwise their outline replaces them."""
    if not db.execute(f"SELECT 1 FROM lines WHERE {_IS_OUTLINE} LIMIT 1").fetchall():
        return
    db.execute(
        f"""
        -- An outline is written again as it grows, and the longest one counts.
        CREATE TABLE outlines AS
        SELECT writer, seq, data->>'of_kind' AS of_kind,
            TRY_CAST(data->>'first_seq' AS BIGINT) AS first_seq,
            TRY_CAST(data->>'last_seq' AS BIGINT) AS last_seq,
            TRY_CAST(data->>'events' AS BIGINT) AS events
        FROM lines WHERE {_IS_OUTLINE} AND json_type(data, 'data') = 'OBJECT'
            AND of_kind IS NOT NULL
        QUALIFY row_number() OVER (PARTITION BY writer, first_seq ORDER BY last_seq DESC, seq) = 1;

        CREATE TABLE covered AS
        SELECT detail.writer, detail.seq, outlines.seq AS outline_seq,
            count(*) OVER (PARTITION BY detail.writer, outlines.seq) >= events AS is_whole
        FROM (
            SELECT writer, seq, kind FROM lines
            WHERE key IS NOT NULL AND kind IN (SELECT of_kind FROM outlines)
        ) detail ASOF JOIN outlines ON detail.writer = outlines.writer
            AND detail.kind = of_kind AND detail.seq <= last_seq
        WHERE detail.seq >= first_seq;

        DELETE FROM outlines
        WHERE (writer, seq) IN (SELECT writer, outline_seq FROM covered WHERE is_whole);
        DELETE FROM lines
        WHERE (writer, seq) IN (SELECT writer, seq FROM covered WHERE NOT is_whole);

        UPDATE lines SET kind = of_kind, data = (data->'data')::VARCHAR FROM outlines
        WHERE lines.writer = outlines.writer AND lines.seq = outlines.seq;
        DELETE FROM lines WHERE {_IS_OUTLINE};
        DROP TABLE covered;
        DROP TABLE outlines"""
    )
