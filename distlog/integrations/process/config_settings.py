"""Tells a file of settings from one of keys or of data, and takes the secrets out of the first."""

import hashlib
import json
import math
import os
import re
from collections.abc import Iterator
from typing import Any

from distlog.events import secret_shapes
from distlog.events.codec import MAX_DEPTH, MAX_NUMBER, REDACTED
from distlog.events.secret_names import Secrecy, is_secret, secrecy_of
from distlog.events.secrets import redact_command, without
from distlog.events.urls import public
from distlog.integrations.process.config_formats import MAX_VALUES, TOO_MANY, LeftOut

KEYS, DATA = "it looks like a file of keys", "it looks like data"
# These are matched against whole words of a file's name and of its option.
_WORDS_OF_KEYS = re.compile(
    r"\b(secrets?|credentials?|creds|keyfile|apikeys?|passwords?|kubeconfig|service ?account"
    r"|dotenv)\b|^ env\b"
    # These count only at a name's end: token_classification.yaml is a configuration.
    r"|\b(keys?|token|o?auth|cookies?|vault)( (file|path|json|toml|ya?ml|ini|cfg))?($| \|)"
)
_WORDS_OF_DATA = re.compile(
    r"\b(tokenizer|vocab(ulary)?|merges|(special|added) tokens|(safetensors|bin) index)\b"
)
# JSON is also the usual format of samples and results, so these count in its case alone.
_WORDS_OF_JSON_DATA = re.compile(
    r"\b(data(sets?)?|annotations?|ann|labels?|captions?|prompts?|samples|corpus|manifest|index"
    r"|splits?|(train|val|valid|validation|eval|test|dev) (file|json|set|list|path)"
    r"|input|out(put)?|results?|predictions?|metrics)\b"
)
_WORDS_OF_SETTINGS = re.compile(r"\b(config(uration)?s?|cfg|conf|settings|args|h?params)\b")
# A file with all the top-level names of one of these rows is of that kind.
_NAMES_OF_KEYS = (
    {"private_key", "client_email"},  # a service account
    {"client_id", "refresh_token"},
    {"clusters", "users"},  # a kubeconfig
    {"auths"},  # Docker's logins
    {"kty"},  # a JSON web key
)
_NAMES_OF_DATA = ({"weight_map"}, {"added_tokens"}, {"added_tokens_decoder"})
_LEAST_RECORDS = 20  # a longer list of mappings is a data set, and no list of layers
_LEAST_IDS = 20  # so many different whole numbers, and nothing else, are a vocabulary
_LEAST_SENTENCE_WORDS = 4
_MAX_CHARACTERS = 200  # of a value; a digest stands for the rest
# In a configuration, these names hold secrets too. `sort_key: user_id` is too short for one.
_KEY_NAME = re.compile(r"(key|webhook([-_]?url)?|dsn|salt|pwd?|connection[-_]?string)$", re.I)
_LEAST_KEY_CHARACTERS = 12
_WORDS_ONLY = re.compile(r"[a-z]{1,15}\d{0,2}([_./]([a-z]{1,15}\d{0,2}|\d{1,3}))+")

Names = tuple[str, ...]  # from the top of a file down to a value


def reason_in_name(option: str, path: str) -> str | None:
    """Says why a file must not even be opened."""
    names = [re.sub(r"[^a-z]+", " ", name.lower()) for name in (os.path.basename(path), option)]
    words = " | ".join(name.rstrip() for name in names)
    if _WORDS_OF_KEYS.search(words) or secrecy_of(option):
        return KEYS
    is_json_data = path.lower().endswith(".json") and _WORDS_OF_JSON_DATA.search(words)
    if _WORDS_OF_DATA.search(words) or (is_json_data and not _WORDS_OF_SETTINGS.search(words)):
        return DATA
    return None


