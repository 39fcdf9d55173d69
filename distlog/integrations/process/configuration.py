"""Records the settings in the files that the job's arguments name, once on each node."""

import functools
import os
import re
import sys
from collections.abc import Iterator

from distlog.events.setup import Configuration
from distlog.integrations.process import config_formats, config_settings
from distlog.integrations.process.config_formats import LeftOut
from distlog.interruptions import ignoring, pass_on
from distlog.recording.guard import guarded
from distlog.recording.integration import Integration
from distlog.recording.place import RANK
from distlog.recording.recorder import active
from distlog.store import disks, files

# A configuration has a few kilobytes. YAML is parsed in Python, at about 2 ms a kilobyte.
_MAX_BYTES = 64 << 10
_MAX_FILES = 8
_PATIENCE_SECONDS = 2  # for all the files, whose disk may be frozen
_OPTION = re.compile(r"--?[A-Za-z]")
_recorded_in = 0  # a process id


def _attach(module: object) -> None:
    # A script may change its folder and its arguments before it joins the job.
    with ignoring(FileNotFoundError):  # the working directory was deleted
        record = functools.partial(_record, os.getcwd(), sys.orig_argv[1:])
        active().on_open.append(record)


@guarded
def _record(folder: str, arguments: list[str]) -> None:
    global _recorded_in
    place = active().place
    if not place or place.role != RANK or _recorded_in == os.getpid():
        return
    local_rank = os.environ.get("LOCAL_RANK") or os.environ.get("SLURM_LOCALID") or str(place.rank)
    if local_rank == "0":
        _recorded_in = os.getpid()
        for event in configurations(folder, arguments, sys.argv[1:]):
            active().emit(event)


def configurations(folder: str, *commands: list[str]) -> Iterator[Configuration]:
    """Yields an event for each file that exists, with its settings or the reason for none."""
    options: dict[str, str] = {}
    for command in commands:
        for option, path in _named_files(command):
            options.setdefault(path, option)
    if not options:
        return
    contents: dict[str, bytes | LeftOut | None] = {}

    def read_all() -> None:
        for path, option in options.items():
            read = sum(isinstance(content, bytes) for content in contents.values())
            contents[path] = _read(folder, path, option, is_one_too_many=read >= _MAX_FILES)

    disks.unless_frozen(read_all, _PATIENCE_SECONDS)
    for path, option in options.items():
        content = contents.get(path, LeftOut("its disk did not answer"))
        if content is not None:
            yield _event(option, path, content)


def _named_files(arguments: list[str]) -> Iterator[tuple[str, str]]:
    """Finds `--config a.yaml b.yaml`, `--config=a.yaml,b.yaml`, `key=a.yaml` and `a.yaml`."""
    option = ""
    for word in arguments:
        name, equals, value = word.partition("=")
        if equals:
            yield from ((name, path) for path in _paths_in(value))
        if _OPTION.match(word):
            option = "" if equals else word
        elif word.endswith(".py"):  # the option before it was Python's
            option = ""
        else:  # even with an equals sign, since a folder may be called lr=0.1
            yield from ((option, path) for path in _paths_in(word))


def _paths_in(value: str) -> list[str]:
    parts = [part.strip("'\" ").removeprefix("@") for part in value.strip("[]").split(",")]
    paths = parts if all(map(config_formats.is_known, parts)) else [value]
    return [path for path in paths if config_formats.is_known(path) and "://" not in path]


def _read(folder: str, path: str, option: str, is_one_too_many: bool) -> bytes | LeftOut | None:
    """Returns None where there is no such file, as for one that the job is yet to write."""
    location = os.path.join(folder, os.path.expanduser(path))
    if not os.path.exists(location):
        return None
    if reason := config_settings.reason_in_name(option, path):
        return LeftOut(reason)
    if is_one_too_many:
        return LeftOut(f"only {_MAX_FILES} files are read")
    try:
        with files.open_regular(location) as file:  # reading a pipe would empty it for the job
            content = file.read(_MAX_BYTES + 1)
    except OSError as error:
        pass_on(error)
        return LeftOut(f"it cannot be read ({error.strerror})")
    if len(content) > _MAX_BYTES:
        return LeftOut(f"it is larger than {_MAX_BYTES >> 10} KiB")
    return content


def _event(option: str, path: str, content: bytes | LeftOut) -> Configuration:
    if isinstance(content, LeftOut):
        return Configuration(option=option, path=path, left_out=str(content))
    try:
        settings = config_settings.settings_in(config_formats.parse(path, content))
    except LeftOut as reason:
        pass_on(reason)
        return Configuration(option=option, path=path, left_out=str(reason))
    return Configuration(option=option, path=path, settings=settings)


INTEGRATION = Integration("process.configuration", {"sys": _attach})
