"""Servers on loopback for the tests of exports and uploads."""

import contextlib
import http.server
import threading

from pyftpdlib.authorizers import DummyAuthorizer
from pyftpdlib.handlers import FTPHandler
from pyftpdlib.ioloop import IOLoop
from pyftpdlib.servers import FTPServer


@contextlib.contextmanager
def serving(handler):
    """Yields the URL of an HTTP server."""
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@contextlib.contextmanager
def ftp(root, password):
    """Yields the URL of a store that, like an object store, cannot append."""

    class Handler(FTPHandler):
        authorizer = DummyAuthorizer()
        auth_failed_timeout = 0

    root.mkdir()
    Handler.authorizer.add_user("trainer", password, str(root), perm="elrdfmw")
    server, stop = FTPServer(("127.0.0.1", 0), Handler, IOLoop()), threading.Event()

    def serve():
        while not stop.is_set():
            server.ioloop.loop(0.02, blocking=False)
        server.close_all()

    thread = threading.Thread(target=serve, daemon=True)
    thread.start()
    try:
        yield f"ftp://trainer:{password}@127.0.0.1:{server.address[1]}/runs"
    finally:
        stop.set()
        thread.join()
