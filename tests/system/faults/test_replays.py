"""The har table through real daemons while faults are injected: nothing is lost or duplicated.

Accuracy depends on timing here, so it is only reported. crates/lab/tests/fault_accuracy.rs bounds
it in the simulator, over fixed seeds.
"""

import itertools
import json
import random
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from http.client import HTTPException
from typing import NamedTuple

import numpy as np
import onnxruntime
import pytest

from harness.brokers import Mosquitto, start_nats_cluster
from harness.delivery import assert_delivered_once, install_outbox_audit, wait_for_delivery
from harness.fleet import LEAD_SECONDS
from harness.paths import HAR_TABLE
from harness.proxy import Proxy
from harness.recording import Recording
from harness.site import APPLICATION, COORDINATOR
from harness.storage import export_rows
from harness.tables import read_table, write_table
from harness.timing import wait_until

pytestmark = [pytest.mark.cpu_bound, pytest.mark.timeout(1200)]

SPEED = 120
LABEL_DELAY_ROUNDS = 100
RESUBSCRIBE_AFTER_ROUNDS = 1000
# A recall can wait for two frames of 60 s each.
RECALL_SECONDS = 180
TRAINING_TIMEOUT = 300


class Fault(NamedTuple):
    stream_fraction: float
    inject: Callable[[], object]


@cache
def read_har_split(split):
    return [row for row in read_table(HAR_TABLE) if row["split"] == split]


@pytest.fixture
def create_har_fleet(sandbox, create_fleet):
    def create(settings="", speed=SPEED):
        init_table = write_table(sandbox.directory / "init.csv", read_har_split("init"))
        return create_fleet(
            settings + 'rounds = { max_delay = "60s", heartbeat = 200 }',
            recording=Recording(read_har_split("stream"), is_timestamped=True),
            period=1,
            speed=speed,
            init_arguments=["--data", init_table],
        )

    return create


class LabelSender:
    """Resends each label until it is acknowledged. Odd ids go by MQTT, and even ones by HTTP."""

    def __init__(self, fleet, port, ca_file):
        credentials = (APPLICATION, fleet.read_token())
        self.client, self.acks = fleet.sandbox.connect_mqtt(
            port, "home/labels/stored", credentials=credentials, ca_file=ca_file
        )
        self.client.reconnect_delay_set(1, 1)
        self.fleet = fleet
        # By id, which is the label's end round.
        self.pending = {}

    def send_due_labels(self):
        while self.acks:
            self.pending.pop(json.loads(self.acks.pop().payload)["id"], None)
        due_round = self.fleet.get_round() - LABEL_DELAY_ROUNDS
        due = [label for end_round, label in self.pending.items() if end_round <= due_round]
        if due and due[0]["id"] < due_round - RESUBSCRIBE_AFTER_ROUNDS:
            # A recovering cluster may have refused the subscription.
            self.client.subscribe("home/labels/stored")
        if mqtt_labels := [label for label in due if label["id"] % 2]:
            self.client.publish("home/labels", json.dumps(mqtt_labels))
        if http_labels := [label for label in due if not label["id"] % 2]:
            with suppress(OSError, HTTPException):
                if self.fleet.send_request("/labels", http_labels).status == 200:
                    for label in http_labels:
                        del self.pending[label["id"]]


def wait_for_training(fleet):
    """Training has the lowest priority, so on a loaded machine it can be many batches behind."""

    def is_caught_up():
        return fleet.request_json("/status")["training_backlog"] == 0

    wait_until(is_caught_up, "an empty training backlog", TRAINING_TIMEOUT)
    fleet.sleep_until(fleet.get_time() + RECALL_SECONDS)
    wait_until(is_caught_up, "training on the last recalls", TRAINING_TIMEOUT)


