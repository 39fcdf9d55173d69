"""Recognises secrets in text whose values distlog was never told: by shape, or by a name before.

Every event passes `may_hold`, so each pattern waits behind a word that it needs. No pattern goes
over the same text from many starts, which would be quadratic.
"""

import re
import string
from collections.abc import Iterator

from distlog.events.secret_names import JUDGED_CHARACTERS, Secrecy, is_secret, secrecy_of

Span = tuple[int, int]

_AS_ZEROS = bytes.maketrans(b"123456789", b"0" * 9)
_MAX_OUTLINES, _MAX_OUTLINE_BYTES = 2048, 1000  # together, at most 2 MB of a process's memory
clean_outlines: set[bytes] = set()
_LONG_WORD = b"w" * 20  # each token with a well-known prefix holds a word at least this long
_AS_WORDS = bytes.maketrans((string.ascii_letters + string.digits + "_-").encode(), b"w" * 64)
_PREFIXED = re.compile(
    r"(?:(?<![\w-])|(?<=\\[nt]))"
    r"(?:(?:hf_|gh[pousr]_)[A-Za-z\d]{20}|A[KS]IA[A-Z\d]{16}|AIza[\w-]{35}"
    r"|(?:github_pat_|glpat-|xox[abprs]-|wandb_v1_)[\w-]{20}"
    r"|sk-(?=[\w-]{0,60}?[A-Za-z\d]{16})[\w-]{20}"
    r"|eyJ[\w-]{10,}\.eyJ[\w-]+\.[\w-])[\w-]*",
    re.ASCII,
)
# By the word that each needs. They read lowered text, and their group is the secret.
_SHAPES = {
    word: re.compile(pattern)
    for word, pattern in {
        # A password may hold / and @, but a port or an image's digest is none.
        "@": r"""://(?:[^/@\s:"]*:(?!\d+[/?,])((?:(?!://)[^\s"])+)@(?!sha256:)"""
        r"|(?:(?<=http://)|(?<=https://))([\w.~-]{20,})@)",
        "sig": r"""sig(?:(?<=[?&;]sig)|nature(?<=[?&;-]signature))=([^&\s"'\\<>){]+)""",
        "key": r"""key=(?<=[?&]key=)([^&\s"'\\<>){]+)"""
        r"|key-----(?<=private key-----)\s+([a-z\d+/=][a-z\d+/=\s]{15,})",
        "bearer": r"bearer +((?=[a-z]*[\d_~+/=-]|[a-z]{16})[\w.~+/=-]{6,})",
        "hooks": r"hooks(?:\.slack\.com/services|(?<=/api/webhooks))/([\w/-]{16,})",
    }.items()
}
# Quotes may be escaped, as in JSON inside JSON, and a name and its value may be coloured apart.
_GAP = r"(?: |(?:\x1b|\\u001b)\[[\d;]{0,20}m){0,60}"
_QUOTE = r"""\\{0,7}["']"""
_BETWEEN = (
    rf"(?P<between>(?:{_QUOTE}\]?)?{_GAP}(?:=>|=(?!=)|:(?!:))|{_QUOTE},| \.{{3,}} | ){_GAP}"
    r"(?!\d+\.\d+[ ,}])"  # a metric, such as loss_per_token=0.3
    rf"(?=[\[(]?[bu]?(?P<quote>{_QUOTE})|\S)"
)
_NAME_ENDS = {
    word: re.compile(rf"{word}{rest}(?={_BETWEEN}(?P<value>))")
    for word, rest in {
        "token": "",
        "pass": "(?:w(?:or)?ds?|phrase)?",
        "key": "(?<![\"']key)s?(?:_?id)?",
        "secret": "s?",
        "auth": "(?:orization)?",
        "credential": "s?",
        "cookie": "",
        "_p": "(?:wd|at)",
    }.items()
}
_WORDS = tuple({*_SHAPES, *_NAME_ENDS})
_NAME_CHARACTERS = 48  # how far back a name is read
_IN_NAMES = string.ascii_lowercase + string.digits + "_.-"
_BARE_VALUE = re.compile(r"""(?:(?:bearer|basic|token) +)?((?:[^\s"'\\&,;)}\x1b]|\\[^"'])*)""")
_QUOTED_VALUES = {
    '"': re.compile(r'((?:[^"\\\n]|\\.)*)'),
    "'": re.compile(r"((?:[^'\\\n]|\\.)*)"),
}
_VALUE_IN_ESCAPED_QUOTES = re.compile(r"""((?:[^"'\\\n]|\\+[^"'\\\n])*)""")
# A traceback's source line names where a secret comes from, as in token=os.getenv("HF_TOKEN").
_CODE = re.compile(r"[a-z_][a-z_.]*(?:[(\[](?![\w-]*\d)|$)")


