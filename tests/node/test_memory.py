"""What the node process reads of the memory that is left."""

import os
from pathlib import Path

from distlog.node import memory
from distlog.recording import memory_limit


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
    monkeypatch.setattr(memory_limit, "CGROUPS", str(tmp_path))
    watch = memory.MemoryWatch({0: os.getpid()})
    watch.sample()
    for name in ("memory.events", "memory/memory.oom_control"):
        (tmp_path / name).write_text("oom_kill 1\n")
    [ended] = watch.sample(ending=True)
    [sample] = ended.samples
    assert (sample.limited_by, sample.available_bytes, ended.oom_kills) == ("cgroup", 10_000, 1)


def test_cgroup_v1_counts_the_cache_of_the_groups_below_and_a_limit_above(monkeypatch):
    Path("own").write_text("5:cpu,cpuacct:/pod/one\n4:memory:/pod/one\n")
    (group := Path("cgroups/memory")).mkdir(parents=True)  # a container sees only its own
    (group / "memory.limit_in_bytes").write_text("9223372036854771712\n")
    (group / "memory.usage_in_bytes").write_text("950\n")
    stat = "inactive_file 1\nhierarchical_memory_limit 1000\ntotal_inactive_file 600\n"
    (group / "memory.stat").write_text(stat)
    monkeypatch.setattr(memory_limit, "CGROUPS", "cgroups")
    monkeypatch.setattr(memory_limit, "OWN_CGROUPS", "own")
    watch = memory.MemoryWatch({0: os.getpid()})
    watch.sample()
    [sample] = watch.latest()[0].samples
    assert (sample.limit_bytes, sample.available_bytes, sample.limited_by) == (1000, 650, "cgroup")
