"""A coordinator with 50 fleets is killed: nothing is lost, and nothing is published twice."""

import itertools
import random
import time

import pytest

from harness.added_fleet import add_warm_fleet, create_trained_fleet
from harness.delivery import assert_counted_once, install_outbox_audit, wait_for_delivery
from harness.fleet import PASSIVE_POLICY
from harness.network import reserve_port
from harness.predictions import assert_exported, group_predictions
from harness.processes import run_coordinator
from harness.recording import generate_recording
from harness.site import COORDINATOR
from harness.storage import export_rows, query_database
from harness.timing import wait_until

FLEET_COUNT = 50


def wait_for_new_predictions(fleets, messages):
    """Waits until every fleet has published a round that has not yet begun."""
    current_round, start_index = fleets[0].get_round(), len(messages)

    def is_published():
        predictions = group_predictions(messages[start_index:])
        return all(max(predictions.get(fleet.name, [0])) > current_round for fleet in fleets)

    wait_until(is_published, "a prediction of every fleet", interval=0.25)


def assert_site_has_predictions(directory, predictions):
    """Checks every tenth fleet of `directory`, which is a site or its backup."""
    output_directory = directory.parent / "export"
    for name, fleet_predictions in sorted(predictions.items())[::10]:
        run_coordinator("export", directory, "--fleet", name, "--out", output_directory)
        assert_exported(fleet_predictions, output_directory)


def count_journaled_fleets(fleets, predictions):
    """Counts the fleets whose newest published round is not yet in their own database."""
    sql = "SELECT coalesce(max(round), 0) FROM evidence"
    return sum(
        query_database(fleet, COORDINATOR, sql)[0][0] < max(predictions[fleet.name])
        for fleet in fleets
    )


@pytest.mark.cpu_bound
def test_kills_with_fifty_fleets(sandbox, is_quick, record_measurement):
    # An external broker lets the subscriber see every prediction, even just after a restart.
    port = reserve_port()
    sandbox.start_mosquitto(port)
    _, messages = sandbox.connect_mqtt(port, "+/predictions")
    settings = f'{PASSIVE_POLICY}mqtt.broker.url = "mqtt://127.0.0.1:{port}"'
    home = create_trained_fleet(sandbox, generate_recording("a"), settings, speed=2)
    fleets = [home, *(add_warm_fleet(home, f"room-{index}") for index in range(1, FLEET_COUNT))]
    home.start_coordinator()
    for fleet in fleets:
        fleet.start_agents()
    wait_for_new_predictions(fleets, messages)
    audited_fleets = fleets[::10] if is_quick else fleets
    for fleet in audited_fleets:
        install_outbox_audit(fleet)

    predictions = group_predictions(messages)
    run_coordinator("backup", home.directory, sandbox.directory / "running-backup")
    assert_site_has_predictions(sandbox.directory / "running-backup", predictions)
    assert_site_has_predictions(home.directory, group_predictions(messages))

    rng, kill_count, journaled_count = random.Random(0), 3 if is_quick else 20, 0
    labels = {fleet.name: {} for fleet in fleets}
    for index in range(kill_count):
        wait_for_new_predictions(fleets, messages)
        time.sleep(rng.random())
        predictions = group_predictions(messages)
        for fleet in fleets:
            number = max(predictions[fleet.name])
            fleet.request_json("/labels", fleet.build_labels([number]))
            labels[fleet.name][number] = fleet.get_true_class(number)
        home.kill_daemon(COORDINATOR)
        predictions = group_predictions(messages)
        journaled_count += count_journaled_fleets(fleets, predictions)
        # After other kills, the daemon is the first to read the journal.
        if index == 0:
            assert_site_has_predictions(home.directory, predictions)
        elif index == 1:
            run_coordinator("backup", home.directory, sandbox.directory / "killed-backup")
            assert_site_has_predictions(sandbox.directory / "killed-backup", predictions)
        home.start_coordinator()
    assert journaled_count > 0, "no kill tested the journal"

    wait_for_new_predictions(fleets, messages)
    slice_count = sum(map(wait_for_delivery, audited_fleets))
    home.kill_daemon(COORDINATOR)
    predictions = group_predictions(messages)
    for fleet in audited_fleets:
        assert_counted_once(fleet)
    for fleet in fleets:
        assert_exported(predictions[fleet.name], fleet.export_data())
        stored = {key: row["label"] for key, row in export_rows(fleet).items() if row["label"]}
        assert stored == labels[fleet.name], fleet.name
    prediction_count = len(list(itertools.chain(*predictions.values())))
    record_measurement(
        f"{kill_count} kills; {prediction_count:,} predictions, {slice_count:,} slices and "
        f"{kill_count * FLEET_COUNT} labels stored once; at {journaled_count} of "
        f"{kill_count * FLEET_COUNT} fleet kills, published rounds were only in the journal"
    )
