"""Runs Home Assistant's core and its MQTT integration, in Home Assistant's own Python environment.

    python run_home_assistant.py CONFIG_DIRECTORY MQTT_PORT

Each state change is written to standard output as a line of JSON. Each line of standard input is a
service call: `[domain, service, data]`. The web server and the default integrations are not
started, so the only socket is the one to the broker.
"""

import asyncio
import json
import logging
import sys

from homeassistant import auth, bootstrap, config_entries, core, loader
from homeassistant.const import EVENT_STATE_CHANGED
from homeassistant.setup import async_setup_component


def print_state(event):
    if state := event.data["new_state"]:
        record = {"entity_id": state.entity_id, "state": state.state}
        print(json.dumps(record), flush=True)


async def main(config_directory, mqtt_port):
    hass = core.HomeAssistant(config_directory)
    hass.config.skip_pip = True
    loader.async_setup(hass)
    hass.config_entries = config_entries.ConfigEntries(hass, {})
    assert await bootstrap.async_load_base_functionality(hass)
    hass.auth = await auth.auth_manager_from_config(hass, [], [])
    # MQTT uses these only to upload certificates in the user interface.
    hass.config.components.update({"http", "file_upload"})
    assert await async_setup_component(hass, "homeassistant", {})
    hass.bus.async_listen(EVENT_STATE_CHANGED, core.callback(print_state))
    await hass.async_start()

    flow = await hass.config_entries.flow.async_init("mqtt", context={"source": "user"})
    other_settings = {"set_ca_cert": "off", "set_client_cert": False}
    broker = {"broker": "127.0.0.1", "port": mqtt_port, "other_settings": other_settings}
    result = await hass.config_entries.flow.async_configure(flow["flow_id"], broker)
    assert result["type"] == "create_entry", result
    hass.states.async_set("test.ready", "on")

    while line := await asyncio.to_thread(sys.stdin.readline):
        await hass.services.async_call(*json.loads(line), blocking=True)
    await hass.async_stop()


if __name__ == "__main__":
    logging.basicConfig(level=logging.WARNING)
    asyncio.run(main(sys.argv[1], int(sys.argv[2])))
