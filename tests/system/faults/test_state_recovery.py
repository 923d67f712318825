"""Running agents follow a coordinator whose state was reset, restored or reconfigured."""

import shutil

import pytest

from harness.processes import run_coordinator
from harness.recording import generate_recording
from harness.site import COORDINATOR
from harness.timing import wait_until

# Shortens the first training. Every other setting has its default.
SETTINGS = "training.first_steps = 200\n"


@pytest.fixture
def fleet(create_fleet):
    """The agents `a` and `b`. No daemon is running yet."""
    return create_fleet(SETTINGS, recording=generate_recording("ab"), period=1, speed=20)


def get_pushed_devices(fleet):
    return [event["device"] for event in fleet.sandbox.read_events(COORDINATOR, "pushed")]


def restart_with_new_log(fleet):
    fleet.sandbox.get_log_path(COORDINATOR).unlink()
    fleet.start_coordinator()
    fleet.wait_for_devices(len(fleet.agents))


def assert_agents_use_new_weights(fleet):
    """Every agent gets weights, and its held slices contribute to correct predictions."""
    wait_until(lambda: set(get_pushed_devices(fleet)) == set(fleet.agents), "a push to each agent")
    fleet.wait_for_weights()
    fleet.wait_for_prediction(
        lambda prediction: (
            prediction["devices"] == dict.fromkeys(fleet.agents, "held")
            and fleet.is_correct(prediction)
        ),
        "a correct prediction from every agent's held slice",
    )


def test_state_directory_is_reset(fleet):
    fleet.start().train_model().wait_for_weights()
    fleet.stop_daemon(COORDINATOR)
    (fleet.directory / "state").rename(fleet.directory / "state.corrupt")
    restart_with_new_log(fleet)
    assert fleet.get_status()["model_version"] is None
    assert_agents_use_new_weights(fleet.train_model())


@pytest.mark.parametrize("backup_has_model", [False, True], ids=["untrained", "trained"])
def test_older_backup_is_restored(sandbox, fleet, backup_has_model):
    """The backup is taken while the daemon runs, and before the agent `b` first joins."""
    fleet.start_coordinator()
    fleet.start_agent("a")
    fleet.wait_for_devices(1)
    if backup_has_model:
        fleet.train_model(label_seconds=10).wait_for_weights()
    backup_directory = sandbox.directory / "backup"
    run_coordinator("backup", fleet.directory, backup_directory)
    backup_status = fleet.get_status()

    fleet.start_agent("b")
    fleet.wait_for_devices(2)
    fleet.train_model().wait_for_weights(newer_than=backup_status["model_version"] or 0)
    fleet.stop_daemon(COORDINATOR)
    fleet.directory.rename(sandbox.directory / "site.old")
    shutil.copytree(backup_directory, fleet.directory)
    assert [device["name"] for device in fleet.get_status()["devices"]] == ["a"]
    restart_with_new_log(fleet)
    assert_agents_use_new_weights(fleet.train_model())


def test_policy_change_pushes_weights(fleet):
    fleet.write_settings(SETTINGS + 'sampling.policy = "delayed-global"')
    fleet.start()
    # Labels of past rounds only, so that no training after the restart causes a push.
    rounds = range(fleet.get_round(), fleet.get_round() + 240)
    fleet.sleep_until(rounds.stop + 10)
    fleet.request_json("/labels", fleet.build_labels(rounds))
    fleet.wait_for_weights()
    wait_until(lambda: fleet.get_status()["training_backlog"] == 0, "an empty training backlog")
    fleet.stop_daemon(COORDINATOR)
    fleet.write_settings(SETTINGS)
    restart_with_new_log(fleet)
    assert_agents_use_new_weights(fleet)
