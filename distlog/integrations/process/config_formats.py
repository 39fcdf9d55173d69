"""Parses TOML, YAML, JSON and INI into plain data. It runs no code, and follows no include.

A parser is imported only for a job that was given a file of its format.
"""

import io
import itertools
import json
import os
import re
from collections.abc import Callable
from typing import Any

import msgspec

from distlog.interruptions import pass_on

MAX_VALUES = 5000  # a few nested YAML aliases can stand for billions
TOO_MANY = f"it has more than {MAX_VALUES:,} values"
_YAML_TAG = "tag:yaml.org,2002:"
_EXPONENT = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+")  # to PyYAML, 1e-3 is a text
_LINE = re.compile(r"\bline:? +(\d+)")


class LeftOut(Exception):
    """Says why a file's settings are not stored."""


def is_known(path: str) -> bool:
    return _ending(path) in _FORMATS


def parse(path: str, content: bytes) -> Any:
    name, parser = _FORMATS[_ending(path)]
    # This reads a BOM, UTF-16 and any kind of newline. Bytes that are not UTF-8 show as \xe9.
    encoding = json.detect_encoding(content)
    text = io.TextIOWrapper(io.BytesIO(content), encoding, "backslashreplace").read()
    try:
        return parser(text)
    except LeftOut as reason:
        pass_on(reason)
        raise
    except ImportError as error:
        pass_on(error)
        raise LeftOut(f"no parser of {name} is installed") from None
    except Exception as error:
        pass_on(error)
        # The parser's own words may quote a secret.
        lines = _LINE.findall(str(error))
        raise LeftOut(
            f"it is not valid {name}" + (f" (line {lines[-1]})" if lines else "")
        ) from None


def _ending(path: str) -> str:
    return os.path.splitext(path)[1].lower()


def _ini(text: str) -> Any:
    import configparser

    parser = configparser.RawConfigParser(strict=False, default_section="")
    parser.read_string(text)
    return {section: dict(parser.items(section)) for section in parser.sections()}


def _yaml(text: str) -> Any:
    """Walks the nodes, since a loader would call the constructors that the job has registered."""
    import yaml

    scalars = yaml.constructor.SafeConstructor()
    readers: dict[str, Callable[[Any], Any]] = {
        "null": scalars.construct_yaml_null,
        "bool": scalars.construct_yaml_bool,
        "int": scalars.construct_yaml_int,
        "float": scalars.construct_yaml_float,
        "str": _yaml_text,
        "timestamp": _yaml_text,
    }
    visits = itertools.count()

    def plain(node: Any) -> Any:
        if next(visits) > 2 * MAX_VALUES:  # each value has a key
            raise LeftOut(TOO_MANY)
        tag = node.tag.removeprefix(_YAML_TAG)
        if isinstance(node, yaml.ScalarNode):
            return readers[tag](node) if tag in readers else f"{tag} {node.value}".strip()
        if isinstance(node, yaml.SequenceNode):
            items = [plain(item) for item in node.value]
            return items if tag in ("seq", "python/tuple") else {"(tag)": tag, "(items)": items}
        inherited: dict[str, Any] = {}
        given = {} if tag == "map" else {"(tag)": tag}
        for key, value in node.value:
            if key.tag == f"{_YAML_TAG}merge":
                for base in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                    inherited = plain(base) | inherited
            else:
                name = key.value if isinstance(key, yaml.ScalarNode) else str(plain(key))
                given[name] = plain(value)
        return inherited | given

    # The loader in C would overflow the stack on deep nesting.
    documents = [plain(node) for node in yaml.compose_all(text, yaml.SafeLoader)]
    filled = [document for document in documents if document is not None]
    if len(filled) > 1:
        raise LeftOut("it has several YAML documents")
    return filled[0] if filled else {}


def _yaml_text(node: Any) -> str | float:
    is_number = node.style is None and _EXPONENT.fullmatch(node.value)
    return float(node.value) if is_number else node.value


_FORMATS: dict[str, tuple[str, Callable[[str], Any]]] = {
    ".toml": ("TOML", msgspec.toml.decode),
    ".yaml": ("YAML", _yaml),
    ".yml": ("YAML", _yaml),
    ".json": ("JSON", json.loads),
    ".ini": ("INI", _ini),
    ".cfg": ("INI", _ini),
}
