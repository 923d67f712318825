"""An HTTP server on loopback that records the requests to it."""

import json
import ssl
import threading
import time
from collections.abc import Iterable
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from .sandbox import Sandbox


@dataclass
class WebhookRequest:
    unix_time: float
    path: str
    headers: dict[str, str]
    body: Any


class Webhook:
    """Responds with each of `statuses` in turn, and then with 200."""

    def __init__(
        self, sandbox: Sandbox, statuses: Iterable[int] = (), tls: ssl.SSLContext | None = None
    ) -> None:
        self.requests: list[WebhookRequest] = []
        requests, remaining_statuses = self.requests, iter(statuses)

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self) -> None:
                body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                headers = {name.lower(): value for name, value in self.headers.items()}
                requests.append(WebhookRequest(time.time(), self.path, headers, body))
                self.send_response(next(remaining_statuses, 200))
                self.end_headers()

            def log_message(self, *_: object) -> None:
                pass

        server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        sandbox.cleanup.callback(server.server_close)
        sandbox.cleanup.callback(server.shutdown)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}/secret-path"

    def list_events(self) -> list[tuple[str, str]]:
        return [(request.body["event"], request.body["alert"]["kind"]) for request in self.requests]
