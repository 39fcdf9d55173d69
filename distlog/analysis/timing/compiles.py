"""The table of torch.compile's work, and what it cost after a function's first compile."""

from typing import NamedTuple

from distlog.analysis.record import Record
from distlog.events.compiling import Compilation
from distlog.merge.database import literal
from distlog.merge.tables import Table

# Compiles in a function's first step are its warm-up, as for the layers that share one `forward`.
COMPILES = Table(
    "compiles",
    (Compilation,),
    r"""SELECT attempt, rank, step, e.name, e.number, e.guard, e.site,
        if(isfinite(e.duration_ms), greatest(e.duration_ms, 0), 0) AS ms,
        coalesce(e.is_deferred, false) AS is_deferred,
        regexp_replace(e.guard, '( == |\. expected ).*', '') AS guarded,
        e.number > 0 AND step > min(step) OVER (PARTITION BY attempt, rank, e.name) AS is_again
    FROM (SELECT attempt, unnest(ranks) AS rank, coalesce(step, -1) AS step, from_json(data, '{
        "name": "VARCHAR", "number": "BIGINT", "duration_ms": "DOUBLE", "guard": "VARCHAR",
        "site": "VARCHAR", "is_deferred": "BOOLEAN"}') AS e FROM events)""",
)


class Recompiled(NamedTuple):
    """One function, on the rank that compiled it again in the most steps."""

    name: str
    ranks: list[int]  # all on which it was compiled again as often as was asked for
    compiles: int
    first_step: int  # in which it was compiled again
    last_step: int
    guard: str | None  # the latest of the guard that failed most often
    site: str | None


class LoneCompile(NamedTuple):
    """Some ranks compiled in a step, and at least as many did not."""

    step: int
    ranks: list[int]
    ms: float
    name: str  # of the function that took longest
    guard: str | None


def recompiled(record: Record, attempt: int, one_guard: int, any_guard: int) -> list[Recompiled]:
    """Lists the functions that a rank compiled again in so many steps, the costliest first."""
    query = f"""
        WITH again AS (FROM compiles WHERE attempt = {attempt} AND is_again AND NOT is_deferred),
        by_guard AS (
            SELECT name, rank, count(DISTINCT step) AS steps, arg_max(guard, number) AS guard
            FROM again GROUP BY name, rank, guarded
        ), commonest AS (
            SELECT name, rank, max(steps) AS guard_steps, arg_max(guard, steps) AS guard
            FROM by_guard GROUP BY name, rank
        ), by_rank AS (
            SELECT name, rank, count(DISTINCT step) AS steps, max(number) + 1 AS compiled,
                min(step) AS first_step, max(step) AS last_step, sum(ms) AS ms, max(site) AS site
            FROM again GROUP BY name, rank
        )
        SELECT name, list(rank ORDER BY rank), unnest(first(
            (compiled, first_step, last_step, guard, site) ORDER BY steps DESC, rank))
        FROM by_rank JOIN commonest USING (name, rank)
        WHERE guard_steps >= {one_guard} OR steps >= {any_guard}
        GROUP BY name ORDER BY max(ms) DESC, name"""
    return [Recompiled(*row) for row in record.select(COMPILES, query)]


def recompiling_ms(record: Record, attempt: int, names: list[str]) -> float:
    """Adds up the time for these functions, in each step on the rank that took longest."""
    query = f"""SELECT sum(ms) FROM (SELECT max(ms) AS ms FROM (
            SELECT step, sum(ms) AS ms FROM compiles
            WHERE attempt = {attempt} AND is_again AND name IN ({", ".join(map(literal, names))})
            GROUP BY step, rank
        ) GROUP BY step)"""
    return record.number(COMPILES, query)


def longest_alone(record: Record, attempt: int, ranks: int, since: int) -> LoneCompile | None:
    """Looks at the steps from `since` on. `ranks` is the size of the job."""
    query = f"""
        SELECT step, list(rank ORDER BY rank), max(ms) AS longest_ms, arg_max(name, ms),
            arg_max_null(guard, ms)
        FROM (
            SELECT step, rank, sum(ms) AS ms, arg_max(name, ms) AS name,
                arg_max_null(guard, ms) AS guard
            FROM compiles WHERE attempt = {attempt} AND step >= {since} GROUP BY step, rank
        ) GROUP BY step HAVING count(*) <= {ranks / 2} ORDER BY longest_ms DESC, step LIMIT 1"""
    return next((LoneCompile(*row) for row in record.select(COMPILES, query)), None)


def totals(record: Record, attempt: int) -> tuple[int, int]:
    """Returns the number of functions, and that of their compiles on the rank with the most."""
    query = f"""SELECT count(*), coalesce(sum(compiled), 0) FROM (
        SELECT max(number) + 1 AS compiled FROM compiles WHERE attempt = {attempt} GROUP BY name)"""
    return next(record.select(COMPILES, query), (0, 0))
