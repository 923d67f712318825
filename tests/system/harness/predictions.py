"""Published predictions, and checks of their timing and of their storage."""

import json
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from paho.mqtt.client import MQTTMessage

from .fleet import Fleet
from .tables import read_table
from .timing import wait_until

# The delay of a prediction beyond `rounds.max_delay` that a loaded machine may cause.
SCHEDULING_SECONDS = 2


def group_predictions(messages: Iterable[MQTTMessage]) -> dict[str, dict[int, Any]]:
    """Returns the predictions by fleet and round. Asserts that none was published twice."""
    predictions: dict[str, dict[int, Any]] = {}
    counts: Counter[tuple[str, int]] = Counter()
    for message in list(messages):
        fleet_name, prediction = message.topic.split("/")[0], json.loads(message.payload)
        predictions.setdefault(fleet_name, {})[prediction["round"]] = prediction
        counts[fleet_name, prediction["round"]] += 1
    assert [key for key, count in counts.items() if count > 1] == []
    return predictions


def assert_exported(predictions: Mapping[int, Any], export_directory: Path) -> None:
    """Asserts that the export has each of `predictions`, with the published values."""
    rows = read_table(export_directory / "predictions.csv")
    exported = {int(row["round"]): (row["class"], float(row["confidence"])) for row in rows}
    published = {key: (item["class"], item["confidence"]) for key, item in predictions.items()}
    assert published
    assert {number: exported.get(number) for number in published} == published


@contextmanager
def assert_uninterrupted(fleet: Fleet, max_delay_seconds: float) -> Iterator[list[float]]:
    """Asserts that every round during the block is predicted once and on time, without a reconnect.

    `max_delay_seconds` is `rounds.max_delay` in real time. After the block, the yielded list has
    each prediction's latency from the end of its round, in real seconds.
    """
    _, messages = fleet.connect_application(f"{fleet.name}/predictions")
    connection_counts = list(map(fleet.count_connections, fleet.agents))
    start_time, start_monotonic = fleet.get_time(), time.monotonic()
    first_round = fleet.get_round()
    latencies: list[float] = []
    yield latencies
    rounds = range(first_round, fleet.get_round() + 1)

    def list_rounds() -> list[int]:
        return list(group_predictions(messages).get(fleet.name, {}))

    wait_until(lambda: max(list_rounds(), default=0) >= rounds[-1], f"the round {rounds[-1]}")
    assert [number for number in list_rounds() if number in rounds] == list(rounds)
    for number, message in zip(list_rounds(), messages, strict=False):
        end_monotonic = start_monotonic + ((number + 1) * fleet.period - start_time) / fleet.speed
        latencies.append(message.timestamp - end_monotonic)
    assert max(latencies) <= max_delay_seconds + SCHEDULING_SECONDS
    assert list(map(fleet.count_connections, fleet.agents)) == connection_counts
