"""A webhook on loopback, which keeps what it is sent."""

import contextlib
import http.server
import json
import threading

KEY = "T0001/B0002/q7Zr81LmXw04Kc55"


@contextlib.contextmanager
def webhook(*statuses):
    """Answers with these statuses in turn, and then with 200. None is no answer at all."""
    answers, is_over = iter(statuses), threading.Event()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            server.alerts.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            server.headers = self.headers
            if (status := next(answers, 200)) is None:
                is_over.wait(60)
                return
            self.send_response(status)
            self.send_header("Location", "/elsewhere")
            self.end_headers()

        def log_message(self, *arguments):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.alerts, server.url = [], f"http://127.0.0.1:{server.server_port}/services/{KEY}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        is_over.set()
        server.shutdown()
