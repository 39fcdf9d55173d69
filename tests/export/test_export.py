"""`distlog export` and DISTLOG_EXPORT."""

import base64
import contextlib
import http.server
import itertools
import json
import logging
import os
import re
from pathlib import Path

import duckdb
import pytest
import torch
from launching import (
    JOBS,
    cli,
    forked,
    free_port,
    has_ended,
    messages,
    python,
    script,
    torchrun,
    until,
)
from made_up import MadeUp
from opentelemetry.proto.collector.logs.v1 import logs_service_pb2 as service
from opentelemetry.proto.logs.v1 import logs_pb2
from servers import serving

import distlog
from distlog import settings
from distlog.analysis.sql import VIEWS
from distlog.events.job import Span
from distlog.store.layout import RunError

pytestmark = pytest.mark.slow

DOCS = (Path(__file__).parents[2] / "docs" / "export.md").read_text()


def small_job(rank):
    distlog.step(7)
    logging.warning("same on both")
    with distlog.span("load"):
        torch.distributed.barrier()  # rank 0 has logged before its peer's failure can stop it
    if rank == 1:
        raise ValueError("bad batch")


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return distlog.testing.run_ranks(small_job, 2, check=False, dir=tmp_path_factory.mktemp("runs"))


@pytest.fixture(scope="module")
def pruned(tmp_path_factory):
    home = tmp_path_factory.mktemp("runs")
    return forked(JOBS / "pruned_model.py", "--sharding", "table_wise", dir=home)


@pytest.fixture(autouse=True)
def no_endpoint(monkeypatch):
    for name in [name for name in os.environ if name.startswith("OTEL_")]:
        monkeypatch.delenv(name)


def tracks(path):
    """A trace's slices by rank, track name and track."""
    events, found = json.loads(Path(path).read_text())["traceEvents"], {}
    names = {(e["name"], e["pid"], e.get("tid")): e["args"].get("name") for e in events}
    for event in (event for event in events if event["ph"] != "M"):
        pid, tid = event["pid"], event["tid"]
        rank, track = names["process_name", pid, None], names["thread_name", pid, tid]
        found.setdefault(rank, {}).setdefault(track, []).append(event)
    return found


def test_a_trace_has_each_ranks_set_up_steps_and_passes_in_order(pruned):
    cli("export", pruned.path, "--to", "perfetto", "-o", "out/t.json")
    ranks = tracks("out/t.json")
    assert list(ranks) == ["rank 0", "rank 1"]
    for own in ranks.values():
        timeline = [own["set-up"][0], *own["steps"]]
        assert all(a["ts"] + a["dur"] <= b["ts"] for a, b in itertools.pairwise(timeline))
        assert sum(piece["args"]["count"] for piece in own["steps"]) == 80
    shards = [s for own in ranks.values() for p in own["pruning"] for s in p["args"]["shards"]]
    assert sum(shard["evicted_rows"] for shard in shards) == 301 + 623


def test_a_trace_has_a_ranks_spans_and_incidents(small):
    path = cli("export", small.path, "--to", "perfetto").split(": ")[1].strip()
    own = tracks(path)["rank 1"]
    assert [piece["name"] for piece in own["spans"]] == ["load"]
    assert [piece["name"] for piece in own["incidents"]] == ["ValueError", "exit code 1"]


def test_spans_share_a_track_only_where_they_nest_or_follow_each_other():
    made = MadeUp(1)
    # They end a second apart, so `load` begins within `outer` and ends after it.
    for name, duration_ms in {"inner": 100, "outer": 1200, "load": 1500, "later": 100}.items():
        made.add(Span(name=name, duration_ms=duration_ms))
    cli("export", made.load().path, "--to", "perfetto", "-o", "t.json")
    lanes = {piece["name"]: piece["tid"] for piece in tracks("t.json")["rank 0"]["spans"]}
    assert lanes["outer"] == lanes["inner"] == lanes["later"] != lanes["load"]


