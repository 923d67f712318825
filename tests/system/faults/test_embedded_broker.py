"""The embedded broker keeps serving after client behaviour that crashes rumqttd's own server."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.fleet import FAST_SETTINGS
from harness.network import reserve_port
from harness.processes import get_resident_megabytes
from harness.proxy import reset_connection
from harness.raw_mqtt import ACCEPTED, SERVER_UNAVAILABLE, RawClient, connect_client
from harness.site import APPLICATION, COORDINATOR
from harness.timing import Stopwatch, wait_until

MAX_CONNECTIONS = 16


def wait_for_connection(fleet):
    def try_connect():
        client, return_code = connect_client(fleet.mqtt_port, APPLICATION, fleet.read_token())
        return client if return_code == ACCEPTED else None

    return wait_until(try_connect, "a free connection slot")


def assert_broker_serves(fleet):
    client = wait_for_connection(fleet)
    client.subscribe("home/predictions")
    assert b"home/predictions" in client.receive_packet().body
    for name in fleet.agents:
        assert fleet.count_connections(name) == 1, name


def test_broker_survives_rumqttd_panics(sandbox, create_fleet):
    limits = f"mqtt.limits = {{ connections = {MAX_CONNECTIONS}, messages_per_second = 0 }}"
    fleet = create_fleet(FAST_SETTINGS + limits).start().train_model()
    port, token = fleet.mqtt_port, fleet.read_token()

    # A reset before the CONNACK.
    for _ in range(200):
        client = RawClient(port)
        client.send_connect(APPLICATION, token)
        reset_connection(client.socket)

    # A topic that starts with a multi-byte character.
    client, _ = connect_client(port, APPLICATION, token)
    client.subscribe("é/+")
    client.publish("é/x", b"")
    sandbox.wait_for_event(COORDINATOR, "message_discarded", topic="é/x")

    # Connections beyond the limit, with wildcards in their client ids.
    attempts = [
        connect_client(port, APPLICATION, token, client_id=f"$a/+/#{index}")
        for index in range(MAX_CONNECTIONS + 50)
    ]
    assert {return_code for _, return_code in attempts} == {ACCEPTED, SERVER_UNAVAILABLE}
    for excess_client, _ in attempts:
        reset_connection(excess_client.socket)

    # A subscriber that disconnects with queued messages.
    for _ in range(20):
        subscriber = wait_for_connection(fleet)
        subscriber.subscribe("home/labels/refused")
        subscriber.publish("home/labels", b"[" + b"{}," * 999 + b"{}]")
        subscriber.receive_packet()
        reset_connection(subscriber.socket)

    assert_broker_serves(fleet)


@pytest.mark.cpu_bound
def test_reconnects_do_not_leak_memory(create_fleet, record_measurement):
    # Without TLS, because 5,000 handshakes take Python most of a minute.
    plain_port = reserve_port()
    fleet = create_fleet(f'{FAST_SETTINGS}mqtt.plain = "127.0.0.1:{plain_port}"')
    fleet.start().train_model(label_seconds=2)
    token, stopwatch, megabytes = fleet.read_token(), Stopwatch(), []

    def reconnect_repeatedly(client_id):
        for _ in range(100):
            client = RawClient(plain_port, use_tls=False)
            client.send_connect(APPLICATION, token, str(client_id))
            assert client.receive_connack() == ACCEPTED
            client.subscribe("home/predictions")
            reset_connection(client.socket)

    with ThreadPoolExecutor(10) as pool:
        for _ in range(5):
            list(pool.map(reconnect_repeatedly, range(10)))
            megabytes.append(get_resident_megabytes(fleet.coordinator))
    record_measurement(f"{stopwatch}, memory from {megabytes[0]:.1f} to {megabytes[-1]:.1f} MB")
    assert megabytes[-1] <= megabytes[0] + 5
    assert_broker_serves(fleet)
