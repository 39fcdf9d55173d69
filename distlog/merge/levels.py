"""An event's log level: for an event in hand, and the same rule as SQL over the merged rows."""

from typing import Any

from distlog.settings import LEVELS

_HANDLED, _RAISED, _OTHER = "WARNING", "ERROR", "EVENT"
_UNKNOWN = LEVELS["INFO"]


def level_of(kind: str, data: Any) -> tuple[str, int]:
    name = _OTHER
    if kind == "log":
        name = str(data.get("level"))
        if name not in LEVELS and type(data.get("levelno")) is int:  # one of the user's own
            return name, data["levelno"]
    elif kind == "job.exception":
        name = _HANDLED if data.get("origin") == "handling" else _RAISED
    return name, LEVELS.get(name, _UNKNOWN)


def _number_of(name_sql: str) -> str:
    return f"CASE {name_sql} {' '.join(f'WHEN {n!r} THEN {no}' for n, no in LEVELS.items())} END"


_NAMED = _number_of("data ->> 'level'")
NAME_SQL = f"""CASE kind WHEN 'log' THEN data ->> 'level' WHEN 'job.exception'
    THEN if((data ->> 'origin') = 'handling', '{_HANDLED}', '{_RAISED}') ELSE '{_OTHER}' END"""
# The merge stores this as the column `level`, so that a filter need not parse each log line.
STORED_SQL = f"""CASE WHEN kind = 'log' THEN coalesce(
    {_NAMED}, TRY_CAST(data ->> 'levelno' AS INTEGER), {_UNKNOWN}) END"""
NUMBER_SQL = f"coalesce(level, {_number_of(NAME_SQL)}, {_UNKNOWN})"
