"""Metrics as TensorBoard's own reader and an OTLP receiver get them."""

import http.server
import math

import pytest
from launching import cli
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from servers import serving
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import distlog
from distlog.testing import run_ranks


@pytest.fixture
def run():
    def job(rank):
        print("started")
        for step in range(3):
            distlog.step(step)
            distlog.metric("eval/auc", step + rank if step < 2 else math.inf)

    return run_ranks(job, 2)


def test_tensorboard_reads_each_rank_and_their_mean(run):
    cli("export", run.path, "--to=tensorboard", "-o", "board")
    for folder, first in (("rank_0", 0), ("rank_1", 1), ("mean", 0.5)):
        scalars = EventAccumulator(f"board/{folder}").Reload().Scalars("eval/auc")
        assert [(s.step, s.value) for s in scalars] == [(0, first), (1, first + 1), (2, math.inf)]


@pytest.mark.parametrize(("status", "said"), [(200, "6 metric values"), (404, "takes no metrics")])
def test_otlp_gets_gauges_and_a_receiver_of_logs_alone_is_no_failure(run, status, said):
    bodies = {}

    class Receiver(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            bodies[self.path] = self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(status if "metrics" in self.path else 200)
            self.end_headers()

    with serving(Receiver) as url:
        assert said in cli("export", run.path, "--to=otlp", "-o", url)
    request = ExportMetricsServiceRequest.FromString(bodies["/v1/metrics"])
    [metric] = request.resource_metrics[0].scope_metrics[0].metrics
    found = [
        (
            p.attributes[0].value.int_value,
            p.exemplars[0].filtered_attributes[0].value.int_value,
            p.as_double,
        )
        for p in metric.gauge.data_points
    ]
    assert metric.name == "eval/auc"
    assert found == [(r, s, s + r if s < 2 else math.inf) for r in (0, 1) for s in range(3)]
