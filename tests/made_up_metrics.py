"""Metrics of made-up jobs."""

from distlog.events.metrics import LOSS, MetricValues, Point, SeriesPart


def with_metric(made, value, steps=range(100), name="loss", source=LOSS):
    """`value(step, rank)` gives each rank's value."""
    for rank in made.ranks:
        points = [Point(step, made.us + step, value(step, rank)) for step in steps]
        part = SeriesPart(name=name, source=source, serial=0, points=points)
        made.add(MetricValues(series=[part]), steps[-1], [rank])
    return made
