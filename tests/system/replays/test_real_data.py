"""`demo` and `simulate` on public data sets, including files exactly as published."""

import json
import subprocess

import pytest

from harness.network import is_listening, reserve_port
from harness.paths import COORDINATOR_BINARY, DATA_DIRECTORY, HAR_TABLE
from harness.processes import run_coordinator, run_simulation
from harness.timing import wait_until

pytestmark = pytest.mark.cpu_bound

PUBLISHED_DIRECTORY = DATA_DIRECTORY / "as-published"
CLASSIFICATION_LAYOUTS = {
    "Occupancy_Estimation.csv": "--label Room_Occupancy_Count --time Date,Time "
    + " ".join(f"--device=s{node}=S{node}_*" for node in range(1, 8)),
    "datatraining.txt": "--label Occupancy --time date "
    "--device air=Temp*,Humid*,CO2 --device light=Light",
}


def test_local_policy_over_mqtt(record_measurement):
    report = json.loads(run_coordinator("demo", "--json", "--data", HAR_TABLE, "--policy", "local"))
    record_measurement(
        f"{report['slices_sent']:.1%} of slices sent, test accuracy {report['test_accuracy']:.1%}"
    )
    assert len(report["devices"]) == 7
    assert report["slices_sent"] <= 0.52
    for device in report["devices"]:
        assert device["slices_sent"] == pytest.approx(report["slices_sent"], abs=0.1)
    assert report["test_accuracy"] >= 0.89


def test_default_policy_over_mqtt(sandbox, record_measurement):
    port = reserve_port()
    demo_command = [COORDINATOR_BINARY, "demo", "--json", "--data", HAR_TABLE, "--port", port]
    demo = sandbox.start_process("demo", *demo_command, stdout=subprocess.PIPE)
    wait_until(lambda: is_listening(port), "the demo's broker")
    subscribe = ["mosquitto_sub", "-h", "127.0.0.1", "-p", port, "-t", "demo/predictions", "-C", 5]
    subscriber = sandbox.start_process("subscriber", *subscribe, stdout=subprocess.PIPE)
    report = json.loads(demo.communicate(timeout=300)[0])
    predictions = list(map(json.loads, subscriber.communicate(timeout=10)[0].splitlines()))
    assert len(predictions) == 5
    assert all("class" in prediction for prediction in predictions)
    assert report == run_simulation("--data", HAR_TABLE)

    wire_bytes = report["wire_bytes_per_device_round"]
    record_measurement(
        f"{wire_bytes:.1f} bytes per device and round, live accuracy {report['live_accuracy']:.1%}"
    )
    assert wire_bytes <= 21
    # The tolerance is for one seed. docs/benchmarks.md gives the mean of three.
    passive_report = run_simulation("--data", HAR_TABLE, "--policy", "passive")
    for metric in ("live_accuracy", "test_accuracy"):
        assert report[metric] >= passive_report[metric] - 0.015, metric


@pytest.mark.parametrize("file_name", CLASSIFICATION_LAYOUTS)
def test_published_classification_table(file_name, record_measurement):
    layout = CLASSIFICATION_LAYOUTS[file_name].split()
    report = run_simulation("--data", PUBLISHED_DIRECTORY / file_name, *layout)
    record_measurement(f"live accuracy {report['live_accuracy']:.1%}")
    assert report["live_accuracy"] > report["commonest_class_accuracy"]


def test_published_regression_table(record_measurement):
    layout = "--target CO(GT) --time Date,Time --missing -200"
    layout += " --device gas=PT08* --device climate=T,RH,AH"
    report = run_simulation("--data", PUBLISHED_DIRECTORY / "AirQualityUCI.csv", *layout.split())
    record_measurement(f"live MAE {report['live_mae']:.2f}")
    assert report["live_mae"] < 0.4
