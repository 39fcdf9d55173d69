"""These events hold series over steps: the loss, learning rates, and the job's own metrics."""

import math
from typing import ClassVar, NamedTuple

from distlog.events.codec import Part, Payload

# What a series is of. Those of the first row are named by distlog, and the others by the job.
LOSS, RATE, FUSED_RATE, NORM, SCALER = AUTOMATIC = ("loss", "lr", "fused_lr", "norm", "scaler")
UNTIL_CHANGED = (RATE, FUSED_RATE, SCALER)  # these are recorded only when they change
USER, TENSORBOARD, REC_METRICS = "user", "tensorboard", "rec_metrics"
TORCHMETRICS, WANDB = "torchmetrics", "wandb"
LIGHTNING, TRAINER, ACCELERATE, RAY = FRAMEWORKS = ("lightning", "trainer", "accelerate", "ray")
SKIPPED_STEPS = "skipped_steps"
WINDOW_STEPS = 64  # the most in a window, until the byte budget joins windows


class Point(NamedTuple):
    step: int
    us: int
    value: float


class Window(NamedTuple):
    """A window sums up consecutive values. None of them stands out, and all or none are finite."""

    first_step: int
    last_step: int
    us: int  # of the last
    values: int
    mean: float
    min: float
    max: float

    @classmethod
    def of(cls, step: int, us: int, value: float) -> "Window":
        return cls(step, step, us, 1, value, value, value)

    def then(self, later: "Window") -> "Window":
        """Returns the window of these values and the later ones."""
        values = self.values + later.values
        if not math.isfinite(later.mean):
            return later._replace(first_step=self.first_step, values=values)
        mean = self.mean * (self.values / values) + later.mean * (later.values / values)
        low, high = min(self.min, later.min), max(self.max, later.max)
        return Window(self.first_step, later.last_step, later.us, values, mean, low, high)


class SeriesPart(Part, kw_only=True):
    name: str
    source: str
    serial: int  # how many of the series' values came before these
    points: list[Point] = []
    windows: list[Window] = []

    def all_windows(self) -> list[Window]:
        """Returns its values in order, with each single value as a window of one."""
        single = [Window(step, step, us, 1, value, value, value) for step, us, value in self.points]
        if not self.windows:
            return single
        return sorted([*single, *self.windows], key=lambda window: (window.us, window.last_step))


class MetricValues(Payload, kw_only=True):
    kind: ClassVar[str] = "job.metrics"
    essential: ClassVar[bool] = False
    series: list[SeriesPart]


class NotableValues(MetricValues, kw_only=True):
    """These values include a loss that stands out, so the byte budget must not remove them."""

    essential: ClassVar[bool] = True


class MetricName(Payload, kw_only=True):
    """Names a series, since the values that wait in a progress record have only its number."""

    kind: ClassVar[str] = "job.metric_name"
    number: int
    name: str
    source: str


class OpenWindow(NamedTuple):
    """A series' last window waits in a progress record until it is complete."""

    number: int
    serial: int
    window: Window


class Waiting(NamedTuple):
    number: int
    serial: int
    step: int
    us: int
    value: float
