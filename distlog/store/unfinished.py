"""Turns the line that a rank was printing when it died into an event like any other."""

from pathlib import Path

from distlog.events.codec import Line, encode_lines
from distlog.events.job import Log
from distlog.store import progress
from distlog.store.layout import ESSENTIAL, Writer

_SOURCES = {1: "stdout", 2: "stderr"}


def segments_for(folder: Path, pattern: str = "*") -> dict[str, bytes]:
    """Returns, by name, the missing segments for the unfinished lines in these progress records."""
    found = {}
    for path in sorted(folder.glob(pattern + progress.SUFFIX)):
        writer, lines = Writer.of(path.name), progress.read_unfinished_lines(path)
        if not (writer and lines and (state := progress.read_state(path))):
            continue
        # A writer of its own, named alike by whoever does this.
        name = writer._replace(token=f"{int(writer.token, 16) ^ 1:06x}").segment_name(ESSENTIAL, 0)
        if not (folder / name).exists():
            events = []
            for seq, (fd, (us, text)) in enumerate(lines.items()):
                log = Log(level="INFO", message=text.rstrip("\r"), source=_SOURCES[fd])
                events.append(Line(seq, us, Log.kind, log, state.step))
            found[name] = encode_lines(events)
    return found
