"""A site whose agents read a recording, and whose daemons can be killed and restarted."""

import itertools
import subprocess
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, Self

from .processes import Process
from .recording import Recording, generate_recording
from .sandbox import Sandbox
from .site import COORDINATOR, Site
from .timing import wait_until

Label = dict[str, Any]

PASSIVE_POLICY = 'sampling.policy = "passive"\n'
FAST_PERIOD = 0.05
# Timestamped readings are written this early, so that few arrive late on a loaded machine.
LEAD_SECONDS = 45
STOP_TIMEOUT = 30


def build_fast_settings(heartbeat_rounds: int = 60, first_steps: int = 200) -> str:
    """Returns settings that train a first model within seconds, with rounds of `FAST_PERIOD`."""
    return f"""
rounds.period = "50ms"
rounds.max_delay = "1s"
rounds.heartbeat = {heartbeat_rounds}
rounds.batch = 20
rounds.first_labels = 30
training.first_steps = {first_steps}
"""


FAST_SETTINGS = build_fast_settings()


@dataclass
class Agent:
    """An agent process that reads the columns of `device` in `recording` from standard input."""

    process: Process
    device: str
    recording: Recording
    next_row: int = 0


class Fleet(Site):
    """Enrolls every device of `recording`. `period` must equal `rounds.period` in `settings`."""

    coordinator: Process

    def __init__(
        self,
        sandbox: Sandbox,
        settings: str = "",
        *,
        recording: Recording | None = None,
        period: float = FAST_PERIOD,
        write_interval: float = 0.01,
        **site_options: Any,
    ) -> None:
        super().__init__(sandbox, settings, **site_options)
        self.recording, self.period = recording or generate_recording(), period
        # The round of row 0. A timestamped recording does not play until this is set.
        self.first_round = 0
        self.agents: dict[str, Agent] = {}
        # By daemon name. Changes apply from the daemon's next start.
        self.environments: dict[str, dict[str, str]] = {}
        self.command_prefixes: dict[str, list[str]] = {}
        for name in self.recording.device_columns:
            self.enroll_device(name, self.recording.build_source(name))
        sandbox.run_periodically(self.write_readings, write_interval)

    def start(self) -> Self:
        """Starts the coordinator and every agent, and waits until all are present."""
        self.start_coordinator()
        self.start_agents()
        self.wait_for_devices(len(self.agents))
        return self

    def start_agents(self) -> None:
        for name in self.recording.device_columns:
            self.start_agent(name)

    def build_command(self, name: str) -> list[object]:
        return [*self.command_prefixes.get(name, []), *super().build_command(name)]

    def spawn_daemon(self, name: str, **options: Any) -> Process:
        # The daemon inherits Python's ignored SIGXFSZ, so RLIMIT_FSIZE acts like a full disk.
        defaults = {"restore_signals": False, "env": self.environments.get(name)}
        process = super().spawn_daemon(name, stdin=subprocess.PIPE, bufsize=0, **defaults | options)
        if name == COORDINATOR:
            self.coordinator = process
        return process

    def start_agent(self, name: str) -> None:
        self.agents[name] = Agent(self.spawn_daemon(name), name, self.recording)

    def get_process(self, name: str) -> Process:
        return self.coordinator if name == COORDINATOR else self.agents[name].process

    def kill_daemon(self, name: str) -> None:
        self.get_process(name).kill()
        self.get_process(name).wait()

    def stop_daemon(self, name: str) -> None:
        self.get_process(name).terminate()
        self.get_process(name).wait(STOP_TIMEOUT)

    def restart_daemon(self, name: str) -> None:
        """Sends SIGKILL and starts the daemon again, without waiting until it is ready."""
        self.kill_daemon(name)
        if name == COORDINATOR:
            self.spawn_daemon(name)
        else:
            self.start_agent(name)

    def get_round(self) -> int:
        return int(self.get_time() / self.period)

    def write_readings(self) -> None:
        """Writes the rows that are due to each agent's standard input."""
        current_row = self.get_round() - self.first_round
        for agent in list(self.agents.values()):
            recording, end_row = agent.recording, current_row + 1
            if recording.is_timestamped:
                end_row = min(current_row + int(LEAD_SECONDS / self.period), len(recording.rows))
            rows = range(max(agent.next_row, current_row), end_row)
            if not rows:
                continue
            agent.next_row = rows.stop
            lines = "".join(
                recording.format_line(agent.device, row, self.get_row_time(row)) for row in rows
            )
            assert agent.process.stdin
            with suppress(BrokenPipeError):
                agent.process.stdin.write(lines.encode())

    def get_row_time(self, row_index: int) -> float:
        """Returns the midpoint of the row's round, in Unix seconds."""
        return (self.first_round + row_index + 0.5) * self.period

    def get_true_class(self, round_number: int) -> str:
        return self.recording.get_row(round_number - self.first_round)["label"]

    def is_correct(self, prediction: Any) -> bool:
        return bool(prediction["class"] == self.get_true_class(prediction["round"]))

    def build_labels(self, rounds: Iterable[int]) -> list[Label]:
        """Returns one label per run of a class. Its `id` is the first round after the run."""

        def format_time(round_number: int) -> str:
            return datetime.fromtimestamp(round_number * self.period, UTC).isoformat()

        labels = []
        for class_name, run in itertools.groupby(rounds, self.get_true_class):
            span = list(run)
            start, end = span[0], span[-1] + 1
            labels.append(
                {"id": end, "label": class_name, "from": format_time(start), "to": format_time(end)}
            )
        return labels

    def train_model(self, label_seconds: float = 120) -> Self:
        """Labels the next `label_seconds` of real time, and waits for a prediction."""
        start = self.get_round()
        round_count = int(label_seconds * self.speed / self.period)
        self.request_json("/labels", self.build_labels(range(start, start + round_count)))
        self.wait_for_prediction()
        return self

    def wait_for_prediction(
        self, predicate: Callable[[Any], object] = bool, description: str = "a prediction"
    ) -> Any:
        """Returns a prediction that satisfies `predicate`, of a round that has not yet begun."""
        current_round = self.get_round()

        def find_prediction() -> Any:
            for prediction in self.request_json("/predictions?count=20"):
                if prediction["round"] > current_round and predicate(prediction):
                    return prediction
            return None

        return wait_until(find_prediction, description)

    def collect_predictions(self, round_count: int) -> list[Any]:
        """Waits for `round_count` more rounds, and returns that many of the newest predictions."""
        last_round = self.get_round() + round_count
        self.wait_for_prediction(lambda prediction: prediction["round"] >= last_round)
        return list(self.request_json(f"/predictions?count={round_count}"))

    def get_devices(self) -> dict[str, Any]:
        return {device["name"]: device for device in self.request_json("/status")["devices"]}

    def wait_for_weights(self, newer_than: int = 0, timeout: float = 60) -> int:
        """Waits until every device's version exceeds `newer_than`, and returns the minimum."""

        def get_min_version() -> int | None:
            devices = self.get_devices().values()
            version: int = min(device["model_version"] or 0 for device in devices)
            return version if version > newer_than else None

        return wait_until(get_min_version, f"weights newer than version {newer_than}", timeout)

    def count_connections(self, name: str) -> int:
        """Counts the MQTT connections that the daemon `name` has logged."""
        return len(self.sandbox.read_events(name, "mqtt_connected"))
