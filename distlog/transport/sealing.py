"""Seals what crosses the collector's store, which anyone who reaches its port can read and write.

Each agent makes an X25519 key pair, and only the public half goes into torchrun's store. A node and
the collector derive an AES-GCM key for each direction from their two pairs.

`cryptography` is imported inside the functions, because ranks and jobs of one node never need it.
"""

import os
import struct
import time
from typing import NamedTuple

import msgspec

from distlog.interruptions import ignoring, pass_on

PUBLIC_KEY_BYTES = 32
_NONCE_BYTES = 12
# A batch begins with its sender's public key and a serial number. Its answer is bound to both.
_HEADER = struct.Struct(f"<{PUBLIC_KEY_BYTES}sQ")


class KeyPair(msgspec.Struct, frozen=True):
    """The private half stays in the memory of an agent and its node process."""

    private: bytes
    public: bytes

    @classmethod
    def new(cls) -> "KeyPair":
        from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

        key = X25519PrivateKey.generate()
        return cls(key.private_bytes_raw(), key.public_key().public_bytes_raw())

    def __repr__(self) -> str:
        return f"KeyPair(public={self.public.hex()})"


class _Channel:
    """Seals and opens messages for one peer. An unusable public key raises ValueError."""

    def __init__(self, keys: KeyPair, peer: bytes) -> None:
        from cryptography.exceptions import InvalidTag
        from cryptography.hazmat.primitives.asymmetric import x25519
        from cryptography.hazmat.primitives.ciphers.aead import AESGCM
        from cryptography.hazmat.primitives.hashes import SHA256
        from cryptography.hazmat.primitives.kdf.hkdf import HKDF

        private = x25519.X25519PrivateKey.from_private_bytes(keys.private)
        secret = private.exchange(x25519.X25519PublicKey.from_public_bytes(peer))

        def cipher(sender: bytes, receiver: bytes) -> AESGCM:
            purpose = b"distlog transport 1" + sender + receiver
            return AESGCM(HKDF(SHA256(), length=32, salt=None, info=purpose).derive(secret))

        self._outgoing, self._incoming = cipher(keys.public, peer), cipher(peer, keys.public)
        self._invalid_tag = InvalidTag

    def seal(self, content: bytes, header: bytes) -> bytes:
        # The nonce is random because a key outlives the node process that would keep a count.
        nonce = os.urandom(_NONCE_BYTES)
        return nonce + self._outgoing.encrypt(nonce, content, header)

    def open(self, sealed: bytes, header: bytes) -> bytes | None:
        with ignoring(self._invalid_tag, ValueError):
            return self._incoming.decrypt(sealed[:_NONCE_BYTES], sealed[_NONCE_BYTES:], header)
        return None


class NodeSeal:
    """Seals a node's batches, and opens the answer to the latest one."""

    def __init__(self, keys: KeyPair, collector_key: bytes) -> None:
        self._public, self._channel = keys.public, _Channel(keys, collector_key)
        self._header = b""

    def seal(self, batch: bytes) -> bytes:
        # This clock goes on rising when a new node process takes over the key.
        self._header = _HEADER.pack(self._public, time.monotonic_ns())
        return self._header + self._channel.seal(batch, self._header)

    def open_answer(self, message: bytes) -> bytes | None:
        return self._channel.open(message, self._header)


class Opened(NamedTuple):
    content: bytes
    is_from_member: bool
    is_replay: bool
    header: bytes
    channel: _Channel

    def seal_answer(self, answer: bytes) -> bytes:
        return self.channel.seal(answer, self.header)


class CollectorSeal:
    """Opens batches, and tells those of the job's nodes from all others."""

    def __init__(self, keys: KeyPair, members: frozenset[bytes] = frozenset()) -> None:
        self.members = members  # the public keys from the rendezvous; more may come at any time
        self._keys = keys
        # These hold members only, so that a stranger cannot make them grow.
        self._channels: dict[bytes, _Channel] = {}
        self._serials: dict[bytes, int] = {}

    def open(self, message: bytes) -> Opened | None:
        """Returns None for a message that was altered or was not sealed for this collector."""
        header, sealed = message[: _HEADER.size], message[_HEADER.size :]
        try:
            sender, serial = _HEADER.unpack(header)
            channel = self._channels.get(sender) or _Channel(self._keys, sender)
        except (struct.error, ValueError) as error:
            pass_on(error)
            return None
        content = channel.open(sealed, header)
        if content is None:
            return None
        is_from_member = sender in self.members
        is_replay = serial <= self._serials.get(sender, -1)
        if is_from_member and not is_replay:
            self._channels[sender], self._serials[sender] = channel, serial
        return Opened(content, is_from_member, is_replay, header, channel)
