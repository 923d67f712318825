"""A new fleet that starts from another fleet's model predicts with no label of its own."""

import pytest

from harness.added_fleet import add_warm_fleet
from harness.fleet import LEAD_SECONDS
from harness.paths import DATA_DIRECTORY
from harness.predictions import group_predictions
from harness.recording import Recording
from harness.tables import read_table, write_table
from harness.timing import wait_until

SETTINGS = 'rounds = { max_delay = "60s", heartbeat = 200 }'


@pytest.mark.cpu_bound
def test_warm_start_on_unseen_load(sandbox, create_fleet, record_measurement):
    # The test rows of cwru have the last motor load, and the others have the first three.
    first_loads, last_load = [], []
    for row in read_table(DATA_DIRECTORY / "cwru.csv.gz"):
        (last_load if row.pop("split") == "test" else first_loads).append(row)
    table = write_table(sandbox.directory / "first-loads.csv", first_loads)
    options = {"period": 1, "speed": 120, "init_arguments": ["--data", table]}
    source = create_fleet(SETTINGS, recording=Recording(first_loads), **options)
    source.start_coordinator()
    fleet = add_warm_fleet(source, "last-load", Recording(last_load, is_timestamped=True)).start()
    _, messages = fleet.connect_application("last-load/predictions")
    fleet.first_round = fleet.get_round() + LEAD_SECONDS
    rounds = range(fleet.first_round, fleet.first_round + len(last_load))
    fleet.sleep_until(rounds.stop)
    wait_until(lambda: fleet.get_status()["clock"]["open_round"] >= rounds.stop, "the last round")

    predictions = group_predictions(messages)[fleet.name]
    # A round with no prediction counts as an error.
    results = [number in predictions and fleet.is_correct(predictions[number]) for number in rounds]
    accuracy = sum(results) / len(results)
    record_measurement(
        f"{accuracy:.1%} of {len(rounds):,} rounds correct, and {sum(results[:60])} of the first 60"
    )
    assert fleet.get_status()["labelled_rounds"] == 0
    assert accuracy >= 0.9