def compute_test_accuracy(model_directory):
    manifest, rows = (
        json.loads((model_directory / "model.json").read_text()),
        read_har_split("test"),
    )
    columns = [
        f"{device['name']}.{feature}"
        for device in manifest["devices"]
        for feature in device["features"]
    ]
    inputs = np.array([[row[column] for column in columns] for row in rows], np.float32)
    session = onnxruntime.InferenceSession(model_directory / "model.onnx")
    [probabilities] = session.run(None, {"input": inputs})
    predicted = np.array(manifest["task"]["classes"])[probabilities.argmax(1)]
    return np.mean(predicted == [row["label"] for row in rows])


def run_replay(fleet, label_sender, faults):
    """Plays the stream, asserts that every slice and label is stored once, and summarises it."""
    install_outbox_audit(fleet)
    fleet.wait_for_weights()
    fleet.first_round = fleet.get_round() + LEAD_SECONDS
    rounds = range(fleet.first_round, fleet.first_round + len(fleet.recording.rows))
    label_sender.pending = {label["id"]: label for label in fleet.build_labels(rounds)}
    fleet.sandbox.run_periodically(label_sender.send_due_labels, interval=0.3)
    for fault in faults:
        fleet.sleep_until(rounds.start + fault.stream_fraction * len(rounds))
        fault.inject()
    fleet.sleep_until(rounds.stop)
    wait_until(lambda: not label_sender.pending, "every label to be acknowledged")
    wait_for_delivery(fleet)
    wait_for_training(fleet)

    slice_count = assert_delivered_once(fleet)
    labels = {number: row["label"] for number, row in export_rows(fleet).items() if row["label"]}
    assert labels == {number: fleet.get_true_class(number) for number in rounds}
    assert fleet.get_status()["labelled_rounds"] == len(rounds)
    accuracy = compute_test_accuracy(fleet.export_data() / "model")
    return f"{slice_count:,} slices and {len(rounds):,} labels stored once; accuracy {accuracy:.1%}"


def test_replay_with_random_kills(create_har_fleet, is_quick, record_measurement):
    fleet = create_har_fleet().start()
    ca_file = fleet.get_member_directory(APPLICATION) / "ca.pem"
    label_sender = LabelSender(fleet, fleet.mqtt_port, ca_file)

    def kill_and_restart(name):
        assert fleet.get_process(name).poll() is None, f"{name} exited before the kill"
        fleet.restart_daemon(name)

    rng, kill_count = random.Random(0), 20 if is_quick else 200
    agent_kills = itertools.islice(itertools.cycle(fleet.agents), kill_count * 3 // 4)
    kill_targets = [COORDINATOR] * (kill_count // 4) + list(agent_kills)
    faults = [Fault(rng.random(), partial(kill_and_restart, name)) for name in kill_targets]
    faults.sort(key=lambda fault: fault.stream_fraction)
    record_measurement(f"{kill_count} kills; {run_replay(fleet, label_sender, faults)}")


def test_replay_with_mosquitto_restart(sandbox, create_har_fleet, record_measurement):
    broker = Mosquitto(sandbox)
    fleet = create_har_fleet(broker.format_coordinator_settings())
    broker.start_for_site(fleet)
    label_sender = LabelSender(fleet.start(), broker.port, broker.ca_file)
    record_measurement(run_replay(fleet, label_sender, [Fault(0.5, broker.restart_process)]))


@pytest.mark.slow
def test_replay_with_nats_node_failure(sandbox, create_har_fleet, record_measurement):
    nodes = start_nats_cluster(sandbox)
    # The proxy connects every client to the first node, until that node is killed.
    proxy, first_node = Proxy(sandbox, list(nodes)), next(iter(nodes.values()))
    # Half speed, because the cluster stores each message three times and recovers in 20 s.
    settings = f'mqtt.broker.url = "mqtt://127.0.0.1:{proxy.port}"\n'
    fleet = create_har_fleet(settings, speed=SPEED // 2).start()
    label_sender = LabelSender(fleet, proxy.port, ca_file=None)
    record_measurement(run_replay(fleet, label_sender, [Fault(0.5, first_node.kill)]))
