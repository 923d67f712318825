"""Sensors that publish only changes, as ESPHome and Zigbee2MQTT do, under default settings."""

import json
import signal

import pytest

from harness.network import reserve_port
from harness.paths import DATA_DIRECTORY
from harness.processes import run_coordinator
from harness.tables import parse_timestamp, read_table
from harness.timing import wait_until

# The site's only agent, so that no other device can cover the rounds of its restart.
DEVICE = "room"
PERIOD = 30
SPEED = 200
ROUNDS_PER_HOUR = 3600 // PERIOD
# An afternoon with many changes, and a night with none, in which the agent restarts.
ROWS = slice(0, 1700)
RESTART_ROW = 1250
MIN_DOWNTIME_ROUNDS = 2


def write_recording(path, rows, columns):
    """Writes `columns` of `rows` as the features of `DEVICE`, with one row per `PERIOD`."""
    header = ["time", "label", *(f"{DEVICE}.{column.split('.')[1]}" for column in columns)]
    lines = (
        [str(index * PERIOD), row["label"], *(row[column] for column in columns)]
        for index, row in enumerate(rows)
    )
    path.write_text("".join(",".join(cells) + "\n" for cells in [header, *lines]))


def write_source(site, broker_port, columns):
    """Enrolls `DEVICE` with one field and one topic for each of `columns`."""
    site.enroll_device(DEVICE, {"mqtt": f"mqtt://127.0.0.1:{broker_port}"})
    fields = (f'{{ name = "{column.split(".")[1]}", topic = "{column}" }}' for column in columns)
    with (site.get_member_directory(DEVICE) / "agent.toml").open("a") as file:
        file.write(f"fields = [{', '.join(fields)}]\n")


@pytest.mark.parametrize("is_retained", [False, True])
def test_steady_sensors_give_every_round_a_prediction(
    sandbox, create_site, record_measurement, is_quick, is_retained
):
    rows = read_table(DATA_DIRECTORY / "occupancy.csv.gz")
    columns = [column for column in rows[0] if "." in column]
    recording = sandbox.directory / "recording.csv"
    write_recording(recording, rows[ROWS], columns)
    settings = f'rounds.period = "{PERIOD}s"'
    site = create_site(settings, speed=SPEED, init_arguments=["--data", recording])
    broker_port = reserve_port()
    sandbox.start_mosquitto(broker_port)
    write_source(site, broker_port, columns)
    site.start_coordinator()
    agent = site.spawn_daemon(DEVICE)
    sensor, _ = sandbox.connect_mqtt(broker_port)
    _, messages = site.connect_application("home/predictions")
    site.wait_for_devices(1)

    def publish_row(row, previous_row):
        for column in columns:
            if row[column] != previous_row.get(column):
                sensor.publish(column, row[column], qos=1, retain=is_retained)

    # Until the first reading, `status` reports the features.
    wait_until(lambda: site.get_status()["devices"][0]["missing_features"], "missing features")
    assert "no value for" in run_coordinator("status", site.directory)
    played_rows = rows[ROWS][RESTART_ROW - 100 : RESTART_ROW + 100] if is_quick else rows[ROWS]
    restart_index = 100 if is_quick else RESTART_ROW
    wait_until(lambda: publish_row(played_rows[0], {}) or messages, "the first prediction")

    first_round, previous_row, downtime = int(site.get_time()) // PERIOD + 1, {}, 0.0
    for index, row in enumerate(played_rows):
        site.sleep_until((first_round + index + 0.5) * PERIOD)
        publish_row(row, {} if index % ROUNDS_PER_HOUR == 0 else previous_row)
        previous_row = row
        if index == restart_index:
            stop_time = site.get_time()
            agent.send_signal(signal.SIGTERM)
            assert agent.wait() == 0
            site.sleep_until(stop_time + MIN_DOWNTIME_ROUNDS * PERIOD)
            agent = site.spawn_daemon(DEVICE)
            wait_until(
                lambda: len(sandbox.read_events(DEVICE, "started")) == 2, "start", interval=0.01
            )
            downtime = site.get_time() - stop_time

    def list_predicted_rounds():
        times = (json.loads(message.payload)["time"] for message in list(messages))
        return {int(parse_timestamp(time)) // PERIOD for time in times}

    played_rounds = range(first_round, first_round + len(played_rows))
    wait_until(lambda: max(list_predicted_rounds()) >= played_rounds.stop, "the last prediction")
    unpredicted = set(played_rounds) - list_predicted_rounds()
    record_measurement(
        f"{len(unpredicted)} of {len(played_rounds)} rounds have no prediction; "
        f"the restart took {downtime / PERIOD:.1f} rounds at {SPEED} times real time"
    )
    assert sorted(round - first_round for round in unpredicted) == []
    assert site.get_status()["devices"][0]["missing_features"] == []
