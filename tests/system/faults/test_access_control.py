"""Authentication and authorisation on the embedded broker, on Mosquitto as shipped, and on HTTP."""

import stat

from harness.brokers import Mosquitto
from harness.fleet import FAST_SETTINGS
from harness.processes import run_coordinator
from harness.raw_mqtt import (
    ACCEPTED,
    AUTHENTICATION_FAILURES,
    UNSUPPORTED_VERSION,
    RawClient,
    connect_client,
)
from harness.site import APPLICATION, COORDINATOR
from harness.timing import wait_until

# An enrolled device that tries to exceed its permissions.
ROGUE_DEVICE = "rogue"
# Both daemons log a `dropped` event if they receive this.
MALFORMED_PAYLOAD = b"\xffforged"
FORBIDDEN_PUBLISHES = [
    (ROGUE_DEVICE, "home/up/a"),
    (ROGUE_DEVICE, "home/down/a"),
    (ROGUE_DEVICE, "home/labels"),
    (APPLICATION, "home/down/b"),
    (APPLICATION, f"home/up/{APPLICATION}"),
]


def assert_access_control(fleet, port, revoke_rogue_device):
    def connect_member(name, client_id=""):
        client, return_code = connect_client(port, name, fleet.read_token(name), client_id)
        assert return_code == ACCEPTED, name
        return client

    rogue_token = fleet.read_token(ROGUE_DEVICE)
    for name, token in [("a", rogue_token), ("unknown", "invalid")]:
        assert connect_client(port, name, token)[1] in AUTHENTICATION_FAILURES, name

    for name, topic in FORBIDDEN_PUBLISHES:
        publisher = connect_member(name)
        publisher.publish(topic, MALFORMED_PAYLOAD)
        publisher.ping()

    subscriber = connect_member(ROGUE_DEVICE, client_id="home.a")
    for topic_filter in ("home/down/a", "#"):
        subscriber.subscribe(topic_filter)
    fleet.train_model().wait_for_weights()
    assert subscriber.ping() == []

    revoke_rogue_device()
    wait_until(lambda: subscriber.ping() is None, "the revoked connection to close")
    assert connect_client(port, ROGUE_DEVICE, rogue_token)[1] in AUTHENTICATION_FAILURES

    for name in (COORDINATOR, *fleet.agents):
        # The event of a dropped slice or frame has a `round`. That of a message has none.
        dropped = fleet.sandbox.read_events(name, "dropped")
        assert [event for event in dropped if "round" not in event] == [], name
        assert fleet.sandbox.read_events(name, "label_refused") == []
        assert fleet.count_connections(name) <= 1, f"{name} was evicted"


def test_embedded_broker_access_control(sandbox, create_fleet):
    fleet = create_fleet(FAST_SETTINGS)
    run_coordinator("enroll", fleet.directory, ROGUE_DEVICE)
    fleet.start()
    assert_access_control(
        fleet, fleet.mqtt_port, lambda: run_coordinator("revoke", fleet.directory, ROGUE_DEVICE)
    )
    for name, topic in FORBIDDEN_PUBLISHES:
        sandbox.wait_for_event(COORDINATOR, "message_discarded", principal=name, topic=topic)
    sandbox.wait_for_event(COORDINATOR, "subscription_refused", filter="home/down/a")
    sandbox.wait_for_event(COORDINATOR, "client_revoked", principal=ROGUE_DEVICE)
    for name in ("a", "unknown", ROGUE_DEVICE):
        sandbox.wait_for_event(COORDINATOR, "client_refused", client_id=name)

    mqtt31_client = RawClient(fleet.mqtt_port)
    mqtt31_client.send_connect(APPLICATION, fleet.read_token(), protocol_level=3)
    assert mqtt31_client.receive_connack() == UNSUPPORTED_VERSION


def test_mosquitto_access_control(sandbox, create_fleet):
    broker = Mosquitto(sandbox)
    fleet = create_fleet(FAST_SETTINGS + broker.format_coordinator_settings())
    run_coordinator("enroll", fleet.directory, ROGUE_DEVICE)
    broker.start_for_site(fleet)
    assert_access_control(fleet.start(), broker.port, lambda: broker.revoke_user(ROGUE_DEVICE))
    log_lines = sandbox.read_log("mosquitto").splitlines()
    denials = [line for line in log_lines if "Denied PUBLISH" in line]
    for name, topic in FORBIDDEN_PUBLISHES:
        assert any(name in line and f"'{topic}'" in line for line in denials), topic


def test_http_authentication_and_token_secrecy(sandbox, fleet):
    for token in ("invalid", fleet.read_token("a")):
        for path, body in [("/status", None), ("/predictions", None), ("/labels", {"label": "x"})]:
            assert fleet.send_request(path, body, token).status == 401, path
    sandbox.wait_for_event(COORDINATOR, "request_refused", path="/labels")

    files = [path for path in sandbox.directory.rglob("*") if path.is_file()]
    for name in (APPLICATION, *fleet.agents):
        token, token_file = fleet.read_token(name), fleet.get_member_directory(name) / "token"
        assert [path for path in files if token.encode() in path.read_bytes()] == [token_file]
        assert stat.S_IMODE(token_file.stat().st_mode) == 0o600
