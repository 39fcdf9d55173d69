"""Posts to an OpenTelemetry receiver, and tries again as the OTLP/HTTP specification asks."""

import base64
import contextlib
import email.utils
import http.client
import os
import random
import time
from typing import NamedTuple
from urllib.parse import SplitResult, unquote, urlsplit

from distlog.events.urls import public
from distlog.store.layout import RunError

LOGS, METRICS = "logs", "metrics"
_TIMEOUT_SECONDS = 10
_TRY_AGAIN = (429, 502, 503, 504)
_FIRST_PAUSE_SECONDS, _TRIES = 0.5, 5
_LONGEST_PAUSE_SECONDS = 120
_jitter = random.SystemRandom()


class Outcome(NamedTuple):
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
    """Beside that of the logs. None where theirs is a path of the user's own."""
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


def post(endpoint: Endpoint, body: bytes) -> Outcome:
    url = endpoint.url
    for tries in range(1, _TRIES + 1):
        asked_for = None
        try:
            response, answer = _post_once(endpoint, body)
        except (OSError, http.client.HTTPException) as error:
            problem = f"cannot reach {public(url.geturl())} ({error})"
        else:
            if response.status // 100 == 2:
                return Outcome(
                    answer if "protobuf" in response.getheader("Content-Type", "") else b""
                )
            problem = f"{public(url.geturl())} answered {response.status} {response.reason}"
            if response.status not in _TRY_AGAIN:
                return Outcome(problem=problem, is_unknown_path=response.status == 404)
            asked_for = _retry_after(response.getheader("Retry-After", ""))
        if asked_for and asked_for > _LONGEST_PAUSE_SECONDS:
            return Outcome(problem=f"{problem}, and asks for {asked_for:.0f} s", wants_no_more=True)
        backoff = _FIRST_PAUSE_SECONDS * 2 ** (tries - 1) * _jitter.uniform(0.5, 1)
        # Also after the last try, where it was asked for: the next batch must not come sooner.
        time.sleep(asked_for or (backoff if tries < _TRIES else 0))
    return Outcome(problem=problem, is_unavailable=True)


def _post_once(endpoint: Endpoint, body: bytes) -> tuple[http.client.HTTPResponse, bytes]:
    """Through http.client, which follows no redirect and no proxy to another host."""
    url = endpoint.url
    kind = http.client.HTTPSConnection if url.scheme == "https" else http.client.HTTPConnection
    path = url._replace(scheme="", netloc="", fragment="").geturl()
    with contextlib.closing(kind(url.netloc.rpartition("@")[2], timeout=_TIMEOUT_SECONDS)) as link:
        link.request("POST", path, body, _headers(*endpoint))
        response = link.getresponse()
        return response, response.read(1 << 20)


def _retry_after(header: str) -> float | None:
    """It holds either seconds or a date."""
    if header.strip().isdecimal():
        return int(header)
    date = email.utils.parsedate_tz(header)
    return max(email.utils.mktime_tz(date) - time.time(), 0) if date else None
