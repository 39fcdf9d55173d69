"""Ports are read from a made-up sysfs. A driver that is missing or hangs costs only its figures."""

import sys
import threading
import types
from pathlib import Path

import pytest

from distlog import settings
from distlog.events.job import Abilities, Unavailable
from distlog.node.hardware import nccl_log, ports
from distlog.node.hardware.watch import HardwareWatch
from distlog.recording.place import Place
from distlog.store import gpu_notes, layout

PORT = Path("sys/infiniband/mlx5_0/ports/1")
OTHER_JOBS_PORT = Path("sys/infiniband/mlx5_1/ports/1")


def write(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(f"{text}\n")


@pytest.fixture
def look(monkeypatch):
    """Rank 3 has the first of two adapters open. Both have old counts."""
    monkeypatch.setattr(ports, "SYSFS", Path("sys"))
    monkeypatch.setattr(ports, "PROCESSES", Path("proc"))
    for number, port in enumerate((PORT, OTHER_JOBS_PORT)):
        write(f"sys/infiniband_verbs/uverbs{number}/ibdev", f"mlx5_{number}")
        write(port / "state", "4: ACTIVE")
        write(port / "counters/link_downed", 7)
        write(port / "counters/symbol_error", 100)
        write(port / "counters/port_rcv_errors", "N/A (no PMA)")
    Path("proc/77/fd").mkdir(parents=True)
    Path("proc/77/fd/9").symlink_to("/dev/infiniband/uverbs0")
    told = []
    reader = ports.PortReader({3: 77, 4: 78}, told.append)

    def look():
        told.clear()
        reader.look()
        return [(report.device, report.what, report.number, report.ranks) for report in told]

    assert look() == []
    return look


@pytest.mark.parametrize(("file", "text"), [("state", "1: DOWN"), ("counters/link_downed", 8)])
def test_a_port_that_goes_down_or_flaps_is_reported_once(look, file, text):
    write(PORT / file, text)
    assert (look(), look()) == ([("mlx5_0:1", "port_down", None, [3])], [])


def test_only_the_rise_of_an_error_counter_is_reported(look):
    write(PORT / "counters/symbol_error", 103)
    assert look() == [("mlx5_0:1", "port_errors", 3, [3])]


def test_another_jobs_port_and_a_cleared_counter_are_not_reported(look):
    write(OTHER_JOBS_PORT / "state", "1: DOWN")
    write(PORT / "counters/link_downed", 0)
    assert look() == []


def watch_of(uuids):
    place = Place(
        settings=settings.read()[0],
        identity=layout.Identity.new("job"),
        folder=layout.new_folder(),
        launcher="torchrun",
        abilities=Abilities(),
        role="launcher",
    )
    place.spools.mkdir(parents=True)
    if uuids:
        gpu_notes.write(place.spools, layout.Writer.new(0, 0), uuids)
    events = []
    spool = types.SimpleNamespace(emit=lambda event, step=None: events.append(event))
    return HardwareWatch(place, {0: 1}, spool), events


def test_a_job_without_gpus_starts_no_thread_and_records_nothing(monkeypatch):
    monkeypatch.setattr(threading, "Thread", None)
    watch, events = watch_of([])
    watch.watch()
    watch.watch(ending=True)
    assert events == []


def test_a_missing_library_is_stated(monkeypatch):
    monkeypatch.setitem(sys.modules, "pynvml", None)
    watch, events = watch_of(["GPU-1"])
    watch.watch(ending=True)
    assert [type(event) for event in events] == [Unavailable] and "nvidia-ml-py" in events[0].reason


def test_a_call_that_hangs_is_stated_and_holds_nothing_up(monkeypatch):
    hangs = types.SimpleNamespace(nvmlInit=threading.Event().wait)
    monkeypatch.setitem(sys.modules, "pynvml", hangs)
    watch, events = watch_of(["GPU-1"])
    watch.watch()
    watch.watch(ending=True)
    assert [(event.hook, "did not return" in event.reason) for event in events] == [("GPU-1", True)]


def test_nccls_warnings_are_read_once_and_whole():
    log, line = (
        nccl_log.NcclLog(Path()),
        "\nvm:9:9 [0] net_ib.cc:1 NCCL WARN NET/IB : mlx5_0:1 async",
    )
    Path("9").write_text(line)
    assert log.new_warnings() == []
    Path("9").write_text(f"{line} fatal event: local catastrophic error\n")
    [warning] = log.new_warnings()
    assert nccl_log.report_in(warning, 3).device == "mlx5_0:1" and log.new_warnings() == []
    assert nccl_log.report_in(warning.replace("event:", "event on QP (0x1):"), 3) is None
