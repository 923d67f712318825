"""Agents that disconnect, reconnect all at once, or share a client id."""

import itertools
import shutil
import time
from functools import partial

import pytest

from harness.fleet import PASSIVE_POLICY, Agent, build_fast_settings
from harness.recording import Recording, generate_recording
from harness.site import COORDINATOR
from harness.storage import EXPORT_INTERVAL, export_slices
from harness.tables import parse_timestamp
from harness.timing import Stopwatch, wait_until


def test_every_device_subset_predicts(fleet):
    fleet.train_model().wait_for_weights()

    def is_correct_from(devices, prediction):
        contributors = {name for name, kind in prediction["devices"].items() if kind != "nothing"}
        return contributors == devices and fleet.is_correct(prediction)

    running = set(fleet.agents)
    for subset in map(set, ["ab", "a", "ac", "c", "bc", "b", "", "abc"]):
        for name in running - subset:
            fleet.kill_daemon(name)
        for name in subset - running:
            fleet.start_agent(name)
        running = subset
        if subset:
            description = f"a correct prediction from {subset}"
            fleet.wait_for_prediction(partial(is_correct_from, subset), description)
        else:
            fleet.wait_for_devices(0)


@pytest.mark.cpu_bound
def test_hundred_agents_reconnect(sandbox, create_fleet, is_quick, record_measurement):
    names = [f"board-{index}" for index in range(100)]
    fleet = create_fleet(recording=generate_recording(names, feature_count=2), period=1)
    for name in names:
        fleet.start_agent(name)
    for name in names:
        sandbox.wait_for_event(name, "mqtt_unreachable")

    def get_join_times():
        events = sandbox.read_events(COORDINATOR, "joined")
        times = {event["device"]: parse_timestamp(event["timestamp"]) for event in events}
        return list(times.values()) if len(times) == len(names) else None

    startup_seconds, join_spreads = [], []
    for _ in range(2 if is_quick else 4):
        time.sleep(2)
        stopwatch = Stopwatch()
        fleet.start_coordinator()
        startup_seconds.append(stopwatch.elapsed_seconds)
        join_times = wait_until(get_join_times, "every agent to join")
        join_spreads.append(max(join_times) - min(join_times))
        for event in ("client_refused", "handshake_failed", "accept_failed"):
            assert sandbox.read_events(COORDINATOR, event) == []
        fleet.kill_daemon(COORDINATOR)
        sandbox.get_log_path(COORDINATOR).unlink()
    record_measurement(
        f"ready within {max(startup_seconds):.1f} s; joins spread over {min(join_spreads):.1f} s"
    )
    assert max(startup_seconds) < 5
    assert min(join_spreads) >= 0.5


def test_duplicate_client_id(sandbox, create_fleet):
    # 600 rounds are 30 s, the default heartbeat.
    settings = build_fast_settings(heartbeat_rounds=600) + PASSIVE_POLICY
    fleet = create_fleet(settings, recording=generate_recording("a")).start()
    wait_until(lambda: export_slices(fleet)["a"], "the first slices", interval=EXPORT_INTERVAL)
    fleet.kill_daemon("a")
    shutil.copytree(fleet.get_member_directory("a"), fleet.get_member_directory("clone"))
    fleet.start_agent("a")
    sandbox.wait_for_event("a", "mqtt_connected")
    # A negative row index identifies the clone's slices.
    clone_recording = Recording([{**row, "a.row": "-1"} for row in fleet.recording.rows])
    fleet.agents["clone"] = Agent(fleet.spawn_daemon("clone"), "a", clone_recording)
    for name in fleet.agents:
        sandbox.wait_for_event(name, "mqtt_client_id_clash")
    time.sleep(5)

    assert sum(map(fleet.count_connections, fleet.agents)) < 20
    is_from_clone = [values[0] < 0 for values in export_slices(fleet)["a"].values()]
    assert sum(first != second for first, second in itertools.pairwise(is_from_clone)) <= 1
