"""Follows which data a train pipeline holds as it turns from evaluation to training, and notes
when it stops with no step. `pipeline.py` tells it of each fetch and each call."""

import collections
import inspect
import operator
import sys
import weakref
from typing import Any, NamedTuple

from msgspec.structs import replace

from distlog.events.passes import Handover, IdleStop
from distlog.integrations.process import stacks
from distlog.integrations.torch import passes
from distlog.recording import schedule
from distlog.recording.guard import guarded
from distlog.recording.integration import Integration
from distlog.recording.recorder import active

_REMEMBERED_FETCHES = 16  # the deepest of TorchRec's pipelines holds four batches
# These iterators know how many items they have left.
_OF_SEQUENCES: tuple[type, ...] = (type(iter([])), type(iter(())))


class _Fetch(NamedTuple):
    is_training: bool  # the pipeline was, when it fetched the batch
    iterator: int  # the id of the one that it was given
    loader_pass: passes.OpenPass | None  # if a DataLoader made the batch during the fetch
    left: int  # the batches that a list's iterator still had


class Feed:
    """What one pipeline has fetched lately."""

    def __init__(self) -> None:
        self.is_training = True
        self._fetches: collections.deque[_Fetch] = collections.deque(maxlen=_REMEMBERED_FETCHES)
        self._at_turn: tuple[list[_Fetch], int] | None = None  # the fetches, and how many it held
        self._has_evaluated = self._has_trained = False
        self._idle_stop: IdleStop | None = None  # the last, unless a step has followed it
        self._last_batch = 0  # the id of the last one that this call fetched

    @guarded
    def before_call(self, pipeline: Any, is_training: bool) -> None:
        self.is_training, self._last_batch, passes.state.delivering = is_training, 0, None
        if is_training and self._has_evaluated:
            self._at_turn = list(self._fetches), _held(pipeline)

    def note_fetch(self, iterator: Any, batch: Any) -> None:
        source, passes.state.delivering = passes.state.delivering, None
        if id(batch) == self._last_batch and not source:  # a subclass has called its base
            return
        self._last_batch = id(batch)
        if source and self.is_training:
            source.dataset.feeds_training = True
        left = operator.length_hint(iterator) if type(iterator) in _OF_SEQUENCES else 0
        self._fetches.append(_Fetch(self.is_training, id(iterator), source, left))

    @guarded
    def after_call(self) -> None:
        self._has_evaluated = not self.is_training
        if self.is_training:
            self._has_trained = True
            if stop := self._idle_stop:
                self._idle_stop = None
                active().observe(replace(stop, is_unread=False, has_recovered=True))
            if self._at_turn:
                self._record_turn(*self._at_turn)
        self._at_turn = None

    @guarded
    def after_stop(self, pipeline: Any, iterator: Any) -> None:
        if not self.is_training:
            return
        has_trained, self._has_trained = self._has_trained, False
        if has_trained:
            return
        number = totals.idle_stops
        totals.idle_stops += 1
        if schedule.is_compared(number):
            unasked = _unasked_pass(iterator)
            self._idle_stop = IdleStop(
                pipeline=type(pipeline).__name__,
                number=number,
                is_unread=bool(unasked) or _is_at_start(iterator),
                is_persistent=bool(unasked and unasked.event.is_persistent),
                site=stacks.own_line(sys._getframe()),
            )
            active().observe(self._idle_stop, active().steps.next_number)

    def _record_turn(self, fetches: list[_Fetch], held: int) -> None:
        """A loop may rightly end its evaluation's iterator with the first training batches."""
        first_held = max(len(fetches) - held, 0)
        evaluated = {fetch.loader_pass for fetch in fetches[:first_held]}
        leaked = untraced = 0
        for fetch in fetches[first_held:]:
            if fetch.is_training:
                continue
            if source := fetch.loader_pass:
                leaked += source in evaluated and not source.dataset.feeds_training
            elif fetches[-1].left and fetch.iterator != self._fetches[-1].iterator:
                leaked += 1
            else:
                untraced += 1
        is_first = (leaked and not totals.leaked) or (untraced and not totals.untraced)
        totals.leaked += leaked
        totals.untraced += untraced
        totals.turns += 1
        if is_first or schedule.is_compared(totals.turns):
            event = Handover(turns=totals.turns, leaked=totals.leaked, untraced=totals.untraced)
            event.site = stacks.own_line(sys._getframe())
            active().observe(event)


class _Totals:
    turns = leaked = untraced = idle_stops = 0


totals = _Totals()
_feeds: dict[int, tuple[Feed, Any]] = {}  # by the pipeline's id, with a weak reference to it


def feed_of(pipeline: Any) -> Feed | None:
    found = _feeds.get(id(pipeline))
    return found[0] if found else _new_feed(pipeline)


@guarded
def _new_feed(pipeline: Any) -> Feed | None:
    if INTEGRATION.is_disabled:
        return None
    key = id(pipeline)
    _feeds[key] = Feed(), weakref.ref(pipeline, lambda _: _feeds.pop(key, None))
    return _feeds[key][0]


def _held(pipeline: Any) -> int:
    """Returns how many batches the pipeline has fetched and not yet used."""
    fields = vars(pipeline)
    if isinstance(queue := fields.get("batches"), collections.deque):
        return sum(batch is not None for batch in queue)
    return int(fields.get("_cur_batch") is not None)


def _unasked_pass(iterator: Any) -> passes.OpenPass | None:
    """The iterator may be a wrapper, as from `map`, around the training loader's newest pass."""
    found = passes.state.by_iterator.get(id(iterator))
    newest = passes.state.newest
    if not found and newest and newest.dataset.feeds_training:
        found = newest
    is_unasked = found and not (found.is_asked or found.event.ending or found.event.is_reused)
    return found if is_unasked else None


def _is_at_start(iterator: Any) -> bool:
    if type(iterator) in _OF_SEQUENCES:
        return operator.length_hint(iterator) > 0
    is_generator = inspect.isgenerator(iterator)
    return is_generator and inspect.getgeneratorstate(iterator) == inspect.GEN_CREATED


INTEGRATION = Integration.called_by_others("torchrec.feeding", "torchrec")
