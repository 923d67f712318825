"""Two coordinators share a broker: a fleet moves between them, and only one ever serves it."""

import time

import pytest

from harness.added_fleet import add_warm_fleet, create_trained_fleet
from harness.brokers import start_nats_cluster
from harness.delivery import assert_counted_once, install_outbox_audit, wait_for_delivery
from harness.fleet import PASSIVE_POLICY
from harness.network import reserve_port
from harness.paths import COORDINATOR_BINARY
from harness.predictions import assert_exported, group_predictions
from harness.processes import run_coordinator, try_command
from harness.recording import generate_recording
from harness.site import COORDINATOR, Site
from harness.storage import export_rows
from harness.timing import wait_until

# The interval at which a coordinator repeats its claims.
CLAIM_SECONDS = 10


def start_mosquitto(sandbox):
    port = reserve_port()
    sandbox.start_mosquitto(port)
    return [port] * 3


def format_settings(fleet_name, port):
    return f'fleet = "{fleet_name}"\nmqtt.broker.url = "mqtt://127.0.0.1:{port}"\n'


@pytest.mark.parametrize(
    "start_broker",
    [
        pytest.param(start_mosquitto, id="mosquitto"),
        pytest.param(start_nats_cluster, id="nats", marks=pytest.mark.slow),
    ],
)
def test_fleet_moves_between_coordinators(sandbox, start_broker, is_quick, record_measurement):
    # On the cluster, each coordinator has its own node, and the boards have the third.
    north_port, south_port, board_port = start_broker(sandbox)
    _, messages = sandbox.connect_mqtt(board_port, "press/predictions")
    settings = format_settings("north", north_port) + PASSIVE_POLICY
    north = create_trained_fleet(sandbox.create_child("north"), generate_recording("ab"), settings)
    clock = {"speed": north.speed, "start_time": north.start_time}
    south = Site(sandbox.create_child("south"), format_settings("south", south_port), **clock)
    north_token = north.enroll_operator()
    press = add_warm_fleet(north, "press")
    for name in press.recording.device_columns:
        press.set_agent_setting(name, "broker", f'"mqtt://127.0.0.1:{board_port}"')
    north.start_coordinator()
    south_coordinator = south.start_coordinator()
    install_outbox_audit(press.start())
    first_round = press.wait_for_prediction()["round"]
    labelled_rounds = range(first_round + 10, first_round + 70)
    press.request_json("/labels", press.build_labels(labelled_rounds))
    press.wait_for_prediction(lambda prediction: prediction["round"] > labelled_rounds.start)

    backup = sandbox.directory / "backup"
    run_coordinator("fleet", north.directory, "remove", "press", backup)
    time.sleep(1)
    run_coordinator("fleet", south.directory, "restore", backup)
    press.set_site(south)
    wait_until(lambda: press.send_request("/status").status == 200, "the second coordinator")
    press.wait_for_prediction(lambda prediction: prediction["round"] > labelled_rounds.stop)

    # The backup is also restored on the first coordinator, by mistake.
    try_command(COORDINATOR_BINARY, "fleet", north.directory, "restore", backup)
    north.sandbox.wait_for_event(COORDINATOR, "fleet_conflict", fleet="press")
    assert north.get_overview(north_token)["press"]["state"] == "failed"
    last_round = press.wait_for_prediction()["round"]
    slice_count = wait_for_delivery(press)

    # The outdated copy does not take over.
    south_coordinator.kill()
    south_coordinator.wait()
    time.sleep(2 if is_quick else 2 * CLAIM_SECONDS)
    assert north.get_overview(north_token)["press"]["state"] == "failed"
    predictions = group_predictions(messages)["press"]
    assert_exported(predictions, press.export_data())
    assert_counted_once(press)
    rows, rounds = export_rows(press), range(first_round + 10, last_round)
    assert [number for number in rounds if number not in rows] == []
    labels = {number: row["label"] for number, row in rows.items() if row["label"]}
    assert labels == {number: press.get_true_class(number) for number in labelled_rounds}
    record_measurement(
        f"{slice_count} slices stored once; "
        f"{sum(number in predictions for number in rounds)} of {len(rounds)} rounds predicted once"
    )

    # Until the operator chooses it.
    run_coordinator("fleet", north.directory, "restart", "press")
    press.set_site(north)
    wait_until(lambda: press.send_request("/status").status == 200, "the first coordinator")
    press.wait_for_prediction()
