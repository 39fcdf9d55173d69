"""Sends log lines and metrics to an OpenTelemetry receiver, as protobuf over HTTP."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import msgspec

from distlog.analysis.run import Run
from distlog.analysis.wording import count
from distlog.export.unfolding import Row, rows_by_rank, streamed
from distlog.store.layout import RunError

try:
    from opentelemetry.proto.collector.logs.v1 import logs_service_pb2 as service
    from opentelemetry.proto.collector.metrics.v1 import metrics_service_pb2 as metrics_service
    from opentelemetry.proto.common.v1.common_pb2 import AnyValue, KeyValue
    from opentelemetry.proto.logs.v1.logs_pb2 import LogRecord

    from distlog.export import otlp_http
except ImportError:
    raise RunError("it needs the otlp extra: pip install opentelemetry-proto urllib3") from None

_BATCH_BYTES, _BATCH_POINTS = 1 << 20, 5000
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


class _Sent(NamedTuple):
    text: str
    is_whole: bool
    is_unknown_path: bool


_Request = tuple[int, Any]  # how many items, and the message


def export(run: Run, target: str | None) -> str:
    logs = otlp_http.logs_endpoint(target)
    [about] = run.sql("SELECT id, name, (SELECT count(*) FROM metrics) AS values FROM runs")
    resource = _attributes({"service.name": about["name"], "distlog.run": about["id"]})
    sent = _send(logs, _log_requests(run, resource), "log record", _rejected_records)
    if not sent.is_whole:
        raise RunError(sent.text)
    if not about["values"]:
        return sent.text
    if not (metrics := otlp_http.metrics_endpoint(target, logs)):
        return f"{sent.text}; no metrics, since that path does not end in /v1/logs"
    more = _send(metrics, _metric_requests(run, resource), "metric value", _rejected_points)
    if more.is_unknown_path:
        return f"{sent.text}; the receiver takes no metrics"
    if not more.is_whole:
        raise RunError(f"{sent.text}, but {more.text}")
    return f"{sent.text}, and {more.text}"


def _send(
    endpoint: otlp_http.Endpoint,
    requests: Iterator[_Request],
    noun: str,
    read_answer: Callable[[bytes], tuple[int, str]],
) -> _Sent:
    """A batch that fails costs only itself, until the receiver seems to be gone for good."""
    total, accepted, unavailable, has_given_up = 0, 0, 0, False
    remarks, outcome = [], otlp_http.PostResult()
    for items, request in requests:
        total += items
        if has_given_up:
            continue
        outcome = otlp_http.post(endpoint, request.SerializeToString())
        # A partial success is never sent again. With nothing rejected, its message is a warning.
        rejected, message = read_answer(outcome.answer)
        if outcome.problem:
            rejected = items
            remarks.append(outcome.problem)
        elif rejected:
            remarks.append(f"the receiver rejected {count(rejected, 'record')}: {message}")
        elif message:
            remarks.append(f"the receiver warns: {message}")
        accepted += max(items - rejected, 0)
        unavailable = unavailable + 1 if outcome.is_unavailable else 0
        has_given_up = outcome.wants_no_more or unavailable >= _UNAVAILABLE_BATCHES
    said = "; ".join(list(dict.fromkeys(remarks))[:3])
    text = f"{count(total, noun)} to {endpoint.url.geturl()}" + (f" ({said})" if said else "")
    if accepted < total:
        text = f"only {accepted:,} of {count(total, noun)} were accepted: {said}"
    return _Sent(text, accepted == total, outcome.is_unknown_path)


def _rejected_records(answer: bytes) -> tuple[int, str]:
    partial = service.ExportLogsServiceResponse.FromString(answer).partial_success
    return partial.rejected_log_records, partial.error_message


def _rejected_points(answer: bytes) -> tuple[int, str]:
    partial = metrics_service.ExportMetricsServiceResponse.FromString(answer).partial_success
    return partial.rejected_data_points, partial.error_message


def _log_requests(run: Run, resource: list[KeyValue]) -> Iterator[_Request]:
    for batch in _batches(run):
        request = service.ExportLogsServiceRequest()
        logs = request.resource_logs.add()
        logs.resource.attributes.extend(resource)
        logs.scope_logs.add(log_records=batch).scope.name = "distlog"
        yield len(batch), request


def _metric_requests(run: Run, resource: list[KeyValue]) -> Iterator[_Request]:
    """A metric is a gauge. An exemplar holds the step: an attribute would split the series."""
    query = "SELECT name, attempt, rank, step, epoch_us(time) AS us, value FROM metrics"
    rows = streamed(run, query)
    while batch := list(itertools.islice(rows, _BATCH_POINTS)):
        request = metrics_service.ExportMetricsServiceRequest()
        metrics = request.resource_metrics.add()
        metrics.resource.attributes.extend(resource)
        scope = metrics.scope_metrics.add()
        scope.scope.name = "distlog"
        for name, metric_rows in itertools.groupby(batch, lambda row: row["name"]):
            gauge = scope.metrics.add(name=name).gauge
            for row in metric_rows:
                value = {"time_unix_nano": row["us"] * 1000, "as_double": float(row["value"])}
                whose = _attributes({_FIELDS[field]: row[field] for field in ("rank", "attempt")})
                step = _attributes({_FIELDS["step"]: row["step"]})
                point = gauge.data_points.add(attributes=whose, **value)
                point.exemplars.add(filtered_attributes=step, **value)
        yield len(batch), request


def _batches(run: Run) -> Iterator[list[LogRecord]]:
    batch, size = [], 0
    for row in rows_by_rank(run, "logs"):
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
