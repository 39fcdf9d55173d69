"""Writes what a plan's constraints add to the script's, as the file of DISTLOG_CONSTRAINTS."""

import json
from pathlib import Path
from typing import Any

import msgspec

from distlog.analysis.plans import SourcedPlan
from distlog.analysis.plans.shapes import lookup_balance
from distlog.events.advice import ConstraintsFile, Prediction, TableAdvice
from distlog.replan.search import Trial
from distlog.store.files import replace_file


def save(path: Path, run: str, recorded: SourcedPlan, best: Trial, override: bool) -> None:
    wanted = best.replayed.wanted
    tables = {}
    for name, fields in wanted.constraints.items():
        new, old = _flat(fields), _flat(recorded.constraints_of_script.get(name, {}))
        if added := {field: value for field, value in new.items() if value != old.get(field)}:
            tables[name] = TableAdvice(**added)
    before = lookup_balance(recorded.plan) or 1
    file = ConstraintsFile(
        predicted=Prediction(
            run=run, balance_before=round(before, 3), balance_after=round(best.balance, 3)
        ),
        override=override,
        batch_size=wanted.batch_size,
        tables=tables,
    )
    replace_file(path, _text(file).encode())


def _flat(fields: dict[str, Any]) -> dict[str, Any]:
    cache = {"cache_load_factor": (fields.get("cache_params") or {}).get("load_factor")}
    return {name: (fields | cache).get(name) for name in TableAdvice.__struct_fields__}


def _text(file: ConstraintsFile) -> str:
    """Writes the file as JSON, with one line for each table."""

    def line(name: str, value: Any) -> str:
        return json.dumps({name: value}, ensure_ascii=False)[1:-1]

    fields = {"format": file.format, "override": file.override} | msgspec.to_builtins(file)
    tables = ",\n".join(f"    {line(*item)}" for item in fields.pop("tables", {}).items())
    head = "".join(f"  {line(*item)},\n" for item in fields.items())
    return f'{{\n{head}  "tables": {{\n{tables}\n  }}\n}}\n'
