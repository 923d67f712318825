"""Labels outlive the storage limit, and large label requests do not stall the coordinator."""

import json

import pytest

from harness.faketime import DAY
from harness.recording import generate_recording
from harness.site import COORDINATOR
from harness.storage import export_rows
from harness.timing import wait_until


@pytest.mark.cpu_bound
def test_storage_limit_keeps_labels(sandbox, create_fleet):
    # The default limit is 1,024 MB. The other settings suit the fast clock.
    settings = "storage.megabytes = 2\ntraining.first_steps = 200\nrounds.heartbeat = 600"
    recording = generate_recording("ab", feature_count=32)
    fleet = create_fleet(settings, recording=recording, period=1, speed=150).start()
    rounds = range(fleet.get_round() + 20, fleet.get_round() + 320)
    wait_until(lambda: rounds.stop in export_rows(fleet), "the rounds to label", interval=0.5)
    fleet.request_json("/labels", fleet.build_labels(rounds))

    def export_labelled_rows():
        return {number: row for number, row in export_rows(fleet).items() if row["label"]}

    before = export_labelled_rows()
    assert list(before) == list(rounds)
    assert sandbox.read_events(COORDINATOR, "trimmed") == []
    wait_until(lambda: sandbox.read_events(COORDINATOR, "trimmed"), "the first trim", timeout=300)
    wait_until(lambda: fleet.get_status()["dropped"].get("old round"), "the count of the trim")
    assert export_labelled_rows() == before

    # A correction still reaches the learner.
    correction = {"label": "corrected", "rounds": {"start": rounds.start, "end": rounds.stop}}
    assert fleet.request_json("/labels", correction)["reached"] == len(rounds)
    wait_until(
        lambda: any(
            "corrected" in prediction["probabilities"]
            for prediction in fleet.request_json("/predictions")
        ),
        "the corrected class in a prediction",
    )


def build_daily_labels(end_time, day_count):
    ends = [end_time - day * DAY for day in range(day_count)]
    return [{"label": f"day-{end // DAY % 2}", "from": end - DAY, "to": end} for end in ends]


def test_label_limit_applies_to_mqtt_and_http(create_fleet):
    fleet = create_fleet(recording=generate_recording("a"), period=1).start()
    labels = build_daily_labels(int(fleet.get_time()), day_count=30)
    response = fleet.send_request("/labels", labels)
    assert 400 <= response.status < 500

    client, messages = fleet.connect_application("home/labels/stored", "home/labels/refused")
    client.publish("home/labels", json.dumps(labels), qos=1)
    assert fleet.send_request("/health").status == 200
    refusal = wait_until(lambda: messages, "the reply")[0]
    assert refusal.topic == "home/labels/refused"
    assert json.loads(refusal.payload)["error"] == json.loads(response.text)["error"]
    assert fleet.send_request("/health").status == 200
    assert fleet.get_status()["labelled_rounds"] == 0
