"""Compares a text with what a formatter made of it, and keeps masked what the formatter masked.

A formatter's output is one string, with a prefix and perhaps a suffix around the message. Every
comparison here goes by whole words, and takes time about in proportion to the text.
"""

import bisect
import collections
import itertools
import json
import re
from collections.abc import Container, Iterator, Sequence
from typing import Any

from distlog.events.codec import REDACTED
from distlog.events.job import TRACEBACK
from distlog.interruptions import ignoring

_WORD = re.compile(r"\w+")
_PIECE = re.compile(r"\w+|\W")
_COLOUR = re.compile(r"\x1b\[[\d;]*m")
_MASK = re.compile(r"[*•]{3,}|[\[<]?(?:redacted|masked|hidden|filtered|x{4,})[\]>]?", re.I)
# A mask next to the text that was kept: a remark in brackets, or one word. The second is reversed.
_MASK_AFTER = re.compile(r"""[^\s"'\[<]*(?:[\[<][^\]>\n]{0,40}[\]>])?""")
_MASK_BEFORE = re.compile(r"""[\]>][^\[<\n]{0,40}[\[<]|[^\s"':|\]>]*""")
_FRAMES = re.compile(r"((?:^  File .*\n(?:    .*\n)*)+)", re.MULTILINE)
_AFTER_ERROR = re.compile(r"\n\n(?:During handling|The above)|\n?\n?Traceback \(most|\n\Z")
_FIELD = re.compile(r"""\b(\w+)["']?[=:]""")
_SIGNS = re.compile(r"\W*")
_SEPARATOR = "\0"
_MAX_MASK_PIECES = 100  # each star is one. A word that stands further on is the formatter's.


def words(text: str) -> list[str]:
    return _WORD.findall(text.lower())


def has_mask(text: str) -> bool:
    return bool(_MASK.search(text))


def readable(output: str) -> str:
    """Removes the colours from a formatter's output, and turns JSON into a line for each field."""
    if output.startswith("{"):
        with ignoring(ValueError, RecursionError):
            output = "\n".join(_lines(json.loads(output)))
    return _COLOUR.sub("", output)


def _lines(value: Any, name: str = "") -> Iterator[str]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _lines(item, key)
    elif isinstance(value, list):
        for item in value:
            yield from _lines(item, name)
    else:
        yield f"{name}: {value}"


def shows_whole(text: str, output: str) -> bool:
    """Tells whether `output` has all of `text`, even if wrapped, indented or coloured."""
    if text in output:
        return True
    shown = iter(words(output))
    return all(word in shown for word in words(_COLOUR.sub("", text)))


def as_shown(text: str, output: str) -> str | None:
    """Returns the part of `output` that stands for `text`, or None if there is no such part."""
    if shows_whole(text, output):
        return text
    wanted, shown = _pieces(text), _pieces(output)
    shared = {piece for piece in set(wanted) & set(shown) if piece[0].isalpha()}
    if not shared:
        return mask[0] if (mask := _MASK.search(output)) else None
    first, start = _start(wanted, shown, shared)
    last, end = _end(wanted, shown, first, start)
    kept = "".join(shown[start:end])
    if first > 0:
        kept = _leading(_MASK_BEFORE, "".join(shown[:start])[::-1])[::-1] + kept
    if last < len(wanted):
        rest = "".join(shown[end:])
        masked, closing = _leading(_MASK_AFTER, rest), _leading(_SIGNS, text[::-1])[::-1]
        kept += masked + (closing if rest.startswith(masked + closing) else "")
    return kept


def _pieces(text: str) -> list[str]:
    return _PIECE.findall(_COLOUR.sub("", text).replace(_SEPARATOR, " "))


def _leading(pattern: re.Pattern[str], text: str) -> str:
    return match[0] if (match := pattern.match(text)) else ""


