"""Training that is killed, slow, divergent, or given faulty readings."""

import random
import resource
import signal
import time
from statistics import fmean

import pytest

from harness.fleet import FAST_SETTINGS, PASSIVE_POLICY, build_fast_settings
from harness.processes import get_cpu_seconds, run_coordinator
from harness.raw_mqtt import connect_client
from harness.recording import Recording
from harness.site import APPLICATION, COORDINATOR
from harness.storage import query_database
from harness.timing import Stopwatch, wait_until


def get_optimizer_progress(fleet):
    """Returns a key that increases with every training step, also when the model is rebuilt."""
    optimizer = wait_until(lambda: fleet.request_json("/status")["optimizer"], "the optimizer")
    return optimizer["initial_examples"], optimizer["steps"]


@pytest.mark.cpu_bound
def test_kill_during_model_write(create_fleet, is_quick):
    # Each save writes 8 MB, so a smaller RLIMIT_FSIZE raises SIGXFSZ inside a write.
    settings = build_fast_settings(first_steps=50) + PASSIVE_POLICY + "model.branch = [256, 256]"
    fleet = create_fleet(settings).start().train_model()
    progress = get_optimizer_progress(fleet)
    fleet.kill_daemon(COORDINATOR)
    rng, known_models = random.Random(0), {}

    def wait_for_training_step(previous):
        def has_advanced():
            current = get_optimizer_progress(fleet)
            assert current >= previous, "the optimizer lost steps"
            return current > previous

        wait_until(has_advanced, "a training step")

    for _ in range(3 if is_quick else 10):
        coordinator = fleet.start_coordinator(restore_signals=True)
        wait_for_training_step(progress)
        published_version = fleet.wait_for_prediction()["model_version"]
        progress = get_optimizer_progress(fleet)
        max_file_bytes = rng.randint(1 << 20, 4 << 20)
        resource.prlimit(coordinator.pid, resource.RLIMIT_CORE, (0, 0))
        resource.prlimit(coordinator.pid, resource.RLIMIT_FSIZE, (max_file_bytes, max_file_bytes))
        assert coordinator.wait(60) == -signal.SIGXFSZ
        models = dict(query_database(fleet, COORDINATOR, "SELECT version, model FROM models"))
        assert published_version <= max(models)
        for version, model in models.items():
            is_unchanged = known_models.setdefault(version, model) == model
            assert is_unchanged, f"version {version} was reused"
    fleet.start_coordinator()
    wait_for_training_step(progress)


@pytest.mark.cpu_bound
def test_long_training_keeps_connections(sandbox, create_fleet, is_quick, record_measurement):
    # The agents' ping interval is 30 s. A quick run exceeds only this client's keep-alive.
    duration, keep_alive = 7 if is_quick else 65, 3
    fleet = create_fleet(build_fast_settings(first_steps=1_000_000)).start()
    client, _ = connect_client(
        fleet.mqtt_port, APPLICATION, fleet.read_token(), keep_alive=keep_alive
    )
    first_round = fleet.get_round()
    fleet.request_json("/labels", fleet.build_labels(range(first_round, first_round + 40)))
    time.sleep(3)
    stopwatch, initial_cpu_seconds, latencies = Stopwatch(), get_cpu_seconds(fleet.coordinator), []
    while stopwatch.elapsed_seconds < duration:
        ping_stopwatch = Stopwatch()
        assert client.ping() is not None
        latencies.append(ping_stopwatch.elapsed_seconds)
        time.sleep(0.5)
    record_measurement(f"maximum ping latency {max(latencies):.3f} s in {stopwatch} of training")

    # The first training job is still running.
    assert get_cpu_seconds(fleet.coordinator) - initial_cpu_seconds > 0.1 * duration
    assert not fleet.get_status()["model_version"]
    assert max(latencies) < keep_alive
    assert sandbox.read_events(COORDINATOR, "lost") == []
    for name in fleet.agents:
        assert fleet.count_connections(name) == 1, name


def test_faulty_device_is_excluded(create_fleet, record_measurement):
    fleet = create_fleet(FAST_SETTINGS + PASSIVE_POLICY).start().train_model()
    # A model trained on fewer than 100 examples may not yet tolerate a missing device.
    fleet.wait_for_prediction(lambda prediction: prediction["model_version"] >= 10)
    rng, columns = random.Random(0), fleet.recording.device_columns["c"]

    def assert_excluded(fault, rows):
        fleet.agents["c"].recording = Recording(rows)
        wait_until(lambda: fleet.get_devices()["c"]["fault"] == fault, f"the fault {fault}")
        accuracy = fmean(map(fleet.is_correct, fleet.collect_predictions(40)))
        record_measurement(f"accuracy {accuracy:.0%} with one device {fault}")
        # Readings have no timestamps, so one at the end of a class's run may count for the next.
        assert accuracy >= 0.75

    assert_excluded("stuck", [dict.fromkeys(columns, "2")])
    assert_excluded(
        "garbage",
        [{column: f"{rng.uniform(-1e30, 1e30):.3e}" for column in columns} for _ in range(99)],
    )


def test_diverged_model_is_not_published(sandbox, create_fleet):
    settings = FAST_SETTINGS + PASSIVE_POLICY
    fleet = create_fleet(settings, speed=5).start().train_model()
    # One span in 17 is held out for validation, and 700 rounds include two.
    fleet.collect_predictions(700)
    fleet.kill_daemon(COORDINATOR)
    last_version = fleet.get_status()["model_version"]
    fleet.write_settings(settings + "training.rate = 1.0\ntraining.batch_steps = 500")
    fleet.start_coordinator()
    sandbox.wait_for_event(COORDINATOR, "update_refused")
    assert fleet.wait_for_prediction()["model_version"] == last_version

    run_coordinator("rollback", fleet.directory)
    sandbox.wait_for_event(COORDINATOR, "rolled_back", restored=last_version - 1)
    fleet.wait_for_prediction(lambda prediction: prediction["model_version"] > last_version)
