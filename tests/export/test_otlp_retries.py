"""The OTLP exporter and a receiver in trouble, as the specification has it."""

import email.utils
import http.server
import time
from types import SimpleNamespace

import pytest
from launching import cli
from made_up import MadeUp
from opentelemetry.proto.collector.logs.v1 import logs_service_pb2 as service
from servers import serving
from urllib3.util import retry

import distlog
from distlog.events.job import Log
from distlog.export import otlp


@pytest.fixture
def export(monkeypatch):
    """Sends lines a to e one by one. An answer is a status, and headers or a partial success."""
    received, pauses = [], []
    monkeypatch.setattr(otlp, "_BATCH_BYTES", 1)
    monkeypatch.setattr(retry, "time", SimpleNamespace(sleep=pauses.append, time=time.time))

    def run(*answers):
        waiting = list(answers)

        class Receiver(http.server.BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers["Content-Length"]))
                [logs] = service.ExportLogsServiceRequest.FromString(body).resource_logs
                received.append(logs.scope_logs[0].log_records[0].body.string_value)
                status, details = waiting.pop(0) if waiting else (200, {})
                if status is None:
                    return  # the connection is dropped
                self.send_response(status)
                self.send_header("Content-Type", "application/x-protobuf")
                if status != 200:
                    for name, value in details.items():
                        self.send_header(name, value)
                self.end_headers()
                if status == 200:
                    self.wfile.write(
                        service.ExportLogsServiceResponse(
                            partial_success=details
                        ).SerializeToString()
                    )

        made = MadeUp(1)
        for letter in "abcde":
            made.add(Log(level="INFO", message=letter, source="stdout"))
        with serving(Receiver) as url:
            try:
                said = cli("export", made.load().path, "--to", "otlp", "-o", url)
            except distlog.RunError as error:
                said = f"failed: {error}"
        return "".join(received), pauses, said

    return run


def test_it_waits_as_long_as_it_is_asked_to(export):
    date = email.utils.formatdate(time.time() + 90, usegmt=True)
    sent, pauses, said = export(
        (429, {"Retry-After": "7"}), (503, {"Retry-After": date}), (None, {})
    )
    assert sent == "aaaabcde" and "5 log records" in said
    assert pauses[0] == 7 and 30 < pauses[1] <= 90 and 1 <= pauses[2] <= 2


def test_a_refused_batch_is_not_sent_again_and_costs_only_itself(export):
    sent, _, said = export(
        (400, {}), (200, {"rejected_log_records": 1, "error_message": "too old"})
    )
    assert sent == "abcde"
    assert "only 3 of 5 log records" in said and "400" in said and "too old" in said


@pytest.mark.parametrize("status", [307, 413])
def test_no_header_makes_it_follow_a_redirect_or_repeat_a_refused_batch(export, status):
    sent, pauses, said = export((status, {"Retry-After": "1", "Location": "/elsewhere"}))
    assert (sent, pauses) == ("abcde", []) and f"answered {status}" in said


def test_a_pause_that_cannot_be_read_is_no_reason_to_give_up(export):
    assert export((503, {"Retry-After": "soon"}))[0] == "aabcde"


def test_the_next_batch_also_waits_as_long_as_the_last_answer_asks(export):
    assert export(*[(429, {"Retry-After": "7"})] * 5)[:2] == ("aaaaabcde", [7] * 5)


def test_dropped_connections_are_named_once_in_plain_words(export):
    sent, _, said = export(*[(None, {})] * 99)
    assert sent == "aaaaabbbbbccccc" and said.count("cannot reach") == 1
    assert "(Remote end closed connection without response)" in said


def test_a_warning_is_passed_on_and_is_no_failure(export):
    said = export((200, {"error_message": "deprecated field"}))[2]
    assert "deprecated field" in said and not said.startswith("failed")


def test_a_batch_that_runs_out_of_tries_does_not_take_the_later_ones_along(export):
    sent, _, said = export(*[(503, {})] * 5)
    assert sent == "aaaaabcde" and "only 4 of 5" in said


@pytest.mark.parametrize(
    ("answers", "expected"),
    [([(503, {})] * 99, "aaaaabbbbbccccc"), ([(429, {"Retry-After": "3600"})], "a")],
)
def test_a_receiver_that_stays_away_is_left_alone(export, answers, expected):
    sent, _, said = export(*answers)
    assert sent == expected and "only 0 of 5" in said