def _start(wanted: list[str], shown: list[str], shared: set[str]) -> tuple[int, int]:
    """Finds the first piece that the formatter kept, and returns its place in each list."""
    joined = _joined(shown)
    first = next(index for index, piece in enumerate(wanted) if piece in shared)
    # A word may also stand in the prefix, so the longest run from it tells which one is meant.
    ends = range(first + 1, len(wanted) + 1)
    length = bisect.bisect(ends, False, key=lambda end: _joined(wanted[first:end]) not in joined)
    start = joined.count(_SEPARATOR, 0, joined.find(_joined(wanted[first : first + length])))
    while first and start and wanted[first - 1] == shown[start - 1]:
        first, start = first - 1, start - 1
    return first, start


def _end(wanted: list[str], shown: list[str], first: int, start: int) -> tuple[int, int]:
    """Returns the place in each list after the last piece that the formatter kept."""
    places = collections.defaultdict(list)
    for place, pair in enumerate(itertools.pairwise(shown), start=1):
        places[pair].append(place)
    last, end = first + 1, start + 1
    for index in range(last, len(wanted)):
        if index == last and shown[end : end + 1] == [wanted[index]]:
            last, end = last + 1, end + 1
        elif _WORD.match(wanted[index]):  # after a mask, a word is known by what stands before it
            found = places[wanted[index - 1], wanted[index]]
            ahead = bisect.bisect_left(found, end)
            if ahead < len(found) and found[ahead] - end <= _MAX_MASK_PIECES:
                last, end = index + 1, found[ahead] + 1
    return last, end


def _joined(pieces: list[str]) -> str:
    """Joins the pieces with separators, so that a search finds only whole pieces."""
    return _SEPARATOR.join(["", *pieces, ""])


def common(versions: Sequence[str]) -> str:
    """Returns the first version, without the words that any other version has masked."""
    first, *others = versions
    hidden = {word for other in others for word in set(words(first)).difference(words(other))}
    return without_words(first, {word for word in hidden if not has_mask(word)})


def without_words(text: str, hidden: Container[str]) -> str:
    if not hidden:
        return text
    return _WORD.sub(lambda word: REDACTED if word[0].lower() in hidden else word[0], text)


def traceback_as_shown(traceback: str, output: str) -> str:
    """Masks what the formatter masked, and keeps frames that it left out or laid out otherwise."""
    output = output[max(output.find(TRACEBACK), 0) :]
    shown, parts = set(words(output)), _FRAMES.split(traceback)
    for index, part in enumerate(parts):
        if index % 2:
            parts[index] = "".join(_frames_as_shown(part, shown))
        elif error := _AFTER_ERROR.split(part, 1)[0]:
            parts[index] = (as_shown(error, output) or _type_alone(error)) + part[len(error) :]
    return "".join(parts)


def _frames_as_shown(frames: str, shown: set[str]) -> Iterator[str]:
    is_shown = False
    for line in frames.splitlines(keepends=True):
        missing = set(words(line)) - shown
        if line.startswith("  File "):
            is_shown = not missing
        yield without_words(line, missing) if is_shown else line


def without_messages(traceback: str) -> str:
    parts = _FRAMES.split(traceback)
    for index in range(0, len(parts), 2):
        error = _AFTER_ERROR.split(parts[index], 1)[0]
        parts[index] = _type_alone(error) + parts[index][len(error) :]
    return "".join(parts)


def _type_alone(error: str) -> str:
    kind, colon, _ = error.partition(": ")
    return f"{kind}: {REDACTED}" if colon else kind


def fields_as_shown(value: Any, outputs: Sequence[str], hidden: Container[str] = ()) -> Any:
    """Masks `hidden` words, and each value whose name an output has before something else."""
    views = [(set(_FIELD.findall(output)), set(words(output))) for output in outputs]

    def masked(value: Any, name: str) -> Any:
        if isinstance(value, dict):
            return {key: masked(item, key) for key, item in value.items()}
        if isinstance(value, list):
            return [masked(item, name) for item in value]
        if type(value) not in (str, int) or name == "type":  # the last is distlog's own word
            return value
        held = words(str(value))
        if any(name in names and not shown.issuperset(held) for names, shown in views):
            return REDACTED
        return without_words(str(value), hidden) if any(w in hidden for w in held) else value

    return masked(value, "")
