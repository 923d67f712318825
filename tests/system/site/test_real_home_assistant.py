"""The entities in a real Home Assistant. Needs `micromamba`, for its version of Python."""

import json
import subprocess
from pathlib import Path

import pytest

from harness.conda import install_conda_environment
from harness.json_source import write_lines
from harness.machine import BOARDS, MachineSite
from harness.network import reserve_port
from harness.processes import run_command
from harness.timing import wait_until

# Home Assistant pins its dependencies, and would install the last two when MQTT loads.
REQUIREMENTS = ["homeassistant==2026.11.0", "aiohasupervisor==0.8.1", "paho-mqtt==2.1.0"]
PREDICTION_ENTITIES = [
    "sensor.home_prediction",
    "sensor.home_confidence",
    "binary_sensor.home_alarm",
    "binary_sensor.home_unfamiliar",
    "binary_sensor.home_class_normal",
]


class HomeAssistant:
    def __init__(self, sandbox, mqtt_port):
        prefix = install_conda_environment("home-assistant", "python=3.14", "uv")
        python = prefix / "bin/python"
        run_command(prefix / "bin/uv", "pip", "install", "--python", python, *REQUIREMENTS)
        directory = sandbox.create_child("home-assistant").directory
        (directory / "configuration.yaml").touch()
        self.states_file = directory / "states.jsonl"
        command = [python, Path(__file__).with_name("run_home_assistant.py"), directory, mqtt_port]
        with self.states_file.open("w") as output:
            self.process = sandbox.start_process(
                "home-assistant", *command, stdin=subprocess.PIPE, stdout=output
            )
        wait_until(lambda: self.get_state("test.ready"), "Home Assistant to start", timeout=600)

    def get_state(self, entity_id):
        assert self.process.poll() is None, "Home Assistant exited"
        records = map(json.loads, self.states_file.read_text().split("\n")[:-1])
        return {record["entity_id"]: record["state"] for record in records}.get(entity_id)

    def wait_for_state(self, entity_id, state):
        wait_until(lambda: self.get_state(entity_id) == state, f"{entity_id} to be {state}", 120)

    def call_service(self, domain, service, **data):
        write_lines(self.process.stdin, [json.dumps([domain, service, data])])


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_real_home_assistant(sandbox):
    port = reserve_port()
    sandbox.start_mosquitto(port)
    home_assistant = HomeAssistant(sandbox, port)
    site = MachineSite(sandbox, f'home_assistant.broker.url = "mqtt://127.0.0.1:{port}"', speed=5)
    site.start()
    home_assistant.wait_for_state("sensor.home_prediction", "normal")
    home_assistant.wait_for_state("binary_sensor.home_class_normal", "on")
    home_assistant.wait_for_state("binary_sensor.home_alarm", "off")
    home_assistant.wait_for_state("binary_sensor.home_device_bearing", "off")

    def give_label(count, domain, service, **data):
        home_assistant.call_service(domain, service, **data)
        wait_until(
            lambda: len(sandbox.read_events("coordinator", "label_stored")) == count,
            f"{count} labels",
        )

    # The user interface sends a choice only if it differs from the entity's state.
    for count in (1, 2):
        home_assistant.wait_for_state("select.home_label", "unknown")
        give_label(count, "select", "select_option", entity_id="select.home_label", option="normal")
    home_assistant.wait_for_state("select.home_label", "unknown")

    fault = site.schedule_fault("bearing", "rms", 60)
    site.sleep_until(fault.start + 10)
    home_assistant.wait_for_state("binary_sensor.home_unfamiliar", "on")
    site.sleep_until(fault.stop)
    for count in (3, 4):
        give_label(
            count, "text", "set_value", entity_id="text.home_new_label", value="worn {{ 1 }}"
        )
        home_assistant.wait_for_state("text.home_new_label", "")
    wait_until(lambda: home_assistant.get_state("binary_sensor.home_class_worn_1"), "the new class")

    for agent in site.agents.values():
        agent.kill()
    for entity_id in PREDICTION_ENTITIES:
        home_assistant.wait_for_state(entity_id, "unavailable")
    for board in BOARDS:
        home_assistant.wait_for_state(f"binary_sensor.home_device_{board}", "on")

    site.coordinator.kill()
    home_assistant.wait_for_state("select.home_label", "unavailable")
    assert "homeassistant.components.mqtt" not in sandbox.read_log("home-assistant")
