"""`fleet restore` brings an existing site, with its state and its boards, under a coordinator."""

import json
import shutil

import pytest

from harness.added_fleet import create_trained_fleet
from harness.paths import REPOSITORY
from harness.processes import run_coordinator
from harness.recording import generate_recording
from harness.site import COORDINATOR
from harness.tables import read_table
from harness.timing import wait_until

FIXTURE_DIRECTORY = REPOSITORY / "tests/fixtures/format-1"


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_running_site_is_merged(sandbox, create_site):
    old = create_trained_fleet(sandbox.create_child("old"), generate_recording("ab")).start()
    old.train_model(label_seconds=2).wait_for_weights()
    site = create_site(speed=old.speed, start_time=old.start_time)
    site.start_coordinator()
    old.stop_daemon(COORDINATOR)
    for name in old.agents:
        old.stop_daemon(name)
    before, files = old.get_status(), read_files(old.directory)

    run_coordinator("fleet", site.directory, "restore", old.directory, "--name", "kitchen")
    assert read_files(old.directory) == files
    for name in old.agents:
        old.set_agent_setting(name, "fleet", '"kitchen"')
        old.set_agent_setting(name, "broker", f'"mqtts://127.0.0.1:{site.mqtt_port}"')
        shutil.copy(site.directory / "tls/ca.pem", old.get_member_directory(name))
    old.http_port = site.http_port
    status = old.request_json("/status")
    assert status["fleet"] == "kitchen"
    assert status["labelled_rounds"] == before["labelled_rounds"] > 0
    assert status["model_version"] >= before["model_version"]
    old.start_agents()
    old.wait_for_prediction(
        lambda prediction: (
            old.is_correct(prediction) and "nothing" not in prediction["devices"].values()
        )
    )
    assert site.get_status()["devices"] == []


@pytest.mark.parametrize("fixture_name", ["classes", "targets"])
def test_format_1_site_is_merged(sandbox, create_site, fixture_name):
    fixture = shutil.copytree(FIXTURE_DIRECTORY / fixture_name, sandbox.directory / "fixture")
    site, files = create_site(), read_files(fixture)
    token = site.enroll_operator()
    run_coordinator("fleet", site.directory, "restore", fixture / "site", "--name", "old")
    assert read_files(fixture) == files

    output_directory = sandbox.directory / "export"
    run_coordinator("export", site.directory, "--fleet", "old", "--out", output_directory)
    for file_name in ("predictions.csv", "slices.csv"):
        expected = read_table(fixture / "export" / file_name)
        actual = read_table(output_directory / file_name)
        # Later releases add columns.
        assert [{key: row[key] for key in expected[0]} for row in actual] == expected

    site.start_coordinator()
    wait_until(lambda: site.get_overview(token)["old"]["model_version"], "the merged fleet")
    status = site.send_request("/fleets/old/status", token=token).parse_json()
    expected = json.loads((fixture / "status.json").read_text())
    assert status["labelled_rounds"] == expected["labelled_rounds"]
    assert status["model_version"] >= expected["model_version"]
