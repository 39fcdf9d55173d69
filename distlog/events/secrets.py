"""Takes secrets out of text: those of the environment and the command line, and any that show."""

import functools
import itertools
import json
import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from urllib.parse import quote, quote_plus, unquote, unquote_plus

from distlog.events import secret_shapes
from distlog.events.codec import REDACTED, encode
from distlog.events.secret_names import is_path, secrecy_of

# name=value, name: value and --name value, also inside JSON or a quoted shell command
_PAIR = re.compile(r"""(?=((?<![\w.-])[\w.-]+)["']?(?:\s*[=:]\s*|\s+)["']?([^\s"'&,;}]+))""")
# A shorter value, such as "true", also stands in ordinary log lines.
MIN_SCRUBBED_LENGTH = 6
_MIN_KEY_LENGTH = 12
_MAX_LATER_VALUES = 200  # each is looked for in every event, and a job may renew its tokens
# The secrets that entered the environment after the start, oldest first.
_later: tuple[str, ...] = ()


def _embedded(text: str) -> Iterator[str]:
    yield from (text[start:end] for start, end in secret_shapes.find(text))
    end = 0
    for pair in _PAIR.finditer(text[:10_000]):
        if pair.start() >= end and secrecy_of(pair[1]):
            end = pair.end(2)
            yield pair[2]


def _in_command(command: Sequence[str]) -> Iterator[tuple[int, str]]:
    for index, (before, argument) in enumerate(itertools.pairwise(["", *command])):
        name, equals, value = argument.partition("=")
        takes_secret = before.startswith("-") and "=" not in before and secrecy_of(before)
        if takes_secret and not argument.startswith("--"):
            yield index, argument
        elif equals and value and secrecy_of(name):
            yield index, value
        else:
            yield from ((index, secret) for secret in _embedded(argument))


def redact_command(command: Sequence[str]) -> list[str]:
    redacted = list(command)
    for index, secret in _in_command(command):
        redacted[index] = REDACTED.join(redacted[index].rsplit(secret, 1))
    return redacted


def find_secrets(environment: Mapping[str, str], command: Sequence[str]) -> list[str]:
    """Lists the values to take out of every event, longest first."""
    return list(_find_secrets(tuple(environment.items()), tuple(command)))


@functools.lru_cache(1)  # a forked child would otherwise spend most of its first line on this
def _find_secrets(environment: tuple[tuple[str, str], ...], command: tuple[str, ...]) -> list[str]:
    found = {secret for _, secret in _in_command(command)}
    for name, value in environment:
        found.update(_in_variable(name, value))
    return sorted(_printed_forms(found), key=len, reverse=True)


def note_variable(name: str, value: str) -> set[str]:
    """Has later events redact the secrets in a variable, and returns those that are new."""
    global _later
    if new := _printed_forms(_in_variable(name, value)).difference(_later):
        _later = (*_later, *new)[-_MAX_LATER_VALUES:]
    return new


def _in_variable(name: str, value: str) -> Iterator[str]:
    # SORT_KEY=user_id is none.
    if secrecy_of(name) or (name.upper().endswith("_KEY") and len(value) >= _MIN_KEY_LENGTH):
        yield from (value, *value.splitlines())  # printed lines are recorded one by one
    if name == "DISTLOG_ALERT":  # whoever has a webhook's path can post to its chat
        for url, path in re.findall(r"""(://[^/\s"']+([^\s"']*))""", value):
            yield url.removeprefix("://")
            if len(path) >= _MIN_KEY_LENGTH:
                yield path
    yield from _embedded(value)


def _printed_forms(secrets: Iterable[str]) -> set[str]:
    usable = (s for s in secrets if len(s) >= MIN_SCRUBBED_LENGTH and not is_path(s))
    return {form for s in usable for form in _as_printed(s) if len(form) >= MIN_SCRUBBED_LENGTH}


def _as_printed(secret: str) -> set[str]:
    """A job decodes a password from its URL or encodes it for one, and prints it inside a dict."""
    raw = os.fsencode(secret)
    forms = {
        secret,
        unquote(secret),
        unquote_plus(secret),
        quote(raw),
        quote(raw, ""),
        quote_plus(raw),
    }
    for _ in range(2):  # a repr may stand inside another, or inside JSON
        forms |= {escaped for form in forms for escaped in _escaped(form)}
    return forms


def _escaped(text: str) -> Iterator[str]:
    yield repr(text)[1:-1]
    yield repr(text + '"')[1:-2]  # in a longer text that has both kinds of quote
    yield ascii(text)[1:-1]
    yield repr(os.fsencode(text))[2:-1]
    yield json.dumps(text)[1:-1]
    yield json.dumps(text, ensure_ascii=False)[1:-1]


def without(text: str, spans: Iterable[secret_shapes.Span]) -> str:
    """Replaces the spans in one pass, or a secret could match within the mark of another."""
    pieces, done = [], 0
    for start, end in sorted(spans):
        if start >= done:
            pieces += [text[done:start], REDACTED]
        done = max(done, end)
    return "".join([*pieces, text[done:]]) if pieces else text


class Secrets:
    __slots__ = ("_encoded", "_from_start", "_later")

    def __init__(self, values: Sequence[str] = ()) -> None:
        self._from_start = values
        self._catch_up()

    @classmethod
    def of_process(cls, ignored_variable: str) -> "Secrets":
        environment = {name: v for name, v in os.environ.items() if name != ignored_variable}
        return cls(find_secrets(environment, [*sys.orig_argv, *getattr(sys, "argv", [])]))

    def _catch_up(self) -> None:
        later = _later
        values = {*self._from_start, *later}
        self._encoded = [encode(value.encode(errors="replace").decode())[1:-1] for value in values]
        self._later = later  # last, since another thread may be recording

    def may_be_in(self, line: bytes) -> bool:
        """Tells quickly whether an encoded event has to be redacted. It has a twin in C."""
        if self._later is not _later:
            self._catch_up()
        for secret in self._encoded:
            if line.find(secret) >= 0:  # `in` takes twice as long on bytes
                return True
        return secret_shapes.may_hold(line)

    def redact(self, text: str) -> str:
        if len(text) < MIN_SCRUBBED_LENGTH:
            return text
        spans = list(secret_shapes.find(text))
        for secret in (*self._from_start, *_later):
            if secret in text:
                spans += [match.span() for match in re.finditer(re.escape(secret), text)]
        return without(text, spans)
