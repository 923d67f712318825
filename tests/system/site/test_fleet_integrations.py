"""Metrics, webhooks, InfluxDB and Home Assistant are set up once, and serve every fleet."""

import json
import re
from collections import Counter

from harness.added_fleet import add_warm_fleet, create_trained_fleet
from harness.influxdb import start_influxdb
from harness.metrics import get_validated_metrics
from harness.network import reserve_port
from harness.paths import REPOSITORY
from harness.recording import generate_recording
from harness.site import COORDINATOR
from harness.timing import wait_until
from harness.webhook import Webhook

MAX_SERIES_PER_FLEET = 40


def start_two_fleets(sandbox, settings):
    home = create_trained_fleet(sandbox, generate_recording("ab"), settings)
    fleets = [home.start(), add_warm_fleet(home, "press").start()]
    for fleet in fleets:
        fleet.wait_for_prediction()
    return fleets


def assert_metrics_are_bounded(home, press):
    token = home.enroll_operator()
    metrics = get_validated_metrics(home, token)
    series_counts = Counter(re.findall(r'fleet="(.*?)"', metrics))
    assert series_counts.keys() == {"home", "press"}
    assert max(series_counts.values()) <= MAX_SERIES_PER_FLEET
    assert re.findall(r"\b(?:device|class|target)=", metrics) == []
    assert 'reticent_alerts_open{fleet="press",kind="device_lost"} 1' in metrics
    assert 'reticent_alerts_open{fleet="home",kind="device_lost"} 0' in metrics
    rules = (REPOSITORY / "deploy/monitoring/prometheus-rules.yml").read_text()
    assert [name for name in re.findall(r"reticent_\w+", rules) if name not in metrics] == []
    details = get_validated_metrics(press, token)
    assert 'reticent_device_present{fleet="press",device="b"} 0' in details


def test_monitoring_of_two_fleets(sandbox):
    port, webhook = reserve_port(), Webhook(sandbox, statuses=[404])
    query_series = start_influxdb(sandbox, port)
    settings = f"""
        rounds.heartbeat = 10
        influxdb.url = "http://127.0.0.1:{port}/write?db=reticent"
        webhook = [{{ url = "{webhook.url}" }}]
    """
    home, press = start_two_fleets(sandbox, settings)

    def list_lost_devices():
        bodies = [request.body for request in webhook.requests]
        return [(body["fleet"], body["alert"]["device"]) for body in bodies]

    press.stop_daemon("b")
    wait_until(lambda: list_lost_devices() == [("press", "b")], "the alert of press")
    # The refused request counts for the fleet whose alert it carried.
    wait_until(lambda: "webhook request" in press.get_status()["dropped"], "the drop count")
    assert "webhook request" not in home.get_status()["dropped"]
    assert_metrics_are_bounded(home, press)
    home.stop_daemon("a")
    wait_until(lambda: list_lost_devices() == [("press", "b"), ("home", "a")], "the alert of home")

    def list_fleet_tags(field, measurement):
        series = query_series(f'SELECT count("{field}") FROM {measurement} GROUP BY "fleet"')
        return [item["tags"]["fleet"] for item in series]

    wait_until(lambda: list_fleet_tags("id", "reticent_alert") == ["home", "press"], "both alerts")
    assert list_fleet_tags("class", "reticent_prediction") == ["home", "press"]
    assert list_fleet_tags("value", "reticent_feature") == ["home", "press"]


def test_home_assistant_with_two_fleets(sandbox):
    port = reserve_port()
    sandbox.start_mosquitto(port)
    client, messages = sandbox.connect_mqtt(port, "#")
    home, press = start_two_fleets(
        sandbox, f'home_assistant.broker.url = "mqtt://127.0.0.1:{port}"'
    )

    def get_payloads():
        return {message.topic: message.payload.decode() for message in list(messages)}

    def list_configs(entity_name):
        texts = [text for topic, text in get_payloads().items() if topic.endswith("/config")]
        configs = map(json.loads, filter(None, texts))
        return [config for config in configs if config["name"] == entity_name]

    wait_until(lambda: len(list_configs("Prediction")) == 2, "the discovery of both fleets")
    configs = list_configs("Prediction")
    for key in ("unique_id", "state_topic"):
        assert configs[0][key] != configs[1][key]
    assert configs[0]["device"]["identifiers"] != configs[1]["device"]["identifiers"]

    def is_available(config):
        return get_payloads().get(config["availability_topic"]) == "online"

    wait_until(lambda: all(map(is_available, configs)), "both fleets to be online")
    wait_until(lambda: all(config["state_topic"] in get_payloads() for config in configs), "states")
    client.publish("reticent/press/label", "jammed")
    wait_until(lambda: press.get_status()["labelled_rounds"] == 60, "the label of press")
    assert home.get_status()["labelled_rounds"] == 0

    home.kill_daemon(COORDINATOR)
    wait_until(lambda: not any(map(is_available, configs)), "both fleets to be offline")