def may_hold(line: bytes) -> bool:
    """Tells whether a line of JSON needs a closer look."""
    if len(line) > _MAX_OUTLINE_BYTES:
        return _look_at(line)
    # Most lines differ from an earlier one only in their digits, and one look does for all.
    outline = line.translate(_AS_ZEROS)
    if outline in clean_outlines:
        return False
    if _look_at(line):
        return True
    if len(clean_outlines) >= _MAX_OUTLINES:
        clean_outlines.clear()
    clean_outlines.add(outline)
    return False


def _look_at(line: bytes) -> bool:
    lowered = line.lower().decode("latin-1")
    for word in _WORDS:
        if word in lowered and _has_candidate(_without_escaped_spaces(lowered), word):
            return True
    return _LONG_WORD in line.translate(_AS_WORDS) and bool(_PREFIXED.search(line.decode()))


def _without_escaped_spaces(text: str) -> str:
    return text.replace("\\n", "  ").replace("\\t", "  ") if "\\" in text else text


def _has_candidate(lowered: str, word: str) -> bool:
    if word in _SHAPES and _SHAPES[word].search(lowered):
        return True
    if word in _NAME_ENDS and _NAME_ENDS[word].search(lowered):
        return any(_secrecy_at(match) for match in _NAME_ENDS[word].finditer(lowered))
    return False


def find(text: str) -> Iterator[Span]:
    """Yields the spans of the secrets, in no order. They may overlap."""
    encoded = text.encode("ascii", "replace")  # so that every character keeps its place
    if _LONG_WORD in encoded.translate(_AS_WORDS):
        yield from (match.span() for match in _PREFIXED.finditer(text))
    lowered = encoded.lower().decode()
    words = [word for word in _WORDS if word in lowered]
    spaced = _without_escaped_spaces(lowered).replace("\t", " ") if words else ""
    for word in words:
        if word in _SHAPES:
            yield from (
                match.span(match.lastindex or 0) for match in _SHAPES[word].finditer(spaced)
            )
        if word in _NAME_ENDS:
            yield from _named_values(text, lowered, _NAME_ENDS[word].finditer(spaced))


def _named_values(text: str, lowered: str, names: Iterator[re.Match[str]]) -> Iterator[Span]:
    end = 0
    for name in names:
        if name.start() < end or not (secrecy := _secrecy_at(name)):
            continue
        if quote := name["quote"]:
            pattern, at = _QUOTED_VALUES.get(quote, _VALUE_IN_ESCAPED_QUOTES), name.end("quote")
        else:
            pattern, at = _BARE_VALUE, name.end("value")
        value = text[slice(*_span(pattern, lowered, at, at + JUDGED_CHARACTERS))]
        if is_secret(value, secrecy) and (quote or not _is_code(value)):
            start, end = _span(pattern, lowered, at, len(text))
            yield start, end


def _span(pattern: re.Pattern[str], text: str, start: int, end: int) -> Span:
    match = pattern.match(text, start, end)
    assert match  # each pattern of a value also takes an empty one
    return match.span(1)


def _is_code(value: str) -> bool:
    if value.startswith(("{", "[", "(")):  # an f-string's field, or what has names of its own
        return True
    if not (code := _CODE.match(value)):
        return False
    return code[0].endswith(("(", "[")) or bool(secrecy_of(value) and re.search(r"[._]", value))


def _secrecy_at(match: re.Match[str]) -> Secrecy:
    """Returns the secrecy of the name whose end one of `_NAME_ENDS` has found."""
    before = match.string[max(match.end() - _NAME_CHARACTERS, 0) : match.end()]
    name = before[len(before.rstrip(_IN_NAMES)) :]
    earlier = before[: -len(name)]
    # Before a mere space or comma, a name is just a word, unless it is a flag or begins a pair.
    is_listed = match["between"].endswith(",")
    is_pair = is_listed and earlier.rstrip("\\\"'").endswith("(")
    if (is_listed or match["between"] == " ") and not (name.startswith("--") or is_pair):
        return Secrecy.NONE
    if name in ("key", "token", "pass") and earlier.endswith(" "):  # "API key", "forward pass"
        name = f"{earlier[:-1].rpartition(' ')[2]} {name}"
    return secrecy_of(name)
