"""Loopback ports and HTTP requests."""

import atexit
import json
import socket
import ssl
import urllib.error
import urllib.request
from dataclasses import dataclass
from functools import cache
from typing import Any

HTTP_TIMEOUT = 30


def reserve_port() -> int:
    """Returns a port that the kernel assigns to no other socket, even while its server is down.

    A socket stays bound to it without listening, so a server that sets SO_REUSEADDR can bind it.
    """
    reservation = socket.socket()
    reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reservation.bind(("127.0.0.1", 0))
    atexit.register(reservation.close)
    return int(reservation.getsockname()[1])


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@dataclass
class Response:
    status: int
    text: str

    def parse_json(self) -> Any:
        """Asserts that the status is 200, and decodes the body."""
        assert self.status == 200, self.text
        return json.loads(self.text)


def send_request(
    url: str, token: str, body: object = None, tls: ssl.SSLContext | None = None
) -> Response:
    """Sends a GET, or a POST of `body` as JSON. Ignores the proxy settings of the environment."""
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(url, data, {"Authorization": f"Bearer {token}"})
    try:
        with build_opener(tls).open(request, timeout=HTTP_TIMEOUT) as response:
            return Response(response.status, response.read().decode())
    except urllib.error.HTTPError as error:
        return Response(error.code, error.read().decode())


@cache
def build_opener(tls: ssl.SSLContext | None) -> urllib.request.OpenerDirector:
    https_handler = urllib.request.HTTPSHandler(context=tls)
    return urllib.request.build_opener(urllib.request.ProxyHandler({}), https_handler)
