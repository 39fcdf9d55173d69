"""Takes the credentials out of URLs before they are shown or recorded."""

import re
from urllib.parse import unquote

from distlog.events.codec import REDACTED

# A password may hold / and @. A user with none is a token on the web, and a name elsewhere.
_LOGIN = re.compile(r"(?<=://)[^/@\s:]*:(?!\d+/)((?:(?!://)\S)+)@|(?<=://)([^/@\s:]{20,})@")
_QUERY = re.compile(r"://(?:(?!://)[^\s?])*(\?\S*)")


def is_url(text: object) -> bool:
    return isinstance(text, str) and bool(re.match(r"(\w+::)*[a-zA-Z][\w+.-]+://", text))


def public(text: str) -> str:
    """Returns `text` with no password, token or query in any of its URLs."""
    text = _LOGIN.sub(lambda m: f"{m[0].partition(':')[0]}@" if m[1] else _user(m), text)
    return _QUERY.sub(lambda match: match[0].removesuffix(match[1]), text)


def _user(match: re.Match[str]) -> str:
    return "" if _is_token(match) else match[0]


def _is_token(match: re.Match[str]) -> bool:
    return match.string.endswith(("http://", "https://"), 0, match.start())


def explain(error: BaseException, url: str) -> str:
    """Words a library's error in one line, without any secret of `url` that it may quote."""
    text = f"{type(error).__name__}: {error}".removeprefix("RunError: ").removesuffix(": ")
    secrets = [m[1] or m[2] for m in _LOGIN.finditer(url) if m[1] or _is_token(m)]
    values = (pair.rpartition("=")[2] for q in _QUERY.findall(url) for pair in q[1:].split("&"))
    secrets += [value for value in values if len(value) > 3]
    text = public(text)
    for secret in sorted({*secrets, *map(unquote, secrets)}, key=len, reverse=True):
        text = text.replace(secret, REDACTED)
    return " ".join(text.split())[:400].rstrip(".")
