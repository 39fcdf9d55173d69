"""What a release made public is still there.

surface.txt has one line for each name, argument, flag, variable, field and column. Lines are never
changed or removed. `python tests/released/test_surface.py` adds those of a new release.
"""

import importlib
import inspect
import json
import os
import pkgutil
import shutil
import tempfile
from pathlib import Path

import click
import msgspec
import pytest
import torch
from click.testing import CliRunner

import distlog
import distlog.events
from distlog import settings
from distlog.cli import distlog as commands
from distlog.export import exporters

PINNED = Path(__file__).with_name("surface.txt")
STORED = Path(__file__).parent.parent / "stored" / "format-1"
RUN_MEMBERS = ("events", "tensors", "sql")
# The keys below these are the job's own, such as its tables' names.
OPEN_ENDED = ("data", "hosts", "versions", "exit_codes", "settings", "arguments", "ids_per_sample")


def signature(name, function, defaults=True):
    yield name
    for position, given in enumerate(inspect.signature(function).parameters.values()):
        if given.kind in (given.POSITIONAL_ONLY, given.POSITIONAL_OR_KEYWORD):
            yield f"{name} takes {given.name} at position {position}"
        if given.kind in (given.KEYWORD_ONLY, given.POSITIONAL_OR_KEYWORD):
            yield f"{name} takes {given.name} by keyword"
        if given.kind in (given.VAR_POSITIONAL, given.VAR_KEYWORD):
            yield f"{name} takes any {given.kind.description} arguments"
        if given.default is not given.empty:
            yield f"{name} needs no {given.name}" + (f": {given.default!r}" if defaults else "")


def required(name, function):
    """As one line, so that a new argument with no default shows as a loss."""
    parameters = inspect.signature(function).parameters.values()
    named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    return f"{name} needs only ({', '.join(p.name for p in named if p.default is p.empty)})"


def fields(name, value):
    """The path of every field of a struct or of JSON, at any depth."""
    if isinstance(value, msgspec.Struct):
        value = msgspec.structs.asdict(value)
    if isinstance(value, list):
        for item in value:
            yield from fields(f"{name}[]", item)
    elif isinstance(value, dict):
        for key, item in value.items():
            yield f"{name}.{key}"
            if key not in OPEN_ENDED:
                yield from fields(f"{name}.{key}", item)


def python_names(run, other):
    public = {name: getattr(distlog, name) for name in distlog.__all__}
    public |= {f"testing.{n}": getattr(distlog.testing, n) for n in distlog.testing.__all__}
    public |= {f"Run.{name}": getattr(distlog.Run, name) for name in RUN_MEMBERS}
    for name, value in public.items():
        yield name
        if inspect.isfunction(value) or value in (distlog.Run, distlog.span):
            yield from signature(name, value)
            yield required(name, value)
    opened = distlog.load(run)
    yield from (f"Run.{name}" for name in dir(opened) if not name.startswith("_"))
    results = {"events()": opened.events(), "tensors()": opened.tensors()}
    results |= {name: getattr(opened, name) for name in ("plans", "evictions", "findings")}
    for name, result in results.items():
        yield from fields(f"Run.{name}", result)
    yield from signature("Run.tensors()[].load", results["tensors()"][0].load)


def flags(run, other):
    context = click.Context(commands)
    for name in commands.list_commands(context):
        yield name
        for position, given in enumerate(commands.get_command(context, name).params):
            if isinstance(given, click.Argument):
                yield f"{name} takes {given.nargs} at {position}, required: {given.required}"
            else:
                value = "" if given.is_flag else " VALUE"
                yield from (f"{name} {flag}{value}" for flag in given.opts)
    yield from (f"export --to {name}" for name in exporters())


def variables(run, other):
    for name in settings.Settings.__struct_fields__:
        if not settings.read({name: ""})[1]:
            yield f"DISTLOG_{name.upper()}"
    yield from (f"DISTLOG={word}" for word in settings.ON)


