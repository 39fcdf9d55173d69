"""Posts to an OpenTelemetry receiver, and tries again as the OTLP/HTTP specification asks."""

import base64
import contextlib
import os
import random
from typing import NamedTuple
from urllib.parse import SplitResult, unquote, urlsplit

import urllib3
from urllib3.exceptions import HTTPError, InvalidHeader

from distlog.events.urls import public
from distlog.store.layout import RunError

LOGS, METRICS = "logs", "metrics"
_TIMEOUT_SECONDS = 10
_LONGEST_PAUSE_SECONDS = 120
_MAX_ANSWER_BYTES = 1 << 20


class _PauseTooLong(Exception):
    """The receiver asks for a longer pause than an export can wait."""


class _Retry(urllib3.Retry):  # type: ignore[misc]
    RETRY_AFTER_STATUS_CODES = frozenset({429, 502, 503, 504})  # OTLP allows a retry after no other

    def get_retry_after(self, response: urllib3.HTTPResponse) -> float | None:
        seconds = None
        with contextlib.suppress(InvalidHeader):
            seconds = super().get_retry_after(response)
        if seconds and seconds > _LONGEST_PAUSE_SECONDS:
            raise _PauseTooLong(f"{_status_of(response)}, and asks for {seconds:.0f} s")
        return seconds

    def get_backoff_time(self) -> float:
        """OTLP asks for jitter, which urllib3 has only from version 2."""
        return super().get_backoff_time() * random.SystemRandom().uniform(0.5, 1)


_RETRY = _Retry(
    total=4,
    backoff_factor=0.5,
    allowed_methods=["POST"],
    status_forcelist=_Retry.RETRY_AFTER_STATUS_CODES,
    raise_on_status=False,
)


class PostResult(NamedTuple):
    answer: bytes = b""  # a protobuf message, where the receiver took the request
    problem: str = ""
    is_unavailable: bool = False  # the fault is not that of this one request
    is_unknown_path: bool = False
    wants_no_more: bool = False  # for longer than an export can wait


class Endpoint(NamedTuple):
    url: SplitResult
    signal: str


def logs_endpoint(target: str | None) -> Endpoint:
    """There is no default: logs go only where the user says."""
    exact = target or os.environ.get("OTEL_EXPORTER_OTLP_LOGS_ENDPOINT")
    given = exact or os.environ.get("OTEL_EXPORTER_OTLP_ENDPOINT")
    if not given:
        raise RunError("name an endpoint, with -o URL or DISTLOG_EXPORT=otlp=URL")
    url = _checked(given)
    base = url.path.rstrip("/")
    return Endpoint(url if exact and base else url._replace(path=f"{base}/v1/{LOGS}"), LOGS)


def metrics_endpoint(target: str | None, logs: Endpoint) -> Endpoint | None:
    """Metrics go beside the logs. Returns None if the logs go to a path of the user's own."""
    if not target and (exact := os.environ.get("OTEL_EXPORTER_OTLP_METRICS_ENDPOINT")):
        return Endpoint(_checked(exact), METRICS)
    base, usual, rest = logs.url.path.rpartition(f"/v1/{LOGS}")
    return (
        Endpoint(logs.url._replace(path=f"{base}/v1/{METRICS}"), METRICS)
        if usual and not rest
        else None
    )


def _checked(given: str) -> SplitResult:
    url = urlsplit(given)
    if url.scheme not in ("http", "https") or not url.hostname:
        raise RunError(f"{public(given)} is not an http:// or https:// URL")
    return url


def _headers(url: SplitResult, signal: str) -> dict[str, str]:
    headers = {"Content-Type": "application/x-protobuf"}
    for variable in ("OTEL_EXPORTER_OTLP_HEADERS", f"OTEL_EXPORTER_OTLP_{signal.upper()}_HEADERS"):
        pairs = (pair.partition("=") for pair in os.environ.get(variable, "").split(","))
        headers |= {name.strip(): unquote(value).strip() for name, _, value in pairs if value}
    if url.username:
        login = unquote(f"{url.username}:{url.password or ''}").encode()
        headers["Authorization"] = f"Basic {base64.b64encode(login).decode()}"
    return headers


def post(endpoint: Endpoint, body: bytes) -> PostResult:
    """Follows no redirect and uses no proxy, so the records reach no other host."""
    shown = public(endpoint.url.geturl())
    try:
        with urllib3.PoolManager(retries=_RETRY, timeout=_TIMEOUT_SECONDS) as pool:
            url = endpoint.url._replace(netloc=endpoint.url.netloc.rpartition("@")[2], fragment="")
            options = {"headers": _headers(*endpoint), "redirect": False, "preload_content": False}
            with pool.urlopen("POST", url.geturl(), body=body, **options) as response:
                answer = response.read(_MAX_ANSWER_BYTES)
        is_unavailable = response.status in _RETRY.status_forcelist
        if is_unavailable:  # the next batch must not come sooner than the receiver asks
            _RETRY.sleep_for_retry(response)
    except _PauseTooLong as pause:
        return PostResult(problem=f"{shown} {pause}", wants_no_more=True)
    except HTTPError as error:
        return PostResult(
            problem=f"cannot reach {shown} ({_first_cause(error)})", is_unavailable=True
        )
    if response.status // 100 == 2:
        return PostResult(answer if "protobuf" in response.headers.get("Content-Type", "") else b"")
    problem = f"{shown} {_status_of(response)}"
    return PostResult(b"", problem, is_unavailable, is_unknown_path=response.status == 404)


def _status_of(response: urllib3.HTTPResponse) -> str:
    return f"answered {response.status} {response.reason}"


def _first_cause(error: BaseException) -> BaseException:
    """urllib3's own messages name its objects, and the path with any secret in its query."""
    while isinstance(error, HTTPError) and error.__context__:
        error = error.__context__
    return error
