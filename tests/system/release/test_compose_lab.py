"""The Compose lab learns, survives a restart and a partition, and exposes no secret."""

import json
import shutil

import pytest

from harness.paths import DATA_DIRECTORY
from harness.processes import run_command
from harness.release import docker
from harness.release.compose import ComposeLab
from harness.timing import wait_until

pytestmark = [pytest.mark.docker, pytest.mark.root, pytest.mark.xdist_group("packages")]


def count_missing_devices(status):
    return list(status["prediction"]["devices"].values()).count("nothing")


def is_fleet_complete(status):
    devices_ready = all(
        device["present"] and device["model_version"] for device in status["devices"]
    )
    return devices_ready and count_missing_devices(status) == 0


def assert_survives_coordinator_restart(lab, before):
    lab.run_compose("restart", "coordinator")
    lab.wait_until_healthy()
    resumed = lab.get_status()
    for key in ("model_version", "labelled_rounds"):
        assert resumed[key] >= before[key], key
    lab.wait_for_status(
        lambda status: (
            is_fleet_complete(status) and status["model_version"] > resumed["model_version"]
        ),
        "a new model",
    )


def assert_survives_agent_partition(lab, agent):
    def lacks_one_device(status):
        present_count = sum(device["present"] for device in status["devices"])
        return count_missing_devices(status) == 1 and present_count == 4

    [network] = lab.list_objects("network")
    run_command("docker", "network", "disconnect", network, agent.id)
    prediction = lab.wait_for_status(lacks_one_device, "one absent device")["prediction"]
    lab.wait_for_status(
        lambda status: status["prediction"]["round"] > prediction["round"] + 60, "60 more rounds"
    )
    run_command("docker", "network", "connect", network, agent.id)
    lab.wait_for_status(is_fleet_complete, "the agent to rejoin")
    lab.wait_until_healthy()


def assert_secrets_are_confined(lab):
    secrets = lab.coordinator.run_script("cat enrolled/*/token; sed -n 2p tls/server.key").split()
    secrets += lab.list_containers("scene")[0].run_script("cat /boards/*/token").split()
    # Five devices, two applications and the server's key.
    assert len(set(secrets)) == 8
    for container in lab.list_containers():
        log = container.read_log()
        assert container.run_script("id -u") != "0"
        assert not any(secret in log for secret in secrets)
        assert all("event" in json.loads(line) for line in log.splitlines()), log
    for container in (lab.coordinator, lab.list_containers("agent")[0]):
        image = container.inspect_field(".Image")
        paths = run_command("docker", "run", "--rm", image, "find", "/site", "/boards")
        assert paths.split() == ["/site", "/boards"]


def get_added_megabytes(container):
    """Returns the size of the container's image minus that of its base."""
    images = [container.inspect_field(".Image"), docker.build_debian_image()]
    sizes = run_command("docker", "image", "inspect", "--format={{.Size}}", *images)
    image_bytes, base_bytes = map(int, sizes.split())
    return (image_bytes - base_bytes) / 1e6


@pytest.mark.timeout(3600)
@pytest.mark.parametrize(
    "build_rust_image",
    [
        pytest.param(docker.build_binaries_image, id="prebuilt"),
        pytest.param(docker.build_rust_image, id="source", marks=pytest.mark.slow),
    ],
)
def test_compose_lab(sandbox, build_rust_image, record_measurement):
    def has_learned(status):
        is_accurate = (status["live_accuracy"] or 0) >= 0.8
        return is_fleet_complete(status) and status["model_version"] >= 4 and is_accurate

    lab = ComposeLab(sandbox, build_rust_image())
    agents = lab.list_containers("agent")
    assert len(agents) == 5
    assert "<html" in lab.send_request("/").text
    assert_survives_coordinator_restart(lab, lab.wait_for_status(has_learned, "a trained fleet"))
    assert_survives_agent_partition(lab, agents[0])
    for container in lab.list_containers():
        assert container.inspect_field(".RestartCount") == "0"
    assert_secrets_are_confined(lab)

    sizes = [get_added_megabytes(container) for container in (lab.coordinator, agents[0])]
    record_measurement(
        f"healthy in {lab.startup_seconds:.0f} s; images add {sizes[0]:.1f} and {sizes[1]:.1f} MB"
    )
    assert max(sizes) <= 30


@pytest.mark.slow
def test_compose_lab_with_several_fleets(sandbox, record_measurement):
    lab = ComposeLab(sandbox, docker.build_binaries_image(), FLEETS=3, SPEED=10)

    def wait_for_missing_count(count):
        def is_reached():
            fleets = lab.send_request("/fleets").parse_json()["fleets"]
            return {
                (fleet["fleet"], fleet["device_count"], fleet["missing_count"])
                for fleet in fleets
                if fleet["prediction"]
            } == {(name, 5, count) for name in ("lab", "lab-2", "lab-3")}

        wait_until(is_reached, f"three fleets that lack {count} devices", 180, interval=0.5)

    wait_for_missing_count(0)
    # One container runs a device's agents in every fleet.
    agent = lab.list_containers("agent")[0]
    run_command("docker", "stop", agent.id)
    assert agent.inspect_field(".State.ExitCode") == "0"
    wait_for_missing_count(1)
    run_command("docker", "start", agent.id)
    wait_for_missing_count(0)
    record_measurement(f"healthy in {lab.startup_seconds:.0f} s")


@pytest.mark.slow
def test_compose_lab_with_mounted_table(sandbox, record_measurement):
    table = sandbox.directory / "air.csv"
    shutil.copyfile(DATA_DIRECTORY / "as-published/AirQualityUCI.csv", table)
    table.chmod(0o644)
    layout = "--target 'CO(GT)' --time Date,Time --missing -200"
    layout += " --device 'gas=PT08*' --device climate=T,RH,AH"
    lab = ComposeLab(sandbox, docker.build_binaries_image(), TABLE=table, LAYOUT=layout, AGENTS=2)
    status = lab.wait_for_status(
        lambda status: is_fleet_complete(status) and status["labelled_rounds"] > 500, "500 labels"
    )
    record_measurement(f"live MAE {status['live_mae']:.2f}")
    assert len(status["devices"]) == 2
    # Always predicting the median has an MAE of 1.0.
    assert status["live_mae"] <= 0.6
