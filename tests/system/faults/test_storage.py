"""Stored state persists, stays within its size limit, and is never overwritten after an error."""

import re
import resource
import subprocess
from typing import NamedTuple

import pytest

from harness.delivery import assert_delivered_once, install_outbox_audit, query_fleet_origins
from harness.faketime import DAY, install_fake_clock
from harness.fleet import FAST_SETTINGS, PASSIVE_POLICY
from harness.processes import get_resident_megabytes, try_command
from harness.recording import generate_recording
from harness.site import COORDINATOR
from harness.storage import (
    EXPORT_INTERVAL,
    get_database_path,
    get_disk_mebibytes,
    query_database,
)
from harness.timing import Stopwatch, wait_until

STORAGE_LIMIT = 2
# SQLite checkpoints its write-ahead log at 4 MiB. The log does not count towards the limit.
WAL_MEBIBYTES = 5
# The variation of SQLite's cache and of the message queues.
MEMORY_TOLERANCE_MEGABYTES = 4
MIN_ROUNDS_PER_SECOND = 1500


class ResourceUsage(NamedTuple):
    memory_megabytes: float
    disk_mebibytes: float


def get_resource_usage(fleet, name):
    memory_megabytes = get_resident_megabytes(fleet.get_process(name))
    return ResourceUsage(memory_megabytes, get_disk_mebibytes(fleet, name))


@pytest.fixture
def assert_bounded(record_measurement):
    def assert_usage(name, midpoint, end):
        record_measurement(
            f"{name}: memory from {midpoint.memory_megabytes:.1f} to {end.memory_megabytes:.1f} MB,"
            f" disk from {midpoint.disk_mebibytes:.1f} to {end.disk_mebibytes:.1f} MiB"
        )
        assert end.memory_megabytes <= midpoint.memory_megabytes + MEMORY_TOLERANCE_MEGABYTES, name
        assert end.disk_mebibytes <= STORAGE_LIMIT + WAL_MEBIBYTES, name

    return assert_usage


@pytest.fixture
def start_high_rate_fleet(create_fleet):
    """Starts one agent at 12,000 rounds a second."""

    def start(settings=""):
        # A short period, because a much faster clock would make every reply time out.
        rounds = 'rounds = { period = "1ms", max_delay = "8s", heartbeat = 10000 }\n'
        recording = generate_recording("a", feature_count=8)
        fleet = create_fleet(rounds + settings, recording=recording, period=0.001, speed=12)
        fleet.set_agent_setting("a", "storage.megabytes", STORAGE_LIMIT)
        return fleet.start()

    return start


@pytest.mark.cpu_bound
def test_offline_agent_stays_bounded(sandbox, start_high_rate_fleet, assert_bounded):
    fleet, usages = start_high_rate_fleet(), []
    fleet.kill_daemon(COORDINATOR)
    # The rounds of one day at the default period, in two halves.
    for _ in range(2):
        fleet.sleep_until(fleet.get_time() + DAY / 2 * fleet.period)
        usages.append(get_resource_usage(fleet, "a"))
    fleet.stop_daemon("a")
    fleet.start_agent("a")
    [(last_sequence,)] = query_database(fleet, "a", "SELECT max(sequence) FROM outbox")
    fleet.start_coordinator()
    backlog_query = f"SELECT 1 FROM outbox WHERE sequence <= {last_sequence}"
    wait_until(lambda: not query_database(fleet, "a", backlog_query), "the backlog to drain")
    assert sum(event["frames"] for event in sandbox.read_events("a", "outbox_full")) > 0
    assert_bounded("a", *usages)


@pytest.mark.cpu_bound
@pytest.mark.timeout(900)
def test_unlabelled_fleet_stays_bounded(sandbox, start_high_rate_fleet, assert_bounded, is_quick):
    fleet = start_high_rate_fleet(f"storage.megabytes = {STORAGE_LIMIT}")
    round_count, stopwatch = 150_000 if is_quick else 1_000_000, Stopwatch()

    def measure_usage_at(slice_count):
        wait_until(
            lambda: sum(fleet.get_devices()["a"]["slices"].values()) >= slice_count,
            f"{slice_count} slices",
            timeout=round_count / MIN_ROUNDS_PER_SECOND - stopwatch.elapsed_seconds,
            interval=0.5,
        )
        return {name: get_resource_usage(fleet, name) for name in (COORDINATOR, "a")}

    midpoint, end = measure_usage_at(round_count // 2), measure_usage_at(round_count)
    assert fleet.request_json("/status")["dropped"]["old round"] > 0
    sandbox.wait_for_event(COORDINATOR, "trimmed")
    for name in end:
        assert_bounded(name, midpoint[name], end[name])


def test_late_label_recalls_history(fleet):
    fleet.train_model(label_seconds=3).wait_for_weights()
    rounds = range(fleet.get_round(), fleet.get_round() + 60)
    fleet.collect_predictions(80)
    for name in (COORDINATOR, *fleet.agents):
        fleet.kill_daemon(name)
        # An agent treats a restart with a different clock offset as a reboot.
        install_fake_clock(fleet, name, 3 * DAY)

    def count_slices():
        return sum(
            len(measured_rounds.intersection(rounds))
            for measured_rounds, _ in query_fleet_origins(fleet).values()
        )

    initial_count = count_slices()
    fleet.start()
    wait_until(
        lambda: fleet.request_json("/predictions")[0]["round"] > fleet.get_round(),
        "a prediction after the restart",
    )
    # The coordinator recalls the slices of mispredicted rounds, and a new class is mispredicted.
    labels = [{**label, "label": "new class"} for label in fleet.build_labels(rounds)]
    fleet.request_json("/labels", labels)
    wait_until(
        lambda: count_slices() >= initial_count + 20, "20 recalled slices", interval=EXPORT_INTERVAL
    )


def assert_start_fails(fleet, name, expected_message):
    result = try_command(*fleet.build_command(name), timeout=30, stdin=subprocess.DEVNULL)
    assert result.returncode > 0
    assert expected_message in result.stderr


def test_locked_or_corrupt_state_is_refused(fleet):
    fleet.train_model()
    for name in ("a", COORDINATOR):
        assert_start_fails(fleet, name, "another daemon is using this directory")
        fleet.stop_daemon(name)
        database = get_database_path(fleet, name)
        corrupt_content = database.read_bytes()[:4096].ljust(database.stat().st_size, b"?")
        database.write_bytes(corrupt_content)
        assert_start_fails(fleet, name, "the file is corrupt")
        assert database.read_bytes() == corrupt_content


def test_disk_full(sandbox, create_fleet):
    fleet = create_fleet(FAST_SETTINGS + PASSIVE_POLICY).start()
    install_outbox_audit(fleet)
    fleet.train_model()

    def simulate_full_disk(name):
        resource.prlimit(fleet.get_process(name).pid, resource.RLIMIT_FSIZE, (100_000, 100_000))
        pattern = f"{re.escape(str(get_database_path(fleet, name)))}: .*disk[^_]"
        wait_until(lambda: re.search(pattern, sandbox.read_log(name)), f"the error of {name}")
        fleet.restart_daemon(name)

    simulate_full_disk("a")
    simulate_full_disk(COORDINATOR)
    fleet.wait_until_listening(fleet.coordinator)
    fleet.wait_for_prediction(lambda prediction: "nothing" not in prediction["devices"].values())
    assert_delivered_once(fleet)
