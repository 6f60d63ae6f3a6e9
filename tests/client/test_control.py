"""The calls that are not timed."""

import threading
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from pytest_vllmbench.client.control import Control, Refused
from pytest_vllmbench.records.raw import Endpoint


class Uvicorn(BaseHTTPRequestHandler):
    """Drops a connection after a refusal, as under vLLM 0.20, and only once the next request is on it."""

    protocol_version = "HTTP/1.1"

    def do_GET(self):
        is_refused = self.path.endswith("image")
        self.send_response(400 if is_refused else 200)
        self.send_header("content-length", "2")
        self.end_headers()
        self.wfile.write(b"{}")
        if is_refused:
            self.rfile.read(1)
            self.close_connection = True


def test_the_call_after_a_refusal_takes_a_new_connection(cleanup):
    server = cleanup.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Uvicorn))
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    cleanup.callback(server.shutdown)
    control = cleanup.enter_context(closing(Control(Endpoint(f"http://127.0.0.1:{server.server_port}/v1"))))
    with pytest.raises(Refused):
        control.call(f"{control.api}/image")
    assert control.call(f"{control.api}/models") == {}
