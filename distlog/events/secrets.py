"""Finds tokens and passwords in the environment and the command line."""

import functools
import itertools
import json
import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from urllib.parse import quote, quote_plus, unquote, unquote_plus

from distlog.events.codec import REDACTED, encode

_SECRET_NAME = re.compile(
    r"(token|secret|passw(or)?d|passphrase|credentials?|(^|_)(pass|auth|authorization|pat|sas)"
    r"|_pwd|(api|access|secret|private|account|license|wandb|auth)_?key(_id)?)$"
)
_NOT_SECRET = re.compile(r"(^|_)(bos|eos|pad|unk|sep|cls|mask|per|max|forward|backward)_\w+$")
_EMBEDDED = re.compile(
    r"://[^/@\s:]*:([^/\s]+)@"  # user:password@host
    r"|\bBearer\s+([\w.~+/=-]+)"
    r"|\b((?:hf_|gh[pousr]_|github_pat_|glpat-|sk-|xox[abp]-)[\w-]{20,}|A[KS]IA[A-Z0-9]{16})"
    r"|[?&](?:sig|signature|key|x-amz-signature|x-amz-credential)=([^&\s]+)",
    re.IGNORECASE,
)
# name=value, name: value and --name value, also inside JSON or a quoted shell command
_PAIR = re.compile(r"""(?=((?<![\w.-])[\w.-]+)["']?(?:\s*[=:]\s*|\s+)["']?([^\s"'&,;}]+))""")
# A shorter value, such as "true", also stands in ordinary log lines.
MIN_SCRUBBED_LENGTH = 6
_MIN_KEY_LENGTH = 12


def _is_secret(name: str) -> bool:
    words = re.sub(r"[^a-z0-9]+", "_", name.lower()).strip("_")
    return bool(_SECRET_NAME.search(words)) and not _NOT_SECRET.search(words)


def _is_path(value: str) -> bool:
    """Not just any leading slash: one base64 key in 64 has one."""
    # By name alone, since a look at a network disk can take for ever.
    return value.startswith("/") and value.split("/")[1] in os.listdir("/")


def _embedded(text: str) -> Iterator[str]:
    for match in _EMBEDDED.finditer(text):
        yield match[match.lastindex or 0]
    yield from (value for name, value in _PAIR.findall(text[:10_000]) if _is_secret(name))


def _in_command(command: Sequence[str]) -> Iterator[tuple[int, str]]:
    for index, (before, argument) in enumerate(itertools.pairwise(["", *command])):
        name, equals, value = argument.partition("=")
        takes_secret = before.startswith("-") and "=" not in before and _is_secret(before)
        if takes_secret and not argument.startswith("--"):
            yield index, argument
        elif equals and value and _is_secret(name):
            yield index, value
        else:
            yield from ((index, secret) for secret in _embedded(argument))


def redact_command(command: Sequence[str]) -> list[str]:
    redacted = list(command)
    for index, secret in _in_command(command):
        redacted[index] = REDACTED.join(redacted[index].rsplit(secret, 1))
    return redacted


def find_secrets(environment: Mapping[str, str], command: Sequence[str]) -> list[str]:
    """The values to take out of every event, longest first."""
    return list(_find_secrets(tuple(environment.items()), tuple(command)))


@functools.lru_cache(1)  # a forked child would otherwise spend most of its first line on this
def _find_secrets(environment: tuple[tuple[str, str], ...], command: tuple[str, ...]) -> list[str]:
    found = {secret for _, secret in _in_command(command)}
    for name, value in environment:
        # SORT_KEY=user_id is none.
        if _is_secret(name) or (name.upper().endswith("_KEY") and len(value) >= _MIN_KEY_LENGTH):
            found.update([value, *value.splitlines()])  # printed lines are recorded one by one
        found.update(_embedded(value))
    usable = (s for s in found if len(s) >= MIN_SCRUBBED_LENGTH and not _is_path(s))
    forms = {form for s in usable for form in _as_printed(s) if len(form) >= MIN_SCRUBBED_LENGTH}
    return sorted(forms, key=len, reverse=True)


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


class Secrets:
    def __init__(self, values: Sequence[str] = ()) -> None:
        """`values` has the longest first."""
        self._values = values
        self._encoded = [encode(value.encode(errors="replace").decode())[1:-1] for value in values]

    @classmethod
    def of_process(cls, ignored_variable: str) -> "Secrets":
        environment = {name: v for name, v in os.environ.items() if name != ignored_variable}
        return cls(find_secrets(environment, [*sys.orig_argv, *getattr(sys, "argv", [])]))

    def may_be_in(self, line: bytes) -> bool:
        """Tells quickly whether an encoded event has to be redacted."""
        return any(secret in line for secret in self._encoded)

    def redact(self, text: str) -> str:
        if not self._values:
            return text
        found = [secret for secret in self._values if secret in text]
        # In one pass, or a secret could match within the mark that another has left.
        return re.sub("|".join(map(re.escape, found)), REDACTED, text) if found else text
