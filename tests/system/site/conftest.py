import subprocess
from collections import deque

import pytest

from harness.json_source import LEAD_SECONDS, build_json_source, format_json_reading, write_lines
from harness.paths import HAR_TABLE
from harness.tables import group_columns_by_device, read_table


@pytest.fixture(scope="session")
def har_test_rows():
    return [row for row in read_table(HAR_TABLE) if row["split"] == "test"][:600]


@pytest.fixture
def start_har_site(sandbox, create_site, har_test_rows):
    """Starts a site trained on har, whose agents read `har_test_rows`, one per round.

    Returns the site and the coordinator's process.
    """

    def start(settings):
        site = create_site(settings, speed=40, init_arguments=["--data", HAR_TABLE])
        coordinator = site.start_coordinator()
        device_columns = group_columns_by_device(har_test_rows[0])
        for name, columns in device_columns.items():
            site.enroll_device(name, build_json_source(columns, stdin=True))
        agents = {name: site.spawn_daemon(name, stdin=subprocess.PIPE) for name in device_columns}
        site.wait_for_devices(len(agents))
        pending = deque(enumerate(har_test_rows, start=int(site.get_time()) + LEAD_SECONDS))

        def write_due_rows():
            while pending and pending[0][0] <= site.get_time() + LEAD_SECONDS:
                second, row = pending.popleft()
                for name, columns in device_columns.items():
                    reading = format_json_reading(second + 0.5, row, columns)
                    write_lines(agents[name].stdin, [reading])

        sandbox.run_periodically(write_due_rows, interval=0.01)
        return site, coordinator

    return start
