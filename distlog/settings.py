"""Reads the settings from DISTLOG_* variables and the arguments of `distlog.init`."""

import difflib
import os
import re
import shlex
import shutil
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import msgspec

from distlog.interruptions import pass_on

LEVELS = {
    "TRACE": 5,
    "DEBUG": 10,
    "INFO": 20,
    "SUCCESS": 25,
    "WARNING": 30,
    "ERROR": 40,
    "CRITICAL": 50,
}
ON = ("1", "true", "yes", "on")
_OFF = ("0", "false", "no", "off")
_PREFIX = "DISTLOG_"
ALERT_VARIABLE = "DISTLOG_ALERT"  # its value is a secret


class Settings(msgspec.Struct, frozen=True):
    dir: str = "distlog-runs"
    name: str = ""
    level: int = 0  # 0 where none was asked for
    console: str = "plain"
    stall_seconds: float = 120.0
    export: tuple[str, ...] = ()  # each is NAME or NAME=TARGET
    upload: str = ""
    alert: str = ""  # a URL, or a command as a shell would split it
    max_bytes: int = 10 << 30
    exit_seconds: float = 10.0
    port: int = 0
    watch: tuple[str, ...] = ()
    watch_every: int = 0
    watch_keep: int = 0
    disable: tuple[str, ...] = ()
    constraints: str = ""
    ids: tuple[str, ...] = ()  # patterns of tables


def parse_bytes(text: str) -> int:
    """Reads 4096, 1e9, 500MB or 1.5 GiB. K, M, G and T alone are binary, as in Slurm."""
    match = re.fullmatch(r"([\d_.]+(?:e\d{1,2})?)\s*(?:([kmgt])(i?b?)|b)?", text.strip().lower())
    if not match:
        raise ValueError("expected a size such as 500MB or 2GiB")
    number, unit, suffix = match.groups()
    base = 1000 if suffix == "b" else 1024
    return int(float(number) * base ** (" kmgt".index(unit) if unit else 0))


def parse_level(text: str) -> int:
    name = {"WARN": "WARNING", "FATAL": "CRITICAL"}.get(text.upper(), text.upper())
    if name not in LEVELS and not name.isdecimal():
        raise ValueError(f"expected a number or one of {', '.join(LEVELS)}")
    return LEVELS.get(name) or int(name)


def parse_list(text: str) -> tuple[str, ...]:
    """Slurm cannot pass a comma in a variable, so `+`, `;` and spaces separate too."""
    return tuple(re.findall(r"[^,;+\s'\"]+", text))


def _interval(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise ValueError("expected a number of steps of 1 or more")
    return int(text)


def _kept_bytes(text: str) -> int:
    if 0 < (size := parse_bytes(text)) < 1000:
        raise ValueError("expected a size such as 500MB")
    return size


def _seconds(text: str) -> float:
    match = re.fullmatch(r"(\d*\.?\d+)\s*(s|m|min|h)?", text.lower())
    if not match or float(match[1]) == 0:
        raise ValueError("expected a number of seconds above 0")
    return float(match[1]) * {"m": 60, "min": 60, "h": 3600}.get(match[2], 1)


def _budget(text: str) -> int:
    size = parse_bytes(text)
    if size < 100_000:
        raise ValueError("expected at least 100KB")
    return size


def _port(text: str) -> int:
    if not text.isdecimal() or int(text) > 65535:
        raise ValueError("expected a port from 0 to 65535")
    return int(text)


def _console(text: str) -> str:
    if text.lower() not in ("plain", "merged"):
        raise ValueError("expected plain or merged")
    return text.lower()


def _exports(text: str) -> tuple[str, ...]:
    """Splits only at a separator that stands before a name, since a target may hold one too."""
    entries = re.split(r"[,;+\s]+(?=[\w.-]+(?:[=,;+\s]|$)|$)", text.lstrip(",;+"))
    return tuple(dict.fromkeys(filter(None, entries)))


def _directory(text: str) -> str:
    if "://" in text:
        raise ValueError("expected a directory; DISTLOG_UPLOAD takes a URL")
    return os.path.expanduser(text)


def _path_or_url(text: str) -> str:
    return text if "://" in text else os.path.abspath(os.path.expanduser(text))


def _receiver(text: str) -> str:
    if scheme := re.match(r"([a-zA-Z][\w+.-]*)://", text):
        if scheme[1].lower() not in ("http", "https") or len(text.split()) > 1:
            raise ValueError("expected an http or https URL with no space in it, or a program")
        return text
    program, *arguments = [text] if os.path.isfile(text) else shlex.split(text) or [""]
    program = os.path.expanduser(program)
    if not (path := shutil.which(program) or shutil.which(os.path.abspath(program))):
        raise ValueError("it is not an http or https URL, and no executable file has that name")
    return shlex.join([os.path.abspath(path), *arguments])  # scripts change directory


def _tables(text: str) -> tuple[str, ...]:
    if text.lower() in _OFF:
        return ()
    return ("*",) if text.lower() in ON else parse_list(text)


_PARSERS: dict[str, Callable[[str], Any]] = {
    "dir": _directory,
    "name": str,
    "level": lambda text: max(parse_level(text), 1),
    "console": _console,
    "stall_seconds": _seconds,
    "export": _exports,
    "upload": _path_or_url,
    "alert": _receiver,
    "max_bytes": _budget,
    "exit_seconds": _seconds,
    "port": _port,
    "watch": parse_list,
    "watch_every": _interval,
    "watch_keep": _kept_bytes,
    "disable": lambda text: parse_list(text.lower()),
    "constraints": _path_or_url,
    "ids": _tables,
}


def unquoted(text: str) -> str:
    """Removes the quotes that Docker leaves around a value from an env file."""
    match = re.fullmatch(r"""(["'])((?:(?!\1).)*)\1""", text.strip(), re.DOTALL)
    return (match[2] if match else text).strip()


def suggestion(typed: str, known: Iterable[str]) -> str:
    """Ends a sentence about an unknown name, with the nearest known name if there is one."""
    near = difflib.get_close_matches(typed, known, n=1, cutoff=0.8)
    return f"; did you mean {near[0]}?" if near else "."


def read(overrides: Mapping[str, object] | None = None) -> tuple[Settings, list[str]]:
    """Returns the settings, and one sentence for each value that had to be ignored."""
    given = {name: text for name, text in os.environ.items() if name.startswith(_PREFIX)}
    for key, value in (overrides or {}).items():
        if value is not None:
            listed = value if isinstance(value, list | tuple) else [value]
            given[_PREFIX + key.upper()] = ",".join(map(str, listed))
    parsers = {_PREFIX + key.upper(): parse for key, parse in _PARSERS.items()}
    values, problems = {}, []
    for name, text in given.items():
        if name not in parsers:
            problems.append(f"{name} is not a setting and is ignored{suggestion(name, parsers)}")
        elif unquoted(text):
            try:
                values[name.removeprefix(_PREFIX).lower()] = parsers[name](unquoted(text))
            except ValueError as error:
                pass_on(error)
                shown = name if name == ALERT_VARIABLE else f"{name}={text!r}"
                problems.append(f"{shown} is ignored: {error}.")
    # Scripts change directory, and the run must not move with them.
    values["dir"] = os.path.abspath(values.get("dir", Settings().dir))
    return Settings(**values), problems
