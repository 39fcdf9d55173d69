"""Sends a node's spools to the collector: one batch, then its acknowledgement.

A push to a TCPStore is not acknowledged and meets no backpressure, so both are added here.
"""

import datetime
import socket
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from distlog.recording.torch_versions import queues_of
from distlog.store import layout
from distlog.transport import wire
from distlog.transport.outbox import Outbox
from distlog.transport.sealing import KeyPair, NodeSeal

_SHORTEST_SECONDS = 0.5
_BATCHES_A_SECOND = 500  # that the collector gets from all nodes together
_TIMEOUT_INTERVALS = 20  # to send again too soon would only add to a busy collector's work.


class Shipper(threading.Thread):
    """A call to a frozen server ignores its timeout, so an owner replaces a `stuck` shipper."""

    def __init__(
        self,
        run: str,
        folder: Path,
        collector: wire.Contact,
        keys: KeyPair,
        on_clock: Callable[[int], None],
        nodes: int = 2,
    ) -> None:
        super().__init__(daemon=True)
        self.collector = collector
        self.delivered = False
        self.refused = False
        self.abandoned = False
        self._is_finishing = False
        self._hurried = threading.Event()
        self._interval = max(nodes / _BATCHES_A_SECOND, _SHORTEST_SECONDS)
        self._run, self._folder, self._on_clock = run, folder, on_clock
        self._outbox = Outbox(folder)
        self._seal = NodeSeal(keys, collector.key)
        self._calling_since: float | None = None
        self._quickest_round_trip_us = 1 << 62

    @property
    def stuck(self) -> bool:
        since = self._calling_since
        return (
            since is not None and time.monotonic() - since > 2 * _TIMEOUT_INTERVALS * self._interval
        )

    def measure_clock_again(self) -> None:
        self._quickest_round_trip_us = 1 << 62

    def hurry(self) -> None:
        """Sends the pending events now, because a verdict is waiting for them."""
        self._hurried.set()

    def finish(self) -> None:
        """Sends all that there is, after which it has `delivered`."""
        self._is_finishing = True
        self.hurry()

    def run(self) -> None:
        from torch.distributed import TCPStore

        timeout = datetime.timedelta(seconds=_TIMEOUT_INTERVALS * self._interval)
        while not (self.abandoned or self.delivered):
            try:
                # TCPStore would go on retrying where nobody listens.
                socket.create_connection(self.collector.address, timeout=2).close()
                self.refused, self._calling_since = False, time.monotonic()
                store = TCPStore(*self.collector.address, timeout=timeout, wait_for_workers=False)
                self._ship(queues_of(store))
            except (OSError, RuntimeError) as error:
                self.refused, self._calling_since = isinstance(error, ConnectionRefusedError), None
                time.sleep(_SHORTEST_SECONDS)

    def _ship(self, queues: Any) -> None:
        reply_to = layout.new_folder()  # so that no ack from an earlier connection is taken
        while not (self.abandoned or self.delivered):
            self._hurried.clear()
            finishing = self._is_finishing
            chunks = self._outbox.take(self._outbox.waiting())
            final = finishing and not chunks
            moved = False
            if chunks or final:
                batch = wire.ChunkBatch(self._run, self._folder.name, reply_to, chunks, final)
                sizes = self._exchange(queues, batch)
                if sizes is not None:
                    moved = any(sizes.get(chunk.name, 0) > chunk.offset for chunk in chunks)
                    self._outbox.confirm(sizes)
                    self.delivered = final
            self._calling_since = None
            backlog = sum(len(chunk.data) for chunk in chunks) > wire.MAX_BATCH_BYTES // 2
            if not (self.delivered or (moved and (backlog or finishing))):
                self._hurried.wait(_SHORTEST_SECONDS if finishing else self._interval)

    def _exchange(self, queues: Any, batch: wire.ChunkBatch) -> dict[str, int] | None:
        message = self._seal.seal(wire.encode(batch))
        self._calling_since, sent = time.monotonic(), time.time_ns() // 1000
        queues.queue_push(wire.INBOX, message)
        answer = self._seal.open_answer(queues.queue_pop(f"ack/{batch.reply_to}"))
        ack = wire.decode_ack(answer) if answer else None
        if not ack:
            raise ConnectionError("the answer is no acknowledgement of this batch")
        self._note_clock(sent, ack.us, time.time_ns() // 1000)
        return ack.sizes

    def _note_clock(self, sent: int, there: int, received: int) -> None:
        """The quickest round trip gives the best estimate, as in NTP."""
        if received - sent < self._quickest_round_trip_us / 2:
            self._quickest_round_trip_us = received - sent
            self._on_clock(there - (sent + received) // 2)
