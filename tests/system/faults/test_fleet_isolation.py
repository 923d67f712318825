"""A fault in one fleet neither stops nor delays another fleet of the same coordinator."""

import json
import sqlite3
import time
from contextlib import closing, contextmanager

import pytest

from harness.added_fleet import MAX_DELAY_SECONDS, AddedFleet, add_warm_fleet, create_trained_fleet
from harness.faketime import DAY
from harness.predictions import SCHEDULING_SECONDS, assert_uninterrupted
from harness.processes import run_coordinator
from harness.recording import generate_recording
from harness.site import COORDINATOR
from harness.storage import get_database_path
from harness.timing import Stopwatch, wait_until

# A coordinator that was blocked for this long would miss the bound on latency.
FAULT_SECONDS = 2 * (MAX_DELAY_SECONDS + SCHEDULING_SECONDS)


@pytest.fixture
def home(sandbox):
    """The site's own fleet, with a model and the agents `a` and `b`. No daemon is running yet."""
    return create_trained_fleet(sandbox, generate_recording("ab"))


@pytest.fixture
def watch_fleet(record_measurement):
    @contextmanager
    def watch(fleet):
        fleet.wait_for_weights()
        fleet.wait_for_prediction()
        with assert_uninterrupted(fleet, MAX_DELAY_SECONDS) as latencies:
            yield
        record_measurement(f"{len(latencies)} predictions, at most {max(latencies):.2f} s late")

    return watch


def label_recent_rounds(fleet, round_count=60):
    end = fleet.get_round()
    return fleet.request_json("/labels", fleet.build_labels(range(end - round_count, end)))


def wait_for_retraining(fleet):
    """Labels the coming rounds, and waits for a model that is trained on them."""
    version, start = fleet.request_json("/status")["model_version"], fleet.get_round()
    fleet.request_json("/labels", fleet.build_labels(range(start, start + 600)))
    fleet.wait_for_prediction(lambda prediction: prediction["model_version"] > version)


@pytest.mark.parametrize("corrupt_name", ["home", "press"])
def test_corrupt_fleet_is_isolated(sandbox, home, watch_fleet, corrupt_name):
    press, token = add_warm_fleet(home, "press"), home.enroll_operator()
    corrupt, healthy = (home, press) if corrupt_name == "home" else (press, home)
    database = get_database_path(corrupt, COORDINATOR)
    content = database.read_bytes()
    corrupt_content = content[:4096].ljust(len(content), b"?")
    database.write_bytes(corrupt_content)
    home.start_coordinator()
    for fleet in (corrupt, healthy):
        fleet.start_agents()
    healthy.wait_for_devices(2)

    with watch_fleet(healthy):
        sandbox.wait_for_event(COORDINATOR, "fleet_failed", fleet=corrupt_name)
        overview = home.get_overview(token)
        assert list(overview) == [corrupt.name, healthy.name]
        assert overview[corrupt_name]["state"] == "failed"
        assert "the file is corrupt" in overview[corrupt_name]["error"]
        response = corrupt.send_request("/status")
        assert response.status == 503
        assert "the file is corrupt" in response.text
        assert home.send_request("/health").status == 200
        assert database.read_bytes() == corrupt_content

        # The repaired fleet is started again without a command.
        repaired = database.with_name("repaired")
        repaired.write_bytes(content)
        repaired.replace(database)
        wait_until(lambda: corrupt.send_request("/status").status == 200, "the retry", timeout=90)
        corrupt.wait_for_prediction()


def test_locked_fleet_is_isolated(home, watch_fleet):
    press = add_warm_fleet(home, "press")
    home.start()
    press.start().wait_for_prediction()
    with watch_fleet(home):
        with closing(sqlite3.connect(get_database_path(press, COORDINATOR), timeout=30)) as foreign:
            foreign.execute("BEGIN IMMEDIATE")
            time.sleep(FAULT_SECONDS)
            assert label_recent_rounds(home)
        wait_until(lambda: press.send_request("/status").status == 200, "the unlocked fleet")
        press.wait_for_prediction()


@pytest.mark.cpu_bound
def test_label_flood_is_isolated(home, watch_fleet, record_measurement):
    press = add_warm_fleet(home, "press")
    home.start()
    press.start()
    client, acks = press.connect_application("press/labels/stored")
    end = int(press.get_time())
    # Each array labels 10 days, and the queue is full after three.
    days = [{"label": "low", "from": end - DAY * (n + 1), "to": end - DAY * n} for n in range(10)]
    with watch_fleet(home):
        stopwatch, label_seconds = Stopwatch(), []
        while stopwatch.elapsed_seconds < FAULT_SECONDS:
            client.publish("press/labels", json.dumps(days), qos=1)
            label_stopwatch = Stopwatch()
            label_recent_rounds(home, round_count=5)
            label_seconds.append(label_stopwatch.elapsed_seconds)
            time.sleep(0.05)
    record_measurement(f"the other fleet's labels took at most {max(label_seconds):.2f} s")
    assert max(label_seconds) <= SCHEDULING_SECONDS
    wait_until(lambda: acks, "the first stored label of the flood")


@pytest.mark.cpu_bound
def test_long_training_is_isolated(home, watch_fleet):
    settings = "rounds.first_labels = 30\ntraining.first_steps = 1_000_000"
    press = AddedFleet(home, "press", settings, recording=home.recording, period=1)
    home.start()
    start = press.start().get_round()
    press.request_json("/labels", press.build_labels(range(start, start + 600)))
    wait_until(lambda: press.request_json("/status")["waiting_for"] is None, "the long job")
    with watch_fleet(home):
        wait_for_retraining(home)
    assert press.request_json("/status")["model_version"] is None


def test_fleets_are_added_and_removed_while_running(sandbox, home, watch_fleet):
    token, backup = home.enroll_operator(), sandbox.directory / "backup"
    home.start()
    with watch_fleet(home):
        press = add_warm_fleet(home, "press").start()
        press.wait_for_prediction(press.is_correct)
        assert set(home.get_overview(token)) == {"home", "press"}
        label_recent_rounds(press, round_count=5)
        run_coordinator("fleet", home.directory, "restart", "press")
        last_round = press.wait_for_prediction()["round"]

        run_coordinator("fleet", home.directory, "remove", "press", backup)
        assert list(home.get_overview(token)) == ["home"]
        assert not press.get_fleet_directory().exists()
        assert press.send_request("/status").status == 401
        assert press.send_request("/status", token=token).status == 404

        run_coordinator("fleet", home.directory, "restore", backup)
        assert press.get_status()["labelled_rounds"] == 5
        assert press.request_json(f"/predictions?from={last_round}&to={last_round + 1}")
        press.wait_for_devices(2)
        press.wait_for_prediction(press.is_correct)
