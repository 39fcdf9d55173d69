"""Log lines to an OpenTelemetry receiver, as protobuf over HTTP."""

import base64
import contextlib
import http.client
import os
import time
from collections.abc import Iterator
from typing import Any
from urllib.parse import SplitResult, unquote, urlsplit

import msgspec

from distlog.analysis.run import Run
from distlog.analysis.wording import count
from distlog.events.urls import public
from distlog.export.own_events import Row, own_rows
from distlog.store.layout import RunError

try:
    from opentelemetry.proto.collector.logs.v1 import logs_service_pb2 as service
    from opentelemetry.proto.common.v1.common_pb2 import AnyValue, KeyValue
    from opentelemetry.proto.logs.v1.logs_pb2 import LogRecord
except ImportError:
    raise RunError("it needs the otlp extra: pip install opentelemetry-proto") from None

_PATH = "/v1/logs"
_BATCH_BYTES = 1 << 20
_TIMEOUT_SECONDS = 10
_BUSY = (429, 502, 503, 504)
# Python's levels, and the numbers that OpenTelemetry gives them
_SEVERITIES = ((50, 21), (40, 17), (30, 13), (20, 9), (10, 5), (1, 1))
_FIELDS = {
    "rank": "distlog.rank",
    "attempt": "distlog.attempt",
    "step": "distlog.step",
    "host": "host.name",
    "source": "distlog.source",
    "logger": "distlog.logger",
    "site": "distlog.site",
    "extra": "distlog.extra",
    "type": "exception.type",
    "traceback": "exception.stacktrace",
}


def export(run: Run, target: str | None) -> str:
    endpoint, sent = _endpoint(target), 0
    [about] = run.sql("SELECT id, name FROM runs")
    resource = _attributes({"service.name": about["name"], "distlog.run": about["id"]})
    for batch in _batches(run):
        request = service.ExportLogsServiceRequest()
        logs = request.resource_logs.add()
        logs.resource.attributes.extend(resource)
        logs.scope_logs.add(log_records=batch).scope.name = "distlog"
        _post(endpoint, request.SerializeToString())
        sent += len(batch)
    return f"{count(sent, 'log record')} to {endpoint.geturl()}"


def _endpoint(target: str | None) -> SplitResult:
    """There is no default: logs go only where the user says."""
    exact = target or os.environ.get("OTEL_EXPORTER_OTLP_LOGS_ENDPOINT")
    given = exact or os.environ.get("OTEL_EXPORTER_OTLP_ENDPOINT")
    if not given:
        raise RunError("name an endpoint, with -o URL or DISTLOG_EXPORT=otlp=URL")
    url = urlsplit(given)
    if url.scheme not in ("http", "https") or not url.hostname:
        raise RunError(f"{public(given)} is not an http:// or https:// URL")
    base = url.path.rstrip("/")
    return url if exact and base else url._replace(path=base + _PATH)


def _batches(run: Run) -> Iterator[list[LogRecord]]:
    batch, size = [], 0
    for row in own_rows(run, "logs"):
        batch.append(_log_record(row))
        size += batch[-1].ByteSize()
        if size >= _BATCH_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _log_record(row: Row) -> LogRecord:
    if row["source"] == "exception":
        row = row | {"type": row["message"].partition(":")[0], "source": None}
    severity: Any = next((number for level, number in _SEVERITIES if row["levelno"] >= level), 0)
    return LogRecord(
        time_unix_nano=min(row["us"] * 1000, 1 << 63),
        severity_text=row["level"],
        severity_number=severity,
        body=AnyValue(string_value=row["message"]),
        attributes=_attributes({name: row.get(field) for field, name in _FIELDS.items()}),
    )


def _attributes(values: dict[str, Any]) -> list[KeyValue]:
    def typed(value: Any) -> AnyValue:
        if isinstance(value, int):
            return AnyValue(int_value=value)
        text = value if isinstance(value, str) else msgspec.json.encode(value).decode()
        return AnyValue(string_value=text)

    return [KeyValue(key=k, value=typed(value)) for k, value in values.items() if value is not None]


def _headers(url: SplitResult) -> dict[str, str]:
    headers = {"Content-Type": "application/x-protobuf"}
    for variable in ("OTEL_EXPORTER_OTLP_HEADERS", "OTEL_EXPORTER_OTLP_LOGS_HEADERS"):
        pairs = (pair.partition("=") for pair in os.environ.get(variable, "").split(","))
        headers |= {name.strip(): unquote(value).strip() for name, _, value in pairs if value}
    if url.username:
        login = unquote(f"{url.username}:{url.password or ''}").encode()
        headers["Authorization"] = f"Basic {base64.b64encode(login).decode()}"
    return headers


def _post(url: SplitResult, body: bytes) -> None:
    """Through http.client, which follows no redirect and no proxy to another host."""
    kind = http.client.HTTPSConnection if url.scheme == "https" else http.client.HTTPConnection
    path = url._replace(scheme="", netloc="", fragment="").geturl()
    for pause in (0.5, 1, 2, None):
        connection = kind(url.netloc.rpartition("@")[2], timeout=_TIMEOUT_SECONDS)
        try:
            with contextlib.closing(connection):
                connection.request("POST", path, body, _headers(url))
                response = connection.getresponse()
                answer = response.read(1 << 20)
        except OSError as error:
            raise RunError(f"cannot reach {public(url.geturl())} ({error})") from None
        if response.status not in _BUSY or pause is None:
            break
        time.sleep(pause)
    if response.status // 100 != 2:
        raise RunError(f"{public(url.geturl())} answered {response.status} {response.reason}")
    if "protobuf" in response.getheader("Content-Type", ""):
        outcome = service.ExportLogsServiceResponse.FromString(answer).partial_success
        if outcome.rejected_log_records:
            rejected = count(outcome.rejected_log_records, "record")
            raise RunError(f"the receiver rejected {rejected}: {outcome.error_message}")
