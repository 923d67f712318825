"""The volume that a coordinator writes, which wears out an SD card."""

import pytest

from harness.fleet import LEAD_SECONDS
from harness.processes import get_written_bytes
from harness.recording import generate_recording
from harness.tables import write_table

MAX_BYTES_PER_DAY = 1e9
ROUNDS_PER_DAY = 86_400
# Long enough to include a checkpoint of SQLite's log.
ROUND_COUNT = 1000
ROUNDS_PER_REQUEST = 10


@pytest.mark.cpu_bound
def test_daily_write_volume(sandbox, create_fleet, record_measurement):
    recording = generate_recording("abcde", feature_count=8, is_timestamped=True, class_rows=60)
    table = write_table(sandbox.directory / "table.csv", recording.rows)
    fleet = create_fleet(recording=recording, period=1, speed=25, init_arguments=["--data", table])
    fleet.start().wait_for_weights()
    fleet.first_round = fleet.get_round() + LEAD_SECONDS
    fleet.sleep_until(fleet.first_round)

    initial_bytes = get_written_bytes(fleet.coordinator)
    for start in range(fleet.first_round, fleet.first_round + ROUND_COUNT, ROUNDS_PER_REQUEST):
        fleet.sleep_until(start + ROUNDS_PER_REQUEST)
        fleet.request_json("/labels", fleet.build_labels(range(start, start + ROUNDS_PER_REQUEST)))
    written_bytes = get_written_bytes(fleet.coordinator) - initial_bytes
    if written_bytes == 0:
        pytest.skip("the temporary directory is not on a disk")

    daily_bytes = written_bytes * ROUNDS_PER_DAY / ROUND_COUNT
    model_version = fleet.request_json("/status")["model_version"]
    record_measurement(f"{daily_bytes / 1e9:.2f} GB a day, with {model_version} models")
    assert model_version > 10
    assert daily_bytes <= MAX_BYTES_PER_DAY
