"""Writes what a plan's constraints add to the script's, as the file of DISTLOG_CONSTRAINTS."""

import json
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from distlog.analysis.plans import SourcedPlan
from distlog.analysis.plans.step_cost import expected_cost, step_cost
from distlog.events.advice import ConstraintsFile, Prediction, TableAdvice
from distlog.replan.search import Replanned
from distlog.store.files import replace_file


def file_of(run: str, recorded: SourcedPlan, result: Replanned, override: bool) -> ConstraintsFile:
    predicted = None
    if result.balance_before:
        before, after = round(result.balance_before, 4), round(result.best.balance, 4)
        predicted = Prediction(run=run, balance_before=before, balance_after=after)
        now, then = step_cost(recorded.plan), expected_cost(result.best.replayed.sourced, recorded)
        if now and then:
            predicted.step_ms_before = round(now.step_ms, 2)
            predicted.step_ms_after = round(then.step_ms, 2)
    earlier = recorded.given.file if recorded.given else ConstraintsFile()
    if result.constraints is None:
        return replace(earlier, predicted=predicted)
    tables = {}
    for name, fields in result.constraints.items():
        new, old = _flat(fields), _flat(recorded.constraints_of_script.get(name, {}))
        if added := {field: value for field, value in new.items() if value and value != old[field]}:
            tables[name] = TableAdvice(**added)
    batch_size = result.best.replayed.wanted.batch_size
    is_the_scripts = batch_size == recorded.plan.batch_size and not earlier.batch_size
    return ConstraintsFile(
        predicted=predicted,
        override=override,
        sets_replicas=result.sets_replicas,
        batch_size=None if is_the_scripts else batch_size,
        tables=tables,
    )


def save(path: Path, file: ConstraintsFile) -> None:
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
