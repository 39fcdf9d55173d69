"""Records what a job's calls of `compute()` on torchmetrics' metrics and collections return.

A metric has no name, so its series is named after its class. Values share a series only if they
were computed at the same place in the script, from the same kind of pass, by the same object or
by one that replaced it.
"""

import collections
import functools
import inspect
import itertools
import re
import sys
import weakref
from types import FrameType
from typing import Any, NamedTuple

from distlog.events.job import Limit
from distlog.events.metrics import TORCHMETRICS
from distlog.integrations.metrics import values
from distlog.integrations.metrics.loggers import EVALUATION
from distlog.recording.guard import guarded
from distlog.recording.integration import Integration
from distlog.recording.patching import OUR_FILES, Nesting, before_eager, wrap
from distlog.recording.recorder import active
from distlog.recording.torch_versions import never_compile

# These libraries compute metrics for the job, and have integrations that know the job's names.
_RECORDED_ELSEWHERE = ("lightning", "pytorch_lightning", "torchrec")
_SAYS_EVALUATION = re.compile(r"(^|[^a-z])(e?val|valid|validation|test)($|[^a-z])")
_SITE_FRAMES = 2  # the second tells `evaluate(val)` from `evaluate(test)`
_MAX_SERIES_OF_SITE = 32  # a script may make a new metric for each batch of an evaluation

_clock = itertools.count()  # orders the making and the use of metrics


class _Usage:
    """Holds what is known of one metric or collection, outside the job's object."""

    def __init__(self) -> None:
        self.made_at = self.used_at = next(_clock)
        self.is_evaluating: bool | None = None  # at its latest update


class _Origin(NamedTuple):
    site: tuple[tuple[str, int], ...]  # files and lines
    names: tuple[str, ...]


class _Series:
    """Holds the names of the series that one metric or collection fills."""

    def __init__(self, names: list[str], usage: _Usage) -> None:
        self.names, self.usage = names, usage
        self.step: int | None = None


class _Computing(Nesting):
    members: list[_Usage]  # the metrics that have computed inside the outermost call


_computing = _Computing()
_usages: dict[int, _Usage] = {}  # by id, since `==` on metrics builds a new metric
_series: dict[_Origin, list[_Series]] = collections.defaultdict(list)
_uses_of_name: collections.Counter[str] = collections.Counter()
_wrapped: weakref.WeakSet[Any] = weakref.WeakSet()


def _attach_metric(module: Any) -> None:
    # A metric binds its class's methods in these two. Wrapping all classes would slow the import.
    wrap(module.Metric, "__init__", before_eager(_see_made))
    wrap(module.Metric, "__setstate__", before_eager(_see_made))
    active().on_fork += [_series.clear, _uses_of_name.clear]


def _attach_collection(module: Any) -> None:
    wrap(module.MetricCollection, "compute", _compute_wrapper)


def _see_made(metric: Any, *args: Any, **kwargs: Any) -> None:
    if type(metric).__module__.partition(".")[0] in _RECORDED_ELSEWHERE:
        return
    _usage_of(metric)
    for name, wrapper in (("update", before_eager(_see_update)), ("compute", _compute_wrapper)):
        owner = next(cls for cls in type(metric).__mro__ if name in vars(cls))
        if inspect.isfunction(vars(owner)[name]) and vars(owner)[name] not in _wrapped:
            wrap(owner, name, wrapper)
            _wrapped.add(vars(owner)[name])


def _usage_of(metric: Any) -> _Usage:
    if id(metric) not in _usages:
        _usages[id(metric)] = _Usage()
        weakref.finalize(metric, _usages.pop, id(metric), None).atexit = False
    return _usages[id(metric)]


def _see_update(metric: Any, /, *args: Any, **kwargs: Any) -> None:
    usage = _usage_of(metric)
    usage.used_at, usage.is_evaluating = next(_clock), active().timeline.is_evaluating


def _compute_wrapper(original: Any) -> Any:
    def compute(*args: Any, **kwargs: Any) -> Any:
        with _computing as outermost:
            if outermost:
                _computing.members = []
            result = original(*args, **kwargs)
        _see_computed(result, outermost, *args)
        return result

    for hook in (Nesting.__enter__, Nesting.__exit__, _see_computed):
        never_compile(hook)
    return compute


@guarded
def _see_computed(result: Any, outermost: bool, metric: Any, *args: Any) -> None:
    usage, members = _usage_of(metric), _computing.members
    if not outermost:
        members.append(usage)
        return
    is_collection = isinstance(metric, sys.modules["torchmetrics.collections"].MetricCollection)
    if is_collection and not members:  # all its values came from their caches
        return
    if not (site := _site()):
        return
    if is_collection:
        usage.made_at = min(member.made_at for member in members)
    is_evaluating = any(one.is_evaluating for one in (usage, *members))
    named = _by_name(result, "" if is_collection else type(metric).__name__)
    names = tuple(_in_evaluation(name) if is_evaluating else name for name in named)
    if series := _series_of(usage, _Origin(site, names)):
        for name, value in zip(series.names, named.values(), strict=True):
            values.record(name, TORCHMETRICS, value)


def _site() -> tuple[tuple[str, int], ...]:
    """Returns where the job called `compute`, and nothing if the job did not ask for the value."""
    site: list[tuple[str, int]] = []
    frame: FrameType | None = sys._getframe()
    while frame and len(site) < _SITE_FRAMES:
        code, package = frame.f_code, str(frame.f_globals.get("__name__")).partition(".")[0]
        if package == "torchmetrics" and code.co_name == "forward":  # the value of one batch
            return ()
        if package in _RECORDED_ELSEWHERE and not site:
            return ()
        if package != "torchmetrics" and not code.co_filename.startswith(OUR_FILES):
            site.append((code.co_filename, frame.f_lineno))
        frame = frame.f_back
    return tuple(site)


def _by_name(result: Any, name: str) -> dict[str, Any]:
    if isinstance(result, dict):
        return {f"{name}/{key}".removeprefix("/"): value for key, value in result.items()}
    return {name: result}


def _in_evaluation(name: str) -> str:
    return name if _SAYS_EVALUATION.search(name.lower()) else EVALUATION + name


def _series_of(usage: _Usage, origin: _Origin) -> _Series | None:
    known, step = _series[origin], active().steps.number
    same = (one for one in known if one.usage is usage)
    replaced = (one for one in known if one.usage.used_at < usage.made_at and one.step != step)
    series = next(itertools.chain(same, replaced), None)
    if not series:
        if len(known) == _MAX_SERIES_OF_SITE:
            _state_limit()
            return None
        series = _Series([values.numbered(n, _uses_of_name[n]) for n in origin.names], usage)
        _uses_of_name.update(origin.names)
        known.append(series)
    series.usage, series.step, usage.used_at = usage, step, next(_clock)
    return series


@functools.cache
def _state_limit() -> None:
    active().observe(Limit(what=f"torchmetrics of one line (beyond {_MAX_SERIES_OF_SITE})"))


INTEGRATION = Integration(
    "metrics.torchmetrics",
    {"torchmetrics.metric": _attach_metric, "torchmetrics.collections": _attach_collection},
)
