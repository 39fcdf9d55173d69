import os

import pytest
import torch.distributed.optim  # noqa: F401  (once, for every rank that a test forks)
import torchrec.distributed  # noqa: F401
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """Each test works in its own folder, and fails if distlog swallowed an error there."""
    for name in [name for name in os.environ if "DISTLOG" in name]:
        monkeypatch.delenv(name)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DISTLOG_DIR", str(tmp_path / "runs"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    yield
    swallowed = [
        line
        for spool in tmp_path.rglob("*.jsonl")
        for line in spool.read_bytes().splitlines()
        if b'"kind":"job.error"' in line and b"raised on purpose" not in line
    ]
    assert not swallowed, swallowed[0].decode().replace("\\n", "\n")