def settings_in(document: Any) -> dict[str, Any]:
    """Returns the values by dotted name. It raises LeftOut for a file of keys or of data."""
    if not isinstance(document, dict) or any(names <= document.keys() for names in _NAMES_OF_DATA):
        raise LeftOut(DATA)
    if document.get("kind") == "Secret" or any(n <= document.keys() for n in _NAMES_OF_KEYS):
        raise LeftOut(KEYS)
    if _is_vocabulary(document):
        raise LeftOut(DATA)
    settings = {}
    for names, value in _leaves((), document):
        settings[".".join(names)] = _storable(names, value)
        if len(settings) > MAX_VALUES:
            raise LeftOut(TOO_MANY)
    if 2 * sum(value == REDACTED for value in settings.values()) > len(settings):
        raise LeftOut(KEYS)
    return settings


def _is_vocabulary(mapping: dict[str, Any]) -> bool:
    """A vocabulary numbers its entries without a gap, in either direction."""
    if len(mapping) < _LEAST_IDS:
        return False
    ids = {value for value in mapping.values() if type(value) is int}
    counts_up = len(ids) == len(mapping) and max(ids) - min(ids) < 2 * len(ids)
    return counts_up or all(map(str.isdigit, mapping))


def _is_data_set(items: list[Any]) -> bool:
    records = [item for item in items if isinstance(item, dict)]
    texts = [value for record in records for value in record.values() if isinstance(value, str)]
    sentences = sum(len(text.split()) >= _LEAST_SENTENCE_WORDS for text in texts)
    return len(records) > _LEAST_RECORDS or sentences >= len(records) > 1


def _leaves(names: Names, value: Any) -> Iterator[tuple[Names, Any]]:
    """A list of plain values is one setting. A table inside a configuration is left out."""
    if len(names) > MAX_DEPTH:
        raise LeftOut(f"it is nested more than {MAX_DEPTH} deep")
    if isinstance(value, dict):
        if _is_vocabulary(value):
            yield names, _summary(value)
            return
        # Kubernetes and its kin write a variable as {name: API_KEY, value: ...}.
        label = value.get("name")
        for key, item in value.items():
            is_hidden = key == "value" and isinstance(label, str) and secrecy_of(label)
            yield from _leaves((*names, key), REDACTED if is_hidden else item)
    elif isinstance(value, list) and any(isinstance(item, dict | list) for item in value):
        if _is_data_set(value):
            yield names, _summary(value)
            return
        for position, item in enumerate(value):
            yield from _leaves((*names, str(position)), item)
    else:
        yield names, value


def _summary(table: dict[str, Any] | list[Any]) -> str:
    return f"<{len(table)} entries, digest {_digest(repr(table))}>"


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:8]


def _storable(names: Names, value: Any) -> Any:
    if isinstance(value, list):
        items = [_public(names, item) for item in value]
        words = redact_command([str(item) for item in items])  # it may be a command line
        items = [
            word if REDACTED in word else item for item, word in zip(items, words, strict=True)
        ]
        value = json.dumps(items, ensure_ascii=False)
    else:
        value = _public(names, value)
    if isinstance(value, str) and len(value) > _MAX_CHARACTERS:
        return f"{value[:_MAX_CHARACTERS]}<cut, digest {_digest(value)}>"
    return value


def _public(names: Names, value: Any) -> Any:
    """Returns a plain value that JSON can hold, with no secret in it."""
    if value is None or isinstance(value, bool):
        return value
    text = str(value)
    if _is_hidden(names, text):
        return REDACTED
    if isinstance(value, int) and abs(value) < MAX_NUMBER:
        return value
    if isinstance(value, float) and math.isfinite(value):
        return value
    return redact_command([public(without(text, secret_shapes.find(text)))])[0]


def _is_hidden(names: Names, text: str) -> bool:
    """A name's secrecy holds for all that lies below it."""
    if is_secret(text, max(map(secrecy_of, names), default=Secrecy.NONE)):
        return True
    is_long = len(text) >= _LEAST_KEY_CHARACTERS and not _WORDS_ONLY.fullmatch(text)
    return is_long and any(map(_KEY_NAME.search, names))
