"""Wrong clocks after a power cut or a reboot delete no slice and block no label.

These tests use the default settings. Without a model, an agent sends every slice that it records.
"""

import time
from array import array
from collections import Counter

import pytest

from harness.faketime import DAY, HOUR, install_fake_clock
from harness.recording import generate_recording
from harness.site import COORDINATOR
from harness.storage import EXPORT_INTERVAL, query_database
from harness.tables import read_table
from harness.timing import wait_until

# Longer than the interval at which an agent synchronises its clock after a reconnect.
WRONG_CLOCK_SECONDS = 30


@pytest.fixture
def fleet(create_fleet):
    """One agent, `a`. No daemon is running yet."""
    return create_fleet(recording=generate_recording("a"), period=1)


def read_history(fleet):
    """Counts the slices in the agent's history by row index, which no renumbering changes."""
    blobs = query_database(fleet, "a", "SELECT slice FROM history")
    return Counter(array("f", blob)[0] for (blob,) in blobs)


def wait_for_new_slices(fleet, slice_count):
    """Waits until the history has `slice_count` more distinct rows, and returns it."""
    known_rows = read_history(fleet).keys()
    wait_until(
        lambda: len(read_history(fleet).keys() - known_rows) >= slice_count,
        f"{slice_count} new slices in the history",
    )
    return read_history(fleet)


def assert_slices_survive(fleet, recorded):
    """Asserts that the `recorded` slices reach the coordinator, and stay in the history."""

    def count_stored():
        rows = read_table(fleet.export_data() / "slices.csv")
        return Counter(float(row["a.row"]) for row in rows if row["a.row"])

    description = f"{recorded.total()} recorded slices to be stored"
    wait_until(lambda: recorded <= count_stored(), description, 90, EXPORT_INTERVAL)
    assert recorded <= read_history(fleet)
    assert fleet.sandbox.read_events("a", "discarded") == []


@pytest.mark.parametrize("outage_seconds", [600, 2 * HOUR])
def test_coordinator_restarts_with_stale_clock(fleet, outage_seconds):
    """A coordinator without an RTC restarts at its last saved time, until NTP corrects it."""
    # Both clocks start in the past. Advancing the agent's clocks then simulates the outage.
    coordinator_clock = install_fake_clock(fleet, COORDINATOR, -outage_seconds)
    agent_clock = install_fake_clock(fleet, "a", -outage_seconds, shifts_monotonic=True)
    fleet.start()
    wait_for_new_slices(fleet, 8)
    fleet.kill_daemon(COORDINATOR)
    kill_time = time.time()
    agent_clock.set_offset(0)
    wait_for_new_slices(fleet, 15)

    coordinator_clock.set_offset(-outage_seconds - round(time.time() - kill_time))
    recorded = read_history(fleet)
    fleet.start_coordinator()
    wait_until(lambda: len(fleet.sandbox.read_events("a", "joined")) >= 2, "the agent to rejoin")
    time.sleep(10)
    recorded |= read_history(fleet)
    coordinator_clock.set_offset(0)
    recorded |= wait_for_new_slices(fleet, 10)
    assert_slices_survive(fleet, recorded)
    assert fleet.request_json("/labels", {"label": "x", "last": "1m"})["reached"] > 0


def test_coordinator_clock_jumps_years_and_back(fleet):
    clock = install_fake_clock(fleet, COORDINATOR)
    fleet.start()
    start_time = int(time.time())
    recorded = wait_for_new_slices(fleet, 10)
    step_time = int(time.time())
    clock.set_offset(72 * 365 * DAY)
    time.sleep(WRONG_CLOCK_SECONDS)
    recorded |= read_history(fleet)
    clock.set_offset(0)
    recorded |= wait_for_new_slices(fleet, 15)
    assert_slices_survive(fleet, recorded)

    spans = [
        {"from": start_time, "to": int(time.time())},
        {"last": f"{int(time.time()) - start_time}s"},
        {"from": step_time + 10, "to": step_time + 25},
    ]
    for span in spans:
        assert fleet.request_json("/labels", {"label": "x", **span})["reached"] > 0, span


def test_agent_reboots_twice_offline(fleet):
    clock = install_fake_clock(fleet, "a")
    fleet.start()
    recorded = wait_for_new_slices(fleet, 4)
    fleet.stop_daemon(COORDINATOR)
    # An agent treats a restart with a different clock offset as a reboot.
    for offset in (1, 0):
        fleet.stop_daemon("a")
        recorded |= read_history(fleet)
        clock.set_offset(offset)
        fleet.start_agent("a")
        recorded |= wait_for_new_slices(fleet, 8)
    fleet.start_coordinator()
    assert_slices_survive(fleet, recorded)
