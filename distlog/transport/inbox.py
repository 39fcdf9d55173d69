"""Hosts the TCPStore from which the collector takes batches, and answers each batch."""

import datetime
import time
from typing import Any

from distlog.interruptions import ignoring
from distlog.recording.notices import say_once
from distlog.recording.torch_versions import queues_of, store_on_socket
from distlog.transport import wire
from distlog.transport.collector import Collector
from distlog.transport.sealing import CollectorSeal

# Silence may mean that a stranger has jammed the inbox, so the inbox is then made anew.
_SILENCE = datetime.timedelta(seconds=10)
_RECONNECT_SECONDS = 0.1  # keeps a store that always fails from taking a core


def serve(collector: Collector, seal: CollectorSeal, listen_fd: int, host: str, port: int) -> None:
    """Hosts a TCPStore on a socket that is already bound, and never returns."""
    from torch.distributed import TCPStore

    server = store_on_socket(listen_fd, host, port, _SILENCE)
    # The server hangs up on a client that uses a key which a stranger has spoilt.
    with ignoring(RuntimeError):
        _answer_batches(server, collector, seal)
    while True:
        time.sleep(_RECONNECT_SECONDS)
        with ignoring(RuntimeError):
            store = TCPStore(host, port, timeout=_SILENCE, wait_for_workers=False)
            store.delete_key(wire.INBOX)
            _answer_batches(store, collector, seal)


def _answer_batches(store: Any, collector: Collector, seal: CollectorSeal) -> None:
    """Goes on until the connection to the store fails."""
    from torch.distributed import DistStoreError

    queues = queues_of(store)
    while True:
        try:
            message = queues.queue_pop(wire.INBOX)
        except DistStoreError:  # silence, or a stranger took the batch first
            store.delete_key(wire.INBOX)
            queues = queues_of(store)
            continue
        opened = seal.open(message)
        if not opened:
            say_once(
                "stranger",
                f"ignoring data on the collector's port {store.port} that is not from this job.",
            )
        elif not opened.is_replay and (batch := wire.decode_batch(opened.content)):
            # A node's first batch may come before its key, and the answer has it try again soon.
            sizes = collector.receive(batch) if opened.is_from_member else None
            ack = wire.Ack(sizes, time.time_ns() // 1000)
            queues.queue_push(f"ack/{batch.reply_to}", opened.seal_answer(wire.encode(ack)))
