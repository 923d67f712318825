"""A packet-level MQTT 3.1.1 client, for behaviour that client libraries do not allow."""

import socket
import ssl
from contextlib import suppress
from dataclasses import dataclass

# The first byte of each packet type.
CONNECT, PUBLISH, SUBSCRIBE, PINGREQ, PINGRESP = 0x10, 0x30, 0x82, 0xC0, 0xD0
PACKET_TYPE_MASK = 0xF0
# CONNACK return codes.
ACCEPTED, UNSUPPORTED_VERSION, SERVER_UNAVAILABLE = 0, 1, 3
AUTHENTICATION_FAILURES = (4, 5)
# User name, password and clean session.
CONNECT_FLAGS = 0xC2
PACKET_ID = b"\0\1"

# This client tests authorisation. Certificate validation is tested with the agents.
TLS_CONTEXT = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
TLS_CONTEXT.check_hostname, TLS_CONTEXT.verify_mode = False, ssl.CERT_NONE


@dataclass
class Packet:
    header: int
    body: bytes


def encode_string(text: str) -> bytes:
    return len(text.encode()).to_bytes(2) + text.encode()


class RawClient:
    def __init__(self, port: int, use_tls: bool = True) -> None:
        tcp_socket = socket.create_connection(("127.0.0.1", port), timeout=30)
        tcp_socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket = TLS_CONTEXT.wrap_socket(tcp_socket) if use_tls else tcp_socket

    def send_packet(self, header: int, body: bytes = b"") -> None:
        prefix, remaining_length = [header], len(body)
        while remaining_length >= 128:
            remaining_length, digit = divmod(remaining_length, 128)
            prefix.append(digit | 128)
        self.socket.sendall(bytes([*prefix, remaining_length]) + body)

    def read_exact(self, byte_count: int) -> bytes:
        data = b""
        while len(data) < byte_count:
            if not (chunk := self.socket.recv(byte_count - len(data))):
                raise ConnectionResetError("the broker closed the connection")
            data += chunk
        return data

    def receive_packet(self) -> Packet:
        header, remaining_length = self.read_exact(1)[0], 0
        for shift in range(0, 28, 7):
            digit = self.read_exact(1)[0]
            remaining_length |= (digit & 127) << shift
            if digit < 128:
                break
        return Packet(header, self.read_exact(remaining_length))

    def send_connect(
        self,
        username: str,
        token: str,
        client_id: str = "",
        keep_alive: int = 0,
        protocol_level: int = 4,
    ) -> None:
        header = encode_string("MQTT") + bytes([protocol_level, CONNECT_FLAGS])
        properties = b"\0" if protocol_level == 5 else b""
        payload = b"".join(map(encode_string, (client_id or username, username, token)))
        self.send_packet(CONNECT, header + keep_alive.to_bytes(2) + properties + payload)

    def receive_connack(self) -> int:
        """Returns the CONNACK's return code."""
        return self.receive_packet().body[1]

    def send_subscribe(self, topic_filter: str) -> None:
        self.send_packet(SUBSCRIBE, PACKET_ID + encode_string(topic_filter) + b"\0")

    def subscribe(self, topic_filter: str) -> int:
        """Subscribes at QoS 0, and returns the SUBACK's return code."""
        self.send_subscribe(topic_filter)
        return self.receive_packet().body[2]

    def publish(self, topic: str, payload: bytes) -> None:
        self.send_packet(PUBLISH, encode_string(topic) + payload)

    def ping(self) -> list[str] | None:
        """Returns the topics received before the PINGRESP, or None if the connection is closed."""
        topics = []
        with suppress(ConnectionError, ssl.SSLError):
            self.send_packet(PINGREQ)
            while (packet := self.receive_packet()).header != PINGRESP:
                if packet.header & PACKET_TYPE_MASK == PUBLISH:
                    topic_length = int.from_bytes(packet.body[:2])
                    topics.append(packet.body[2 : 2 + topic_length].decode())
            return topics
        return None


def connect_client(
    port: int, username: str, token: str, client_id: str = "", keep_alive: int = 0
) -> tuple[RawClient, int]:
    """Returns a client and its CONNACK return code."""
    client = RawClient(port)
    client.send_connect(username, token, client_id, keep_alive)
    return client, client.receive_connack()
