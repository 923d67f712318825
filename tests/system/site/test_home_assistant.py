"""Discovery, state, labels and availability, as Home Assistant's MQTT integration reads them."""

import json
import re

import jinja2
import pytest

from harness.network import reserve_port
from harness.processes import run_coordinator
from harness.timing import wait_until

# From Home Assistant's manual: the MQTT integration and the platforms below.
DISCOVERY_TOPIC = re.compile(r"homeassistant/(\w+)/[\w-]+/[\w-]+/config", re.ASCII)
COMMON_KEYS = {"name", "unique_id", "device", "availability_topic"}
REQUIRED_KEYS = {
    "sensor": {"state_topic", "expire_after"},
    "binary_sensor": {"state_topic"},
    "select": {"command_topic", "state_topic", "options"},
    "text": {"command_topic", "state_topic"},
}
OPTIONAL_KEYS = {
    "sensor": {"value_template", "state_class", "unit_of_measurement"},
    "binary_sensor": {"value_template", "device_class", "entity_category", "expire_after"},
    "select": set(),
    "text": set(),
}
DEVICE_KEYS = {"identifiers", "name", "model", "sw_version"}


@pytest.mark.cpu_bound
def test_home_assistant_integration(sandbox, start_har_site, har_test_rows):
    port = reserve_port()
    sandbox.start_mosquitto(port)
    client, messages = sandbox.connect_mqtt(port, "#")
    site, coordinator = start_har_site(f'home_assistant.broker.url = "mqtt://127.0.0.1:{port}"')

    def get_last_payload(topic):
        payloads = [message.payload for message in list(messages) if message.topic == topic]
        return payloads[-1].decode() if payloads else ""

    state = json.loads(wait_until(lambda: get_last_payload("reticent/home/state"), "the state"))
    _, retained = sandbox.connect_mqtt(port, "homeassistant/#")
    classes = {row["label"] for row in har_test_rows}
    expected_names = {"Prediction", "Confidence", "Unfamiliar", "Alarm", "Label", "New label"}
    expected_names |= {f"Class {name}" for name in classes}
    expected_names |= {f"Device {device['name']}" for device in site.get_status()["devices"]}
    wait_until(lambda: len(retained) >= len(expected_names), "the retained discovery messages")
    configs, values = {}, {}
    for message in retained:
        match, config = DISCOVERY_TOPIC.fullmatch(message.topic), json.loads(message.payload)
        assert match, message.topic
        required_keys = COMMON_KEYS | REQUIRED_KEYS[match[1]]
        assert required_keys <= set(config) <= required_keys | OPTIONAL_KEYS[match[1]]
        assert set(config["device"]) == DEVICE_KEYS
        assert get_last_payload(config["availability_topic"]) == "online"
        configs[config["name"]] = config
        template = jinja2.Template(config.get("value_template", ""))
        values[config["name"]] = template.render(value_json=state)
    assert set(configs) == expected_names
    assert len({config["unique_id"] for config in configs.values()}) == len(configs)
    assert values["Alarm"] == "OFF"
    assert values["Prediction"] == state["class"]
    assert 0 < float(values["Confidence"]) <= 100
    assert classes <= set(configs["Label"]["options"])

    client.publish(configs["New label"]["command_topic"], "DANCING")
    wait_until(lambda: site.get_status()["labelled_rounds"] == 60, "60 labelled rounds")
    select_topic = next(message.topic for message in retained if "/select/" in message.topic)
    wait_until(lambda: "DANCING" in get_last_payload(select_topic), "the new class as an option")

    coordinator.kill()
    availability_topic = configs["Label"]["availability_topic"]
    wait_until(lambda: get_last_payload(availability_topic) == "offline", "the will message")
    assert "not running" in run_coordinator("status", site.directory)
