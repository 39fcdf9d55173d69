"""Log lines to an OpenTelemetry receiver, as protobuf over HTTP."""

from collections.abc import Iterator
from typing import Any

import msgspec

from distlog.analysis.run import Run
from distlog.analysis.wording import count
from distlog.export import otlp_http
from distlog.export.own_events import Row, own_rows
from distlog.store.layout import RunError

try:
    from opentelemetry.proto.collector.logs.v1 import logs_service_pb2 as service
    from opentelemetry.proto.common.v1.common_pb2 import AnyValue, KeyValue
    from opentelemetry.proto.logs.v1.logs_pb2 import LogRecord
except ImportError:
    raise RunError("it needs the otlp extra: pip install opentelemetry-proto") from None

_BATCH_BYTES = 1 << 20
_UNAVAILABLE_BATCHES = 3  # in a row, each after all its tries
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
    """A batch that fails costs only itself, until the receiver seems to be gone for good."""
    endpoint = otlp_http.endpoint(target)
    [about] = run.sql("SELECT id, name FROM runs")
    resource = _attributes({"service.name": about["name"], "distlog.run": about["id"]})
    total, accepted, unavailable, has_given_up = 0, 0, 0, False
    remarks = []
    for batch in _batches(run):
        total += len(batch)
        if has_given_up:
            continue
        request = service.ExportLogsServiceRequest()
        logs = request.resource_logs.add()
        logs.resource.attributes.extend(resource)
        logs.scope_logs.add(log_records=batch).scope.name = "distlog"
        outcome = otlp_http.post(endpoint, request.SerializeToString())
        rejected, remark = (
            (len(batch), outcome.problem) if outcome.problem else _rejected(outcome.answer)
        )
        accepted += max(len(batch) - rejected, 0)
        remarks.append(remark)
        unavailable = unavailable + 1 if outcome.is_unavailable else 0
        has_given_up = outcome.wants_no_more or unavailable >= _UNAVAILABLE_BATCHES
    said = "; ".join(list(dict.fromkeys(filter(None, remarks)))[:3])
    if accepted < total:
        raise RunError(f"only {accepted:,} of {count(total, 'log record')} were accepted: {said}")
    return f"{count(total, 'log record')} to {endpoint.geturl()}" + (f" ({said})" if said else "")


def _rejected(answer: bytes) -> tuple[int, str]:
    """A partial success is never sent again. With nothing rejected, its message is a warning."""
    partial = service.ExportLogsServiceResponse.FromString(answer).partial_success
    if rejected := partial.rejected_log_records:
        return (
            rejected,
            f"the receiver rejected {count(rejected, 'record')}: {partial.error_message}",
        )
    return 0, partial.error_message and f"the receiver warns: {partial.error_message}"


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
