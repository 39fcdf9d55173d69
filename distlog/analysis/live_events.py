"""The essential events of a job that is still running. Equal ones of many ranks are one object."""

import contextlib
import functools
from collections.abc import Container, Iterable, Iterator
from pathlib import Path

import msgspec

from distlog.events.codec import Payload
from distlog.store import layout, shared
from distlog.store.layout import ESSENTIAL, Writer
from distlog.store.reader import DAMAGE, Follower


class _Line(msgspec.Struct, gc=False):
    kind: str
    data: msgspec.Raw
    step: int | None = None


class LiveEvents:
    def __init__(self, run: Path, kinds: Iterable[type[Payload]]) -> None:
        self._run, self._follower = run, Follower(run, ESSENTIAL)
        self._lines = msgspec.json.Decoder(_Line)
        self._decoders = {kind.kind: msgspec.json.Decoder(kind, strict=False) for kind in kinds}
        self._decode_once = functools.lru_cache(1024)(self._decode)

    def poll(self, skipping: Container[str] = ()) -> Iterator[tuple[Writer, int | None, Payload]]:
        """Each new one with its step, less any that is damaged or was cut to size."""
        for writer, text in self._follower.new_lines(skipping):
            with contextlib.suppress(*DAMAGE):
                line = self._lines.decode(text)
                if line.kind in self._decoders:
                    yield writer, line.step, self._decode_once(line.kind, bytes(line.data))

    def _decode(self, kind: str, data: bytes) -> Payload:
        if digest := shared.digest_in(data):
            data = shared.read(digest, layout.folders(self._run)) or data
        return self._decoders[kind].decode(data)
