"""A log line waits for the job's handlers, so that what they mask is never stored."""

import abc
import collections
import threading

from distlog.events.codec import REDACTED
from distlog.events.job import TRACEBACK, Log
from distlog.events.secrets import MIN_SCRUBBED_LENGTH
from distlog.integrations.logs import masks
from distlog.recording.guard import guarded
from distlog.recording.recorder import Recorder, active
from distlog.settings import LEVELS

_ERROR = LEVELS["ERROR"]
CALL = "the call of the logger"
by_thread: dict[int, list["PendingLine"]] = {}  # the innermost call is last
# What the job has masked lately. It may come up again where none of the job's masks sees it.
_masked_words: collections.deque[str] = collections.deque(maxlen=256)


def needs_showing(level: int) -> bool:
    """Tells whether a line of this level is stored only if one of the job's handlers shows it."""
    return level < LEVELS["INFO"] and not active().settings.level


def record(recorder: Recorder, log: Log, level: int, step: int | None) -> None:
    if (spool := recorder.spool) and level < _ERROR:
        recorder.write_line(spool, Log.kind, log, step)  # as `observe` would, but sooner
    else:
        recorder.observe(log, step)


def masked_again(text: str) -> str:
    return masks.without_words(text, set(_masked_words)) if _masked_words else text


class PendingLine(abc.ABC):
    """Holds one call of a logger, and what the job's handlers have made of it so far."""

    def __init__(self, level: int, message: str | None, is_replay: bool = False) -> None:
        """`message` is None while only the job's code could make it. A replay is never stored."""
        self.original = self.latest = message
        self.rewritten: list[str] = []  # the messages that filters have put in its place
        self.outputs: list[tuple[str | None, str]] = []  # each with the message that went in
        self.origin: tuple[float, int] | None = None  # the time and line number of its record
        self.is_formatting = False
        self.holders = [CALL]  # it is stored once the last of these lets go
        self._hidden: set[str] = set()  # words that were masked
        self._outer: PendingLine | None = None  # the line that a handler passes on as this one
        self._level, self._is_replay, self._step = level, is_replay, active().steps.number
        self._is_stored = False

    @abc.abstractmethod
    def describe(self) -> Log:
        """Returns the line as an event, with its original message."""

    def begin(self) -> None:
        by_thread.setdefault(threading.get_ident(), []).append(self)

    def came_as(self, text: str, is_warning: bool = False) -> None:
        """A handler may pass its line on to another logger, whose masks then count for it."""
        lines = by_thread[threading.get_ident()]
        outer = lines[-2] if self._is_replay and len(lines) > 1 else None
        if outer and outer.latest and (is_warning or outer.latest in text):
            self._outer = outer

    def end(self) -> None:
        leave()
        if outer := self._outer:
            outer.outputs += [(outer.latest, output) for _, output in self.outputs]
        self.release(CALL)

    def release(self, holder: str) -> None:
        if holder in self.holders:
            self.holders.remove(holder)
        if not self.holders:
            self.store()

    @guarded
    def store(self) -> None:
        was_stored, self._is_stored = self._is_stored, True
        if was_stored or (needs_showing(self._level) and not self.outputs):
            return
        log = self.describe()
        self._mask(log)  # a replay's too, to learn what the job hides
        if not self._is_replay:
            record(active(), log, self._level, self._step)

    def _mask(self, log: Log) -> None:
        original = log.message
        log.message = self._message(original)
        self._note_hidden(original, log.message)
        if not (self.outputs or self.rewritten):
            log.message = masked_again(log.message)
        if log.traceback or log.extra:
            outputs = [masks.readable(text) for _, text in self.outputs]
            log.traceback = log.traceback and self._traceback(log.traceback, outputs)
            beside_message = [output.replace(log.message, "") for output in outputs]
            log.extra = masks.fields_as_shown(log.extra, beside_message, self._hidden)

    def _message(self, original: str) -> str:
        if not self.rewritten and all(original in output for _, output in self.outputs):
            return original  # the usual case, sooner
        versions, is_shown = list(self.rewritten), False
        for given, output in self.outputs:
            message = original if given is None else given
            shown = message if message in output else _message_as_shown(message, output)
            is_shown = is_shown or shown is not None
            if shown is not None and shown != message:
                versions.append(shown)
        # What a filter has only added to is no mask, and would keep equal lines of ranks apart.
        if masked := [text for text in versions if not masks.shows_whole(original, text)]:
            return masks.common(masked[::-1])
        return REDACTED if self.outputs and not is_shown else original

    def _traceback(self, traceback: str, outputs: list[str]) -> str:
        with_frames = [output for output in outputs if TRACEBACK in output or "File " in output]
        if not outputs:
            return masked_again(traceback)
        if not with_frames:
            return masks.without_messages(traceback)
        versions = [masks.traceback_as_shown(traceback, output) for output in with_frames]
        masked = masks.common([text for text in versions if text != traceback] or [traceback])
        self._note_hidden(traceback, masked)
        return masks.without_words(masked, self._hidden.intersection(_masked_words))

    def _note_hidden(self, text: str, masked: str) -> None:
        if masked == text:
            return
        hidden = set(masks.words(text)).difference(masks.words(masked))
        self._hidden |= hidden
        # A formatter that cuts long lines or drops messages has hidden no secret.
        if masks.has_mask(masked.replace(REDACTED, "")):
            long_ones = {word for word in hidden if len(word) >= MIN_SCRUBBED_LENGTH}
            _masked_words.extend(long_ones.difference(_masked_words))


def _message_as_shown(message: str, output: str) -> str | None:
    output = masks.readable(output)
    # A traceback's source lines may hold the message too.
    return masks.as_shown(
        message, output if TRACEBACK in message else output.partition(TRACEBACK)[0]
    )


def current() -> PendingLine | None:
    lines = by_thread.get(threading.get_ident())
    return lines[-1] if lines else None


def leave() -> None:
    thread = threading.get_ident()
    by_thread[thread].pop()
    if not by_thread[thread]:
        del by_thread[thread]


def flush() -> None:
    """Stores this thread's waiting lines, since a handler may end the process."""
    for line in by_thread.get(threading.get_ident(), ()):
        line.store()
