"""A real collector on loopback. Its thread never returns, so it belongs in a forked process."""

import socket
import threading

from distlog.transport import inbox
from distlog.transport.collector import Collector
from distlog.transport.sealing import CollectorSeal, KeyPair
from distlog.transport.wire import Contact


def start_collector(run, *members):
    """Returns its contact, and the seal through which more members can be admitted."""
    listener, keys = socket.create_server(("127.0.0.1", 0)), KeyPair.new()
    address = listener.getsockname()
    seal = CollectorSeal(keys, frozenset(member.public for member in members))
    arguments = (Collector(run, 1 << 30, 1), seal, listener.detach(), *address)
    threading.Thread(target=inbox.serve, args=arguments, daemon=True).start()
    return Contact(address, keys.public), seal