def plan_one_table():
    from torchrec import EmbeddingBagCollection, EmbeddingBagConfig
    from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
    from torchrec.distributed.planner import EmbeddingShardingPlanner, Topology

    table = EmbeddingBagConfig(1000, 16, name="t_item", feature_names=["item"])
    model = torch.nn.Sequential(EmbeddingBagCollection([table], device=torch.device("meta")))
    EmbeddingShardingPlanner(Topology(2, "cpu")).plan(model, [EmbeddingBagCollectionSharder()])


def json_fields(run, other):
    planned = distlog.testing.run_ranks(plan_one_table, 1, dir="planned").path
    calls = {name: [name, run] for name in ("runs", "show", "doctor", "logs", "events", "plan")}
    calls |= {name: [name, run] for name in ("evictions", "tensors")}
    later = shutil.copytree(STORED.with_name("format-2"), "later")
    calls |= {name: [name, later] for name in ("collectives", "ids", "metrics", "perf")}
    calls["plan --why"] = ["plan", planned, "--why", "t_item"]
    calls["replan"] = ["replan", planned]
    calls["diff"] = ["diff", run, other]
    calls["tensors --against"] = ["tensors", run, "--against", other]
    for name, call in calls.items():
        result = CliRunner().invoke(commands, [*map(str, call), "--json"], standalone_mode=False)
        assert not result.exception, f"{name}: {result.exception!r}"
        documents = result.stdout.splitlines() if name in ("logs", "events") else [result.stdout]
        for document in documents:
            yield from fields(f"{name} ", json.loads(document))
    yield from fields("manifest.json ", json.loads((other / "manifest.json").read_text()))


def event_fields(run, other):
    def of_type(name, kind):
        for field in getattr(kind, "fields", ()):
            yield f"{name}.{field.name}"
            yield from of_type(f"{name}.{field.name}", field.type)
        inner = [getattr(kind, part, None) for part in ("item_type", "value_type")]
        for part in [*filter(None, inner), *getattr(kind, "types", ())]:
            yield from of_type(name, part)

    for found in pkgutil.iter_modules(distlog.events.__path__, "distlog.events."):
        for value in vars(importlib.import_module(found.name)).values():
            if inspect.isclass(value) and isinstance(getattr(value, "kind", None), str):
                yield value.kind
                yield from of_type(f"{value.kind} ", msgspec.inspect.type_info(value))


def sql_columns(run, other):
    columns = distlog.load(run).sql("FROM information_schema.columns")
    return (f"{c['table_name']}.{c['column_name']} {c['data_type']}" for c in columns)


def torchx_options(run, other):
    import distlog_components

    for name in ("ddp", "report"):
        # The default image is TorchX's own, and changes with its version.
        yield from signature(name, getattr(distlog_components, name), defaults=False)
        yield required(name, getattr(distlog_components, name))


PARTS = (python_names, flags, variables, json_fields, event_fields, sql_columns, torchx_options)


def current(part):
    """With a second run whose plan and tensors differ, so that comparisons have every field."""
    run, other = (Path(shutil.copytree(STORED, Path(part.__name__, name))) for name in "ab")
    for spool in other.rglob("*.jsonl"):
        text = spool.read_text().replace('"compute_kernel":"fused"', '"compute_kernel":"dense"')
        text = text.replace('"nans":0', '"nans":1').replace('"dtype":"float32"', '"dtype":"half"')
        spool.write_text(text.replace('"python":"3.', '"python":"4.'))
    (other / "events.parquet").unlink()
    return {f"{part.__name__}: {line}" for line in part(run, other)}


@pytest.mark.parametrize("part", PARTS)
def test_nothing_that_was_released_is_gone(part):
    released = {line for line in PINNED.read_text().splitlines() if line.startswith(part.__name__)}
    assert released
    assert sorted(released - current(part)) == []


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        lines = set(PINNED.read_text().splitlines()).union(*map(current, PARTS))
    PINNED.write_text("".join(f"{line}\n" for line in sorted(lines)))