def test_parquet_files_hold_the_views(pruned, tmp_path):
    cli("export", pruned.path, "--to", "parquet", "-o", f"file://{tmp_path}/tables/{{run}}")
    folder = tmp_path / "tables" / pruned.path.name
    assert {path.name for path in folder.iterdir()} == {f"{view}.parquet" for view in VIEWS}
    total = duckdb.sql(f"SELECT sum(evicted_rows) FROM '{folder}/evictions.parquet'").fetchall()
    assert total == [(301 + 623,)]
    assert len(duckdb.read_parquet(f"{folder}/events.parquet")) == len(pruned.events())


def test_a_target_that_cannot_be_written_gets_one_line(small):
    Path("file").touch()
    with pytest.raises(RunError, match=r"^the parquet export failed: .*file"):
        cli("export", small.path, "--to", "parquet", "-o", "file/below")


@contextlib.contextmanager
def receiver(*statuses, rejected=0):
    """An OTLP receiver that answers with each status in turn, and then with 200."""
    received, answers = [], iter(statuses)

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            received.append((self, service.ExportLogsServiceRequest.FromString(body)))
            answer = service.ExportLogsServiceResponse()
            answer.partial_success.rejected_log_records = rejected
            self.send_response(next(answers, 200))
            self.send_header("Content-Type", "application/x-protobuf")
            self.send_header("Location", "/elsewhere")
            self.end_headers()
            self.wfile.write(answer.SerializeToString())

    with serving(Handler) as url:
        yield url, received


def attributes(item):
    return {a.key: getattr(a.value, a.value.WhichOneof("value")) for a in item.attributes}


def test_otlp_sends_each_ranks_lines_with_rank_and_run(small):
    with receiver() as (url, received):
        cli("export", small.path, "--to", "otlp", "-o", url)
    [(request, message)] = received
    [logs] = message.resource_logs
    assert request.path == "/v1/logs"
    assert attributes(logs.resource)["distlog.run"] == small.path.name
    records = logs.scope_logs[0].log_records
    assert sorted(
        (r.body.string_value, r.severity_number, attributes(r)["distlog.rank"]) for r in records
    ) == [
        ("ValueError: bad batch", logs_pb2.SEVERITY_NUMBER_ERROR, 1),
        ("same on both", logs_pb2.SEVERITY_NUMBER_WARN, 0),
        ("same on both", logs_pb2.SEVERITY_NUMBER_WARN, 1),
    ]
    assert {attributes(record)["distlog.step"] for record in records} == {7}
    assert records[0].time_unix_nano / 1e9 == pytest.approx(small.events("log")[0].time, abs=5)


def test_otlp_has_no_default_endpoint(small):
    with pytest.raises(RunError, match="name an endpoint"):
        cli("export", small.path, "--to", "otlp")


def test_otlp_takes_the_standard_variables_and_tries_a_busy_receiver_again(small, monkeypatch):
    with receiver(503) as (url, received):
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"{url}/tenant")
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", "x-team=ads%20ranking")
        assert "3 log records" in cli("export", small.path, "--to", "otlp")
    seen = [(request.path, request.headers["x-team"]) for request, _ in received]
    assert seen == [("/tenant/v1/logs", "ads ranking")] * 2


@pytest.mark.parametrize(
    ("status", "rejected", "cause"), [(307, 0, "307"), (401, 0, "401"), (200, 2, "rejected 2")]
)
def test_otlp_reports_a_refusal_without_the_password(small, status, rejected, cause):
    with receiver(status, rejected=rejected) as (url, received), pytest.raises(RunError) as caught:
        cli("export", small.path, "--to", "otlp", "-o", url.replace("//", "//me:hunter22@"))
    [(request, _)] = received
    assert base64.b64decode(request.headers["Authorization"].split()[1]) == b"me:hunter22"
    assert cause in str(caught.value) and "hunter22" not in str(caught.value)


