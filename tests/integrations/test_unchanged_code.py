"""What distlog wraps is the same to torch.compile, to `inspect` and to pickle."""

import contextlib
import importlib
import inspect
import multiprocessing
import pickle
import runpy
import sys
import threading
from pathlib import Path

import pytest
import torch
from launching import JOBS, alarms, cli_json, forked, python

import distlog
from distlog import settings
from distlog.recording import patching, recorder
from distlog.recording.integration import all_integrations
from distlog.runtime import activation

pytestmark = pytest.mark.every_torch


def in_a_fork(function):
    process = multiprocessing.get_context("fork").Process(target=function)
    process.start()
    process.join()
    assert process.exitcode == 0


def results(output):
    return [line for line in output.splitlines() if line.startswith("RESULT")]


@pytest.mark.slow
def test_torch_compile_makes_the_same_graphs_and_breaks():
    on = python(JOBS / "compiled.py", DISTLOG_WATCH="*")
    off = python(JOBS / "compiled.py", DISTLOG=None)
    assert results(on.wait().stdout) == results(off.wait().stdout)
    assert len(results(off.stdout)) == len(runpy.run_path(JOBS / "compiled.py")["CASES"])
    if torch.__version__ >= "2.13":  # older versions may not trace it, with or without distlog
        assert "clipping: 0 graphs" not in off.stdout
    assert "failed" not in on.stderr
    assert cli_json("show")["unavailable_hooks"] == {}
    names = {event.data["name"] for event in distlog.load().events("torch.model")}
    assert "Model" in names and "OptimizedModule" not in names


@pytest.mark.parametrize("pickler", ["cloudpickle", "dill"])
def test_a_pickle_of_the_scripts_classes_loads_and_holds_nothing_of_distlog(pickler, capfd):
    module = pytest.importorskip(pickler)
    run = forked(JOBS / "pickling.py", pickler, ranks=1, watch="*")
    on = results(capfd.readouterr().out)
    assert run.events("torch.watching")[0].data["modules"] and not alarms(run)
    for file in ("whole.pt", "things.pickle", "methods.pickle"):
        stored = Path(file).read_bytes()
        for folder in (JOBS, Path(torch.__file__).parent):  # a path may hold the word
            stored = stored.replace(bytes(folder), b"")
        assert b"distlog" not in stored
    twin, *_ = module.loads(Path("things.pickle").read_bytes())
    first, second = module.loads(Path("methods.pickle").read_bytes())
    assert second(first(torch.ones(2))).equal(twin(torch.ones(2)))

    def without_distlog():
        sys.argv = ["pickling.py", pickler]
        runpy.run_path(str(JOBS / "pickling.py"), run_name="__main__")

    in_a_fork(without_distlog)
    assert on == results(capfd.readouterr().out)
    assert on == [f"RESULT {twin(torch.ones(2)).tolist()} ['update']"]


def looks(function):
    """All that a script can ask about a function's parameters."""
    try:
        seen = [inspect.getfullargspec(function), inspect.signature(function)]
    except (TypeError, ValueError):  # a builtin may have no signature
        return None
    if code := getattr(function, "__code__", None):
        stars = code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)
        count = code.co_argcount + code.co_kwonlyargcount + stars.bit_count()
        seen += [code.co_varnames[:count], code.co_argcount, code.co_posonlyargcount, stars]
        seen += [function.__defaults__, function.__kwdefaults__]
    return [*seen, function.__name__, function.__doc__]


def compare_every_target():
    import cloudpickle

    threading.excepthook = threading.__excepthook__  # in place of pytest's
    originals, wrap = {}, patching.wrap

    def noting(owner, name, wrapper):
        if hasattr(owner, name):
            originals.setdefault((owner, name), getattr(owner, name))
        wrap(owner, name, wrapper)

    for module in list(sys.modules.values()):
        if getattr(module, "__name__", "").startswith("distlog.") and hasattr(module, "wrap"):
            module.wrap = noting if module.wrap is wrap else module.wrap
    activation.activate(settings.read()[0])
    recorder.switch_off()
    for integration in all_integrations():
        for modules in integration.attach:
            for name in [modules] if isinstance(modules, str) else modules:
                with contextlib.suppress(ImportError):
                    importlib.import_module(name)
    assert {(torch.serialization, "load"), (sys, "exit")} <= originals.keys()
    changed = set()
    for (owner, name), original in originals.items():
        wrapped = getattr(owner, name)
        if looks(original) and looks(original) != looks(wrapped):
            changed.add(name)
        has_a_name = wrapped.__module__ != "__main__" and "<locals>" not in wrapped.__qualname__
        if inspect.isfunction(original) and has_a_name:
            assert pickle.loads(cloudpickle.dumps(wrapped)) is wrapped, (owner, name)
    assert not changed


def test_every_wrapped_target_keeps_its_signature_and_is_pickled_by_name():
    pytest.importorskip("cloudpickle")
    all_integrations()
    in_a_fork(compare_every_target)


def test_a_target_gets_its_arguments_as_they_were_given():
    class Library:
        def every_kind(self, a, /, b, c=3, *rest, d, e=5, **named):
            return a, b, c, rest, d, e, named

        def by_name_only(*, a=1):
            return a

        def anything(*args, **kwargs):
            return args, kwargs

    seen = []
    for name in 2 * ["every_kind", "by_name_only", "anything"]:
        patching.wrap(Library, name, patching.before(lambda *args, **kwargs: seen.append(args)))
    assert Library().every_kind(1, b=2, d=4, a=6) == (1, 2, 3, (), 4, 5, {"a": 6})
    assert Library().every_kind(1, 2, 7, 8, d=4, e=9) == (1, 2, 7, (8,), 4, 9, {})
    assert Library.anything(1, b=2) == ((1,), {"b": 2})
    Library.by_name_only.__kwdefaults__["a"] = 2  # as scripts do to torch.load
    assert Library.by_name_only() == 2
    assert len(seen) == 2 * 4
    with pytest.raises(TypeError, match=r"Library.every_kind\(\) missing 1 required keyword-only"):
        Library().every_kind(1, 2)
