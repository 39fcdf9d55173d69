"""Messages travel between nodes as MessagePack, never as pickles.

A batch is deflated as a whole, so that what a node's ranks have recorded alike travels once.
"""

import zlib
from typing import Annotated, TypeVar

import msgspec

from distlog.store.reader import DAMAGE

MAX_BATCH_BYTES = 4 << 20  # TCPStore resets the connection at a value over 8 MiB
MAX_CHUNKS = 2000
INBOX = "inbox"

M = TypeVar("M")
_Count = Annotated[int, msgspec.Meta(ge=0, le=1 << 62)]
_Name = Annotated[str, msgspec.Meta(max_length=100)]


class Contact(msgspec.Struct, frozen=True):
    """Tells a node where the collector listens, and the public key for which batches are sealed."""

    address: tuple[str, int]
    key: bytes


class Chunk(msgspec.Struct, array_like=True, forbid_unknown_fields=True):
    name: _Name
    offset: _Count
    data: bytes


class ChunkBatch(msgspec.Struct, forbid_unknown_fields=True):
    run: _Name
    folder: _Name
    reply_to: _Name
    chunks: Annotated[list[Chunk], msgspec.Meta(max_length=MAX_CHUNKS)]
    final: bool = False


class Ack(msgspec.Struct):
    """Tells a node how many bytes of each segment the collector now has, and its time."""

    sizes: dict[str, _Count] | None  # None if the batch was refused
    us: _Count


def encode(message: ChunkBatch | Ack) -> bytes:
    return zlib.compress(msgspec.msgpack.encode(message), level=1)


def _decode(message: bytes, kind: type[M]) -> M | None:
    inflater = zlib.decompressobj()
    try:
        content = inflater.decompress(message, max_length=2 * MAX_BATCH_BYTES)
        return msgspec.msgpack.decode(content, type=kind) if inflater.eof else None
    except (zlib.error, *DAMAGE):
        return None


def decode_batch(message: bytes) -> ChunkBatch | None:
    return _decode(message, ChunkBatch)


def decode_ack(message: bytes) -> Ack | None:
    return _decode(message, Ack)
