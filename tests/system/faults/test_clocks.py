"""System clocks that are skewed or stepped while the daemons run."""

import itertools
import json
import statistics
import time

import pytest

from harness.faketime import DAY, HOUR, FakeClock, install_fake_clock
from harness.fleet import FAST_SETTINGS, PASSIVE_POLICY
from harness.paths import COORDINATOR_BINARY
from harness.recording import SYNTHETIC_ROW_COUNT, generate_recording
from harness.site import COORDINATOR
from harness.storage import EXPORT_INTERVAL, export_slices
from harness.tables import parse_timestamp, read_table
from harness.timing import wait_until

MIN_SAMPLE_COUNT = 40
MAX_ROUND_ERROR = 5


def measure_round_error(fleet, name, after_round=0):
    """Returns the median distance between a slice's stored round and the round of its reading."""

    def get_errors():
        half = SYNTHETIC_ROW_COUNT // 2
        errors = [
            abs((round_number - row_index + half) % SYNTHETIC_ROW_COUNT - half)
            for round_number, (row_index, *_) in export_slices(fleet)[name].items()
            if round_number > after_round
        ]
        return errors if len(errors) >= MIN_SAMPLE_COUNT else None

    return statistics.median(wait_until(get_errors, f"slices of {name}", interval=EXPORT_INTERVAL))


def test_agent_clock_skew(create_fleet):
    # No offset is a multiple of the recording's length, which would hide a wrong round.
    offsets = {"a": 1, "b": -HOUR - 7, "c": HOUR - int(time.time())}
    fleet = create_fleet(FAST_SETTINGS + PASSIVE_POLICY)
    for name, offset in offsets.items():
        install_fake_clock(fleet, name, offset)
    fleet.start()
    for name, offset in offsets.items():
        assert measure_round_error(fleet, name) <= MAX_ROUND_ERROR, name
        assert fleet.get_devices()[name]["clock_skew"] == pytest.approx(offset, abs=0.5), name


def test_agent_clock_steps(create_fleet):
    fleet = create_fleet(FAST_SETTINGS + PASSIVE_POLICY, recording=generate_recording("a"))
    clock = install_fake_clock(fleet, "a")
    fleet.start()
    for offset in (0, -607, DAY + 7):
        clock.set_offset(offset)
        assert measure_round_error(fleet, "a", fleet.get_round()) <= MAX_ROUND_ERROR, offset
    rounds = list(export_slices(fleet)["a"])
    assert rounds[-1] <= fleet.get_round()
    assert len(rounds) >= 0.9 * (rounds[-1] - rounds[0])


def test_coordinator_clock_steps(sandbox, create_fleet):
    fleet = create_fleet(FAST_SETTINGS + PASSIVE_POLICY)
    clock = install_fake_clock(fleet, COORDINATOR)
    fleet.start().train_model(label_seconds=3)
    _, messages = fleet.connect_application("home/predictions")
    first_round = fleet.get_round()

    def step_clock(offset):
        clock.set_offset(offset)
        expected_count = len(messages) + 60
        wait_until(lambda: len(messages) >= expected_count, "60 more predictions")

    step_clock(-600)
    step_clock(DAY)
    rounds = [json.loads(message.payload)["round"] for message in list(messages)]
    elapsed_rounds = fleet.get_round() - first_round
    stored = read_table(fleet.export_data() / "predictions.csv")
    assert all(earlier < later for earlier, later in itertools.pairwise(rounds))
    assert rounds[-1] - rounds[0] >= DAY / fleet.period
    # The skipped rounds get no predictions.
    assert sum(int(row["round"]) > first_round for row in stored) <= elapsed_rounds + 40
    assert len(sandbox.read_events(COORDINATOR, "clock_stepped")) == 2


def test_play_resumes_after_suspend(sandbox):
    """To `coordinator play`, a suspend advances the system clock but not the monotonic clock."""
    clock = FakeClock(sandbox, "play")
    site, boards = sandbox.directory / "site", sandbox.directory / "boards"
    readings = boards / "flow/readings.csv"
    sandbox.start_process("play", COORDINATOR_BINARY, "play", site, boards, env=clock.environment)

    def read_timestamps():
        lines = readings.read_text().split("\n")[:-1] if readings.exists() else []
        return [parse_timestamp(line.split(",")[0]) for line in lines]

    initial_count = len(wait_until(read_timestamps, "the first readings"))
    clock.set_offset(DAY)
    wait_until(lambda: read_timestamps()[-1] > time.time() + DAY, "the new time", timeout=10)
    assert len(read_timestamps()) < initial_count + 100
