"""Integrations as values: their names, leaving them out, and what their wrappers pass on."""

import collections
import contextlib
import importlib
import json
import multiprocessing
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from launching import JOBS, alarms, cli, cli_json, forked, messages

from distlog import settings
from distlog.recording import guard, patching, recorder
from distlog.recording.integration import Integration, _Status, all_integrations, install
from distlog.runtime import activation
from distlog.testing import run_ranks

NAMES = [integration.name for integration in all_integrations()]
DOCS = (Path(__file__).parents[2] / "docs" / "settings.md").read_text()


def states(run):
    return {known["name"]: known["state"] for known in cli_json("show", run.path)["integrations"]}


@pytest.mark.parametrize("name", NAMES)
def test_a_name_follows_its_folder_and_is_documented(name):
    package = "distlog" if name.startswith("launchers.") else "distlog.integrations"
    assert importlib.import_module(f"{package}.{name}").INTEGRATION.name == name
    assert f"`{name}`" in DOCS


def train():
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
    for step in range(3):
        model(torch.ones(2)).backward()
        print("step", step)


def test_what_is_disabled_is_not_hooked_and_the_rest_is_recorded():
    def main():
        assert "write" not in vars(sys.stdout)
        train()

    run = run_ranks(main, 2, disable="logs.console, torchrec")
    assert messages(run) == [] and cli_json("show", run.path)["steps"] == 3
    disabled = {name for name, state in states(run).items() if state == "disabled"}
    assert disabled == {"logs.console", *(n for n in NAMES if n.startswith("torchrec."))}
    assert states(run)["torch.ddp"] == "attached"
    assert "disabled    logs.console, torchrec.allocation" in cli("show", run.path)


def test_what_attaches_during_the_import_of_a_large_library_is_one_event(monkeypatch):
    Path("large").mkdir()
    Path("large/__init__.py").write_text("from large import first, second")
    for name in ("first", "second", "later"):
        Path(f"large/{name}.py").touch()
    monkeypatch.syspath_prepend(Path.cwd())
    told, status = [], _Status()
    status._record = lambda event: told.append(event.attached)
    monkeypatch.setattr("distlog.recording.integration._status", status)
    monkeypatch.setattr("distlog.recording.integration._MOST_OBSERVED", ("large",))
    monkeypatch.setattr(recorder, "current", mock.Mock(**{"settings.disable": []}))
    modules = ["large.first", "large.second", "large", "large.later"]
    install(Integration(name, {name: id}) for name in modules)
    importlib.import_module("large.later")
    assert told == [modules[:3], modules[3:]]


def test_a_pattern_that_matches_nothing_is_named():
    with pytest.raises(ValueError, match=r"'torchrec.planer'.*did you mean torchrec.planner"):
        run_ranks(train, 1, disable="torchrec.planer")


@pytest.mark.slow
@pytest.mark.parametrize("name", [*NAMES, "*"])
def test_a_healthy_job_stays_quiet_with_any_one_left_out(name):
    pytest.importorskip("torchrec")
    run = forked(JOBS / "faults.py", "healthy", disable=name)
    assert alarms(run) == []
    assert states(run).get(name, "disabled") == "disabled"


def try_every_wrapper():
    """Gives each wrapper an original that takes anything, as a later version upstream might."""
    wrapped, wrap, targets = {}, patching.wrap, collections.Counter()

    def noting(owner, name, wrapper):
        wrapped[f"{owner.__name__}.{name}"] = wrapper
        targets[owner, name] += 1
        wrap(owner, name, wrapper)

    for module in list(sys.modules.values()):
        if getattr(module, "__name__", "").startswith("distlog.") and hasattr(module, "wrap"):
            module.wrap = noting if module.wrap is wrap else module.wrap
    activation.activate(settings.read()[0])
    recorder.switch_off()
    guard.sink = lambda error: None  # made-up arguments cannot be described
    for integration in all_integrations():
        for modules in integration.attach:
            for name in [modules] if isinstance(modules, str) else modules:
                with contextlib.suppress(ImportError):
                    importlib.import_module(name)
    twice = [f"{owner.__name__}.{name}" for (owner, name), count in targets.items() if count > 1]
    Path("twice.json").write_text(json.dumps(twice))
    # A copy, since a wrapper that adopts a model wraps that model's `__call__`.
    faults = {name: fault_of(wrapper) for name, wrapper in wrapped.copy().items()}
    Path("faults.json").write_text(json.dumps(faults))


def fault_of(wrapper):
    result, calls = "the result", []

    def original(*args, **kwargs):
        calls.append((args, kwargs))
        return result

    args, kwargs = [mock.MagicMock() for _ in range(9)], {"added_upstream": 1}
    try:
        returned = wrapper(original)(*args, **kwargs)
    except Exception as error:
        return repr(error)
    [(given, named)] = calls
    given = [
        getattr(item, "function", item) if type(item).__name__ == "_Observed" else item
        for item in given
    ]
    if (given, named) != (args, kwargs):
        return "changed the arguments"
    return None if returned == result else "lost the result"


@pytest.mark.every_torch
def test_every_target_has_one_wrapper_which_passes_new_arguments_on_and_returns_the_result():
    process = multiprocessing.get_context("fork").Process(target=try_every_wrapper)
    process.start()
    process.join()
    assert json.loads(Path("twice.json").read_text()) == []
    faults = json.loads(Path("faults.json").read_text())
    assert {"torch.distributed.distributed_c10d._update_default_pg", "Logger._log"} <= faults.keys()
    assert {name: fault for name, fault in faults.items() if fault} == {}
