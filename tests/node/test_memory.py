"""What the node process reads of the memory that is left."""

import os

from distlog.node import memory


def test_memory_samples_follow_the_tightest_cgroup(tmp_path, monkeypatch):
    files = {
        "memory.max": "1000000",
        "memory.current": "990000",
        "memory/memory.limit_in_bytes": "1000000",
        "memory/memory.usage_in_bytes": "990000",
    }
    (tmp_path / "memory").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(memory, "CGROUPS", str(tmp_path))
    watch = memory.MemoryWatch({0: os.getpid()})
    watch.sample()
    for name in ("memory.events", "memory/memory.oom_control"):
        (tmp_path / name).write_text("oom_kill 1\n")
    [ended] = watch.sample(ending=True)
    [sample] = ended.samples
    assert (sample.limited_by, sample.available_bytes, ended.oom_kills) == ("cgroup", 10_000, 1)
