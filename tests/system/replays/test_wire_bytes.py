"""The modelled `wire_bytes`, against the IP bytes of real daemons at default settings."""

import pytest

from harness.fleet import LEAD_SECONDS
from harness.namespace import Namespace
from harness.paths import DATA_DIRECTORY
from harness.processes import run_simulation
from harness.recording import Recording
from harness.tables import read_table, write_table

pytestmark = [pytest.mark.cpu_bound, pytest.mark.root]

ROUND_COUNT = 1200
SPEED = 25
# The defaults of `rounds.batch` and `rounds.max_delay`.
BATCH_ROUNDS, MAX_DELAY_ROUNDS = 50, 5
TOLERANCE = 0.15


@pytest.mark.parametrize(
    "table",
    ["har", *(pytest.param(name, marks=pytest.mark.slow) for name in ("sports", "occupancy"))],
)
def test_wire_bytes_match_interface(sandbox, create_fleet, table, record_measurement):
    rows = read_table(DATA_DIRECTORY / f"{table}.csv.gz")
    init_rows = [row for row in rows if row["split"] == "init"]
    stream_rows = [row for row in rows if row["split"] == "stream"][:ROUND_COUNT]
    table_path = write_table(sandbox.directory / "table.csv", init_rows + stream_rows)
    simulated_bytes = run_simulation("--data", table_path)["wire_bytes"]
    fleet = create_fleet(
        recording=Recording(stream_rows, is_timestamped=True),
        period=1,
        speed=SPEED,
        init_arguments=["--data", write_table(sandbox.directory / "init.csv", init_rows)],
    )
    namespace = Namespace(sandbox)
    namespace.move_agents(fleet)
    fleet.start().wait_for_weights()

    def read_counters():
        status_bytes = sum(device["wire_bytes"] for device in fleet.get_devices().values())
        return namespace.count_bytes(includes_ethernet=False), status_bytes

    # Batches start at the same rows as in the simulation.
    fleet.first_round = ((fleet.get_round() + LEAD_SECONDS) // BATCH_ROUNDS + 1) * BATCH_ROUNDS
    fleet.sleep_until(fleet.first_round)
    initial_counters = read_counters()
    for start in range(fleet.first_round, fleet.first_round + len(stream_rows), BATCH_ROUNDS):
        fleet.sleep_until(start + BATCH_ROUNDS + MAX_DELAY_ROUNDS)
        fleet.request_json("/labels", fleet.build_labels(range(start, start + BATCH_ROUNDS)))
    interface_bytes, status_bytes = (
        final - initial for final, initial in zip(read_counters(), initial_counters, strict=True)
    )

    device_rounds = len(fleet.agents) * len(stream_rows)
    record_measurement(
        f"{interface_bytes / device_rounds:.1f} bytes per device and round on the interface, "
        f"{status_bytes / device_rounds:.1f} in the status, "
        f"{simulated_bytes / device_rounds:.1f} simulated"
    )
    assert status_bytes == pytest.approx(interface_bytes, rel=TOLERANCE)
    assert simulated_bytes == pytest.approx(interface_bytes, rel=TOLERANCE)