@pytest.fixture
def plugins(tmp_path, monkeypatch):
    """An installed package with the docs' exporter, and with three that misbehave."""
    site = tmp_path / "site"
    (info := site / "acme-1.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Name: acme\nVersion: 1\n")
    others = "".join(f"{name} = bad:{name}\n" for name in ("raises", "hangs", "aborts"))
    (info / "entry_points.txt").write_text(
        f"[distlog.exporters]\nacme = acme_distlog:export\n{others}"
    )
    (site / "acme_distlog.py").write_text(re.search(r"```python\n(.*?)```", DOCS, re.DOTALL)[1])
    script(
        """
        import ctypes, os, pathlib

        def raises(run, target):
            print("noise")
            raise KeyError("no such shelf")

        def hangs(run, target):
            pathlib.Path("hung").write_text(str(os.getpid()))
            ctypes.PyDLL(None).sleep(600)  # with the GIL held

        def aborts(run, target):
            os._exit(9)
        """,
        site / "bad.py",
    )
    monkeypatch.syspath_prepend(site)
    monkeypatch.setenv("PYTHONPATH", str(site), prepend=os.pathsep)


def test_an_installed_exporter_is_found(small, plugins):
    assert cli("export", small.path, "--to", "acme") == "acme export: findings.json\n"
    assert json.loads(Path("findings.json").read_text())[0]["code"] == "crash"
    with pytest.raises(RunError, match=r"no exporter 'acne'.*acme.*perfetto"):
        cli("export", small.path, "--to", "acne")


def exported_at_the_exit(exporters, exit_seconds):
    """Runs a job with these exporters and a good one, and returns what it wrote to stderr."""
    job = torchrun(
        script("print('trained')"),
        ranks=1,
        DISTLOG_EXPORT=f"{exporters}+perfetto",
        DISTLOG_EXIT_SECONDS=exit_seconds,
    ).wait()
    run = distlog.load()
    assert (job.stdout, messages(run)) == ("trained\n", ["trained"])
    assert job.stderr.splitlines()[-1].startswith("distlog: next: distlog show")
    assert list(tracks(run.path / "exports" / "trace.json")) == ["rank 0"]
    return job.stderr


def test_failing_exporters_cost_neither_the_job_nor_the_run_nor_the_other_exports(plugins):
    closed = f"http://me:hunter22@127.0.0.1:{free_port()}"
    stderr = exported_at_the_exit(f"raises aborts;otlp={closed}+typo", exit_seconds=120)
    for line in ("aborts export did not", "no such shelf", "cannot reach", "exporter 'typo'"):
        assert line in stderr
    assert "noise" not in stderr and "hunter22" not in stderr + str(distlog.load().events())


def test_an_exporter_that_hangs_is_ended_and_costs_no_other_export(plugins):
    assert "hangs export did not finish" in exported_at_the_exit("hangs", exit_seconds=15)
    until(lambda: has_ended(int(Path("hung").read_text())))


def test_a_failed_job_with_no_agent_is_exported_too():
    source = "import distlog; distlog.init(export=['parquet=tables'], exit_seconds=60); 1 / 0"
    job = python(script(source), DISTLOG=None).wait(code=1)
    assert "distlog: parquet export: tables\n" in job.stderr
    assert duckdb.sql("SELECT code FROM 'tables/findings.parquet'").fetchall() == [("crash",)]


@pytest.mark.parametrize(
    ("text", "entries"),
    [
        ("perfetto, parquet;otlp+perfetto,", ("perfetto", "parquet", "otlp")),
        ("otlp=http://u:a+b@h:1+parquet=/a b/c", ("otlp=http://u:a+b@h:1", "parquet=/a b/c")),
    ],
)
def test_the_setting_splits_between_exporters_only(text, entries):
    assert settings.read({"export": text})[0].export == entries
