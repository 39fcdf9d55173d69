"""Exports metrics as TensorBoard's event files, which W&B can import too."""

import itertools
import socket
from collections.abc import Iterable

from distlog.analysis.run import Run
from distlog.export.files import writing
from distlog.export.unfolding import Row, streamed
from distlog.store import layout
from distlog.store.layout import RunError

try:
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.summary.writer.record_writer import RecordWriter
except ImportError:
    raise RunError("it needs the tensorboard extra: pip install tensorboard") from None

_QUERY = """
    SELECT attempt, rank, name, step, epoch_us(time) AS us, value FROM metrics
    UNION ALL
    SELECT attempt, NULL, name, step, epoch_us(max(time)), avg(value) FROM metrics
    WHERE (SELECT count(DISTINCT rank) FROM metrics) > 1 GROUP BY attempt, name, step
    ORDER BY attempt, rank, us, step"""


def export(run: Run, target: str | None) -> str:
    """Writes a folder for each rank, and one for their mean. TensorBoard shows each as a run."""
    folder = target or str(run.path / layout.EXPORTS / "tensorboard")
    [about] = run.sql("SELECT attempts, (SELECT count(*) FROM metrics) AS values FROM runs")
    if not about["values"]:
        raise RunError("the run has no metrics")
    for (attempt, rank), rows in itertools.groupby(
        streamed(run, _QUERY), lambda row: (row["attempt"], row["rank"])
    ):
        part = "mean" if rank is None else f"rank_{rank}"
        if about["attempts"] > 1:  # whose steps may overlap
            part = f"attempt_{attempt}/{part}"
        _write(f"{folder.rstrip('/')}/{part}", rows)
    return folder


def _write(folder: str, rows: Iterable[Row]) -> None:
    first, *rest = rows
    # W&B takes a file only if its name has a time and a host, as TensorBoard's writer gives it.
    name = f"events.out.tfevents.{first['us'] // 10**6}.{socket.gethostname()}"
    with writing(folder, name) as path, open(path, "wb") as file:
        writer = RecordWriter(file)
        writer.write(
            Event(wall_time=first["us"] / 1e6, file_version="brain.Event:2").SerializeToString()
        )
        for row in (first, *rest):
            event = Event(wall_time=row["us"] / 1e6, step=row["step"])
            event.summary.value.add(tag=row["name"], simple_value=float(row["value"]))
            writer.write(event.SerializeToString())
