"""A loopback TCP proxy that injects bandwidth limits, latency, resets and partitions."""

import math
import socket
import struct
import threading
import time
from collections.abc import Sequence
from contextlib import suppress

from .sandbox import Sandbox

SEGMENT_BYTES = 1460


def reset_connection(connection: socket.socket) -> None:
    """Closes `connection` with a TCP RST."""
    with suppress(OSError):
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        # Unblocks a thread in recv(), and sends no packet.
        connection.shutdown(socket.SHUT_RD)
    connection.close()


class RateLimiter:
    """The bandwidth of one direction, shared by all connections of a proxy."""

    def __init__(self, kbps: float) -> None:
        self.bytes_per_second, self.idle_at, self.lock = kbps * 125, 0.0, threading.Lock()

    def wait_for_transmission(self, byte_count: int) -> None:
        with self.lock:
            self.idle_at = max(self.idle_at, time.monotonic()) + byte_count / self.bytes_per_second
            arrival_time = self.idle_at
        time.sleep(max(0, arrival_time - time.monotonic()))


class Proxy:
    """Forwards each connection to the first of `upstream_ports` that accepts it."""

    def __init__(
        self,
        sandbox: Sandbox,
        upstream_ports: Sequence[int],
        kbps: float = math.inf,
        delay_seconds: float = 0,
    ) -> None:
        self.upstream_ports, self.delay_seconds = upstream_ports, delay_seconds
        self.uplink, self.downlink = RateLimiter(kbps), RateLimiter(kbps)
        self.is_partitioned = False
        self.connections: list[socket.socket] = []
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.port: int = self.listener.getsockname()[1]
        sandbox.cleanup.callback(self.reset_connections)
        sandbox.cleanup.callback(reset_connection, self.listener)
        threading.Thread(target=self.accept_connections, daemon=True).start()

    def reset_connections(self) -> None:
        while self.connections:
            reset_connection(self.connections.pop())

    def simulate_partition(self, seconds: float) -> None:
        """Discards all data for `seconds`, and then resets every connection."""
        self.is_partitioned = True
        time.sleep(seconds)
        self.reset_connections()
        self.is_partitioned = False

    def accept_connections(self) -> None:
        with suppress(OSError):
            while True:
                self.connect_upstream(self.listener.accept()[0])

    def connect_upstream(self, client: socket.socket) -> None:
        for port in self.upstream_ports:
            with suppress(OSError):
                server = socket.create_connection(("127.0.0.1", port))
                self.connections += [client, server]
                for direction in (client, server, self.uplink), (server, client, self.downlink):
                    threading.Thread(target=self.forward_data, args=direction, daemon=True).start()
                return
        reset_connection(client)

    def forward_data(self, source: socket.socket, sink: socket.socket, rate: RateLimiter) -> None:
        with suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while segment := source.recv(SEGMENT_BYTES):
                rate.wait_for_transmission(len(segment))
                time.sleep(self.delay_seconds)
                if not self.is_partitioned:
                    sink.sendall(segment)
        reset_connection(source)
        reset_connection(sink)
