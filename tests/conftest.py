import contextlib
import gc
import importlib.util
import os
from pathlib import Path

import psutil
import pytest
from hypothesis import settings

from distlog.analysis import findings
from distlog.analysis.findings.speed import busy_host

pytest_plugins = ["cores"]
QUICK_START = os.path.join(os.path.dirname(__file__), "quick_start")
gc.set_threshold(50_000)  # as there

ANALYSIS_TESTS = Path(__file__).parent / "analysis"  # their times are made up
GPU_TESTS = Path(__file__).parent / "gpu"
ON_FAKE_GPUS = "FAKE_GPU_STATE" in os.environ  # as under `make gpu`
collect_ignore = [] if ON_FAKE_GPUS else ["gpu"]
collect_ignore += ["programs", "real_gpu"]  # their targets in the Makefile name these folders

# These test logic on made-up records, and `make quick` runs them.
LOGIC = ("analysis", "cli", "events", "export", "merge", "released", "store", "transport")
HAS_TORCHREC = bool(importlib.util.find_spec("torchrec"))  # not in every row of `make compat`
if not HAS_TORCHREC:
    collect_ignore += ["integrations/torchrec", "integrations/torch/test_watching.py", "replan"]
    collect_ignore.append("recording/test_missing_targets.py")

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--logic", action="store_true", help="collect only the tests of logic")


def pytest_ignore_collect(collection_path, config):
    if config.getoption("logic") and collection_path.is_file() and not is_logic(collection_path):
        return True


def pytest_collection_modifyitems(config, items):
    """The tests for the fake GPUs run there and nowhere else, and no others run there."""

    def needs_gpu(item):
        return bool(item.get_closest_marker("gpu")) or GPU_TESTS in item.path.parents

    config.hook.pytest_deselected(items=[i for i in items if needs_gpu(i) != ON_FAKE_GPUS])
    items[:] = [item for item in items if needs_gpu(item) == ON_FAKE_GPUS]


def pytest_collection_finish(session):
    """Imports once what every rank that a test forks would otherwise import."""
    if not all(is_logic(item.path) for item in session.items):
        importlib.import_module("torch.distributed.optim")
        importlib.import_module("torch._dynamo")  # DDP and the optimizers import it late
        # Importing TorchRec starts CUDA, which a forked rank then cannot use.
        if HAS_TORCHREC and not ON_FAKE_GPUS:
            importlib.import_module("torchrec.distributed")
        if not ON_FAKE_GPUS:  # torch.compile imports these late, whatever its backend
            importlib.import_module("torch._dynamo.backends.common")
            importlib.import_module("torch._inductor.pattern_matcher")
    gc.freeze()  # or each forked rank's first collection would copy all of that


def pytest_unconfigure():
    gc.unfreeze()  # or Triton, which a CUDA build imports, lists its objects as leaks at the exit


def is_logic(path):
    return any(Path(__file__).parent / folder in path.parents for folder in LOGIC)


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch, request):
    """Each test works in its own folder, and fails if distlog swallowed an error there."""
    for name in [name for name in os.environ if "DISTLOG" in name]:
        monkeypatch.delenv(name)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DISTLOG_DIR", str(tmp_path / "runs"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    if not ON_FAKE_GPUS and request.path.parent.name != "real_gpu":
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    if not request.node.get_closest_marker("whole_exit"):
        monkeypatch.setenv("PYTHONPATH", QUICK_START, prepend=os.pathsep)
    if ANALYSIS_TESTS not in request.path.parents:
        # Of a real job this note is true whenever other tests keep the host busy.
        monkeypatch.setattr(busy_host, "notes", lambda record: iter(()))
    failed_checks, not_checked = [], findings._not_checked
    monkeypatch.setattr(
        findings, "_not_checked", lambda *why: failed_checks.append(why[1]) or not_checked(*why)
    )
    yield
    assert [failure for failure in failed_checks if "raised on purpose" not in failure] == []
    swallowed = [
        line
        for spool in tmp_path.rglob("*.jsonl")
        for line in spool.read_bytes().splitlines()
        if b'"kind":"job.error"' in line and b"raised on purpose" not in line
    ]
    assert not swallowed, swallowed[0].decode().replace("\\n", "\n")


@pytest.fixture
def no_job_outlives_its_test():
    before = set(psutil.Process().children(recursive=True))
    yield
    for process in set(psutil.Process().children(recursive=True)) - before:
        with contextlib.suppress(psutil.Error):
            process.kill()
