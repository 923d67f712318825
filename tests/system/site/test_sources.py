"""A new site learns from raw readings that arrive through every kind of source."""

import itertools
import json
import subprocess
from collections import Counter, defaultdict
from functools import partial
from statistics import fmean

import pytest

from harness.inputs import SourceInputs
from harness.json_source import LEAD_SECONDS, build_json_source, format_json_reading, write_lines
from harness.paths import DATA_DIRECTORY
from harness.tables import group_columns_by_device, parse_timestamp, read_table

SENSOR_TOPIC = "sensors/arm"
LABEL_DELAY_SECONDS = 30


def start_agents(site, device_columns):
    """Starts one agent per source kind. Returns, by device, a function that writes its lines."""
    inputs = SourceInputs(site.sandbox, SENSOR_TOPIC, max_queued_messages=100_000)
    devices = dict(zip(inputs.settings, device_columns, strict=True))
    for kind, name in devices.items():
        settings = {"features": ["mean", "sd", "min", "max"], **inputs.settings[kind]}
        site.enroll_device(name, build_json_source(device_columns[name], **settings))
    agents = {name: site.spawn_daemon(name, stdin=subprocess.PIPE) for name in device_columns}
    site.wait_for_devices(len(agents))
    sensor, _ = site.sandbox.connect_mqtt(inputs.mqtt_port)

    def publish_lines(lines):
        for line in lines:
            sensor.publish(SENSOR_TOPIC, line)

    files = {kind: inputs.open_writer(kind) for kind in ("serial", "command", "file")}
    files["stdin"] = agents[devices["stdin"]].stdin
    writers = {devices[kind]: partial(write_lines, file) for kind, file in files.items()}
    return writers | {devices["mqtt"]: publish_lines}


@pytest.mark.cpu_bound
def test_new_site_learns_from_every_source_kind(create_site, record_measurement):
    rows = read_table(DATA_DIRECTORY / "sports-raw.csv.gz")
    device_columns = group_columns_by_device(rows[0])
    site = create_site('rounds.max_delay = "10s"', speed=20)
    site.start_coordinator()
    writers = start_agents(site, device_columns)
    application, messages = site.connect_application("home/predictions", "home/labels/stored")

    start_time = int(site.get_time()) + 2 * LEAD_SECONDS
    readings, true_classes = defaultdict(list), {}
    for row in rows:
        timestamp = start_time + (int(row["time"]) - int(rows[0]["time"])) / 1000
        readings[int(timestamp)].append((timestamp, row))
        true_classes.setdefault(int(timestamp), row["label"])
    spans = [list(span) for _, span in itertools.groupby(true_classes, true_classes.get)]
    spans_by_label_time = {span[-1] + LABEL_DELAY_SECONDS: span for span in spans}
    for second, timed_rows in readings.items():
        site.sleep_until(second - LEAD_SECONDS)
        for name, columns in device_columns.items():
            writers[name]([format_json_reading(*timed_row, columns) for timed_row in timed_rows])
        if span := spans_by_label_time.get(second - LEAD_SECONDS):
            start, end = span[0], span[-1] + 1
            label = {"id": start, "label": true_classes[start], "from": start, "to": end}
            application.publish("home/labels", json.dumps(label), qos=1)
    site.sleep_until(max(true_classes) + 20)

    def get_payloads(topic):
        return [json.loads(message.payload) for message in messages if message.topic == topic]

    stored_ids = [ack["id"] for ack in get_payloads("home/labels/stored")]
    assert len(stored_ids) >= len(spans) - 2
    assert stored_ids == [span[0] for span in spans[: len(stored_ids)]]

    predictions = {
        int(parse_timestamp(prediction["time"])): prediction
        for prediction in get_payloads("home/predictions")
    }
    last_quarter = {
        second: predictions.get(second, {"class": None, "devices": {}})
        for second in list(true_classes)[-len(true_classes) // 4 :]
    }
    accuracy = fmean(
        prediction["class"] == true_classes[second] for second, prediction in last_quarter.items()
    )
    assert accuracy >= 0.9
    contributions = Counter(
        kind for prediction in last_quarter.values() for kind in prediction["devices"].values()
    )
    slice_fraction = contributions["slice"] / contributions.total()
    record_measurement(f"last quarter: accuracy {accuracy:.1%} on {slice_fraction:.1%} of slices")
    assert slice_fraction <= 0.25
    assert contributions["nothing"] / contributions.total() <= 0.02
