"""A three-board site that has only ever been labelled `normal`, and faults to inject into it."""

import csv
import json
import random
import subprocess
from contextlib import suppress

from .json_source import LEAD_SECONDS, write_lines
from .sandbox import Sandbox
from .site import Site
from .timing import wait_until

# Some feature names are markup in Slack, ntfy, InfluxDB and spreadsheets.
BOARDS = {
    "bearing": ["rms", "peak", "<!channel> {{.fleet}}, a=b"],
    "motor": ["current", "speed", "temperature"],
    "flow": ["rate", "pressure", "temperature"],
}
TRAINING_ROWS = 600


class MachineSite(Site):
    """A round lasts one second of the site's clock. Each feature is 1, with 5% of noise."""

    def __init__(self, sandbox: Sandbox, settings: str = "", *, speed: float = 10) -> None:
        self.random = random.Random(0)
        table = sandbox.directory / "normal.csv"
        columns = [f"{board}.{name}" for board, features in BOARDS.items() for name in features]
        rows = [["normal", *(self.draw_value() for _ in columns)] for _ in range(TRAINING_ROWS)]
        with table.open("w", newline="") as file:
            csv.writer(file).writerows([["label", *columns], *rows])
        super().__init__(sandbox, settings, speed=speed, init_arguments=["--data", table])
        # The rounds in which a board's feature is ten times its usual value.
        self.faults: dict[tuple[str, str], range] = {}
        for board, features in BOARDS.items():
            source = {"stdin": True, "fields": features, "time": "timestamp", "trust_time": True}
            self.enroll_device(board, source)

    def draw_value(self) -> float:
        return self.random.gauss(1, 0.05)

    def start(self) -> None:
        """Starts the daemons, and waits until every board has weights and supplies evidence."""
        self.coordinator = self.start_coordinator()
        self.agents = {board: self.spawn_daemon(board, stdin=subprocess.PIPE) for board in BOARDS}
        self.next_round = int(self.get_time())
        self.sandbox.run_periodically(self.write_readings, interval=0.02)

        def is_predicting() -> bool:
            status = self.request_json("/status")
            has_weights = all(device["model_version"] for device in status["devices"])
            prediction = status["prediction"]
            return has_weights and prediction and "nothing" not in prediction["devices"].values()

        wait_until(is_predicting, "a prediction from every board")

    def write_readings(self) -> None:
        while self.next_round <= self.get_time() + LEAD_SECONDS:
            for board, features in BOARDS.items():
                reading: dict[str, float] = {"timestamp": self.next_round * 1000 + 500}
                for feature in features:
                    is_faulty = self.next_round in self.faults.get((board, feature), ())
                    reading[feature] = self.draw_value() * (10 if is_faulty else 1)
                stdin = self.agents[board].stdin
                assert stdin
                with suppress(BrokenPipeError):
                    write_lines(stdin, [json.dumps(reading)])
            self.next_round += 1

    def schedule_fault(self, board: str, feature: str, round_count: int) -> range:
        """Returns the rounds of the fault, which start after the readings already written."""
        start = self.next_round + 5
        self.faults[board, feature] = range(start, start + round_count)
        return self.faults[board, feature]
