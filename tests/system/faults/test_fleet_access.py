"""A member reaches only the fleets that it was enrolled in, on MQTT and on HTTP."""

import re

import pytest

from harness.added_fleet import add_warm_fleet, create_trained_fleet
from harness.processes import run_coordinator
from harness.raw_mqtt import ACCEPTED, AUTHENTICATION_FAILURES, connect_client
from harness.recording import generate_recording
from harness.site import APPLICATION, COORDINATOR
from harness.timing import wait_until

FLEET_NAMES = ["home", "press", "press-2"]
# Both daemons log an event if they receive this.
MALFORMED_PAYLOAD = b"\xffforged"
REQUESTS = [
    *((path, None) for path in ("/status", "/predictions", "/alerts", "/slices", "/metrics")),
    ("/labels", {"label": "forged"}),
    ("/classes/delete", {"class": "low"}),
    ("/recall", {"last": "1s"}),
]


@pytest.fixture
def fleets(sandbox):
    """Running fleets by name. Each has the members `a` and `APPLICATION`."""
    home = create_trained_fleet(sandbox, generate_recording("a")).start()
    return {"home": home} | {name: add_warm_fleet(home, name).start() for name in FLEET_NAMES[1:]}


def list_received_fleets(fleets, username, token):
    """Subscribes to every fleet's topics, and returns the fleets from which a message arrives."""
    client, return_code = connect_client(fleets["home"].mqtt_port, username, token, "subscriber")
    assert return_code == ACCEPTED
    for topic_filter in ("#", "+/predictions", "+/down/+"):
        client.send_subscribe(topic_filter)
    for name in fleets:
        for suffix in ("#", "predictions", "status", "alerts", "down/a"):
            client.send_subscribe(f"{name}/{suffix}")
    topics = client.ping()
    for fleet in fleets.values():
        fleet.wait_for_prediction()
    return sorted({topic.split("/")[0] for topic in topics + client.ping()})


def test_mqtt_is_limited_to_enrolled_fleets(sandbox, fleets):
    home, press = fleets["home"], fleets["press"]
    assert list_received_fleets(fleets, APPLICATION, press.read_token()) == ["press"]
    token = home.enroll_operator("line", "home", "press-2")
    assert list_received_fleets(fleets, "line", token) == ["home", "press-2"]
    assert list_received_fleets(fleets, "operator", home.enroll_operator()) == FLEET_NAMES
    assert connect_client(home.mqtt_port, "line", press.read_token())[1] in AUTHENTICATION_FAILURES

    # The device `a` of `press` uses the client id, and the topics, of its namesake in `home`.
    press.stop_daemon("a")
    device, return_code = connect_client(home.mqtt_port, "a", press.read_token("a"), "home.a")
    assert return_code == ACCEPTED
    device.send_subscribe("home/down/a")
    for name, topic in [("a", "home/up/a"), (APPLICATION, "home/labels")]:
        client, _ = connect_client(home.mqtt_port, name, press.read_token(name))
        client.publish(topic, MALFORMED_PAYLOAD)
        sandbox.wait_for_event(COORDINATOR, "message_discarded", topic=topic)
    home.request_json("/recall", {"last": "1m"})
    home.wait_for_prediction()
    assert device.ping() == []
    assert sandbox.read_events(COORDINATOR, "label_refused") == []
    assert home.count_connections("a") == 1

    press.run_command("revoke", "a")
    wait_until(lambda: device.ping() is None, "the revoked connection to close")
    home.wait_for_prediction()
    assert home.count_connections("a") == 1


def test_http_is_limited_to_enrolled_fleets(fleets):
    home = fleets["home"]
    tokens = {
        home.read_token(): ["home"],
        fleets["press"].read_token(): ["press"],
        home.enroll_operator("line", "press", "press-2"): ["press", "press-2"],
        home.enroll_operator(): FLEET_NAMES,
    }
    for token, reached in tokens.items():
        assert sorted(home.get_overview(token)) == reached
        metrics = home.send_request("/metrics", token=token).text
        assert sorted(set(re.findall(r'fleet="(.*?)"', metrics))) == reached
        for name in reached:
            status = home.send_request(f"/fleets/{name}/status", token=token).parse_json()
            assert status["fleet"] == name
        for name in {"unknown", *FLEET_NAMES} - set(reached):
            for path, body in REQUESTS:
                assert home.send_request(f"/fleets/{name}{path}", body, token).status == 404, path
    assert [fleet.get_status()["labelled_rounds"] for fleet in fleets.values()] == [0, 0, 0]

    # Without a prefix, a request is for the token's only fleet, or else for the site's own.
    _, press_token, line_token, operator_token = tokens
    assert home.send_request("/status", token=press_token).parse_json()["fleet"] == "press"
    assert home.send_request("/status", token=operator_token).parse_json()["fleet"] == "home"
    assert home.send_request("/status", token=line_token).status == 400
    for path in ("/fleets", "/fleets/press/status"):
        assert home.send_request(path, token=fleets["press"].read_token("a")).status == 401

    run_coordinator("revoke", home.directory, "line", "--fleet", "press")
    assert home.send_request("/fleets/press-2/status", token=line_token).status == 401
