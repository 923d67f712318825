"""A simulated pump with three boards, whose only label is `normal`."""

import math
import random
import subprocess
from functools import partial

from .processes import Process
from .sandbox import Sandbox
from .site import Site
from .timing import wait_until

# Rounds per second of real time. A round is one second on the site's clock.
SPEED = 20
TRAINING_ROUNDS = 500
FAULT_FACTOR = 10
# The mean and the standard deviation of each field.
FIELDS = {
    "bearing": {"rms": (1.0, 0.06), "temperature": (52, 0.3)},
    "motor": {"current": (11.5, 0.2), "speed": (1480, 3)},
    "outlet": {"pressure": (4.2, 0.05), "flow": (38, 0.6)},
}


class PumpSite(Site):
    """Runs the coordinator and the agents. While `is_faulty`, `bearing.rms` is ten times higher."""

    def __init__(self, sandbox: Sandbox, settings: str = "") -> None:
        super().__init__(sandbox, f'fleet = "simulated-pump"\n{settings}', speed=SPEED)
        self.is_faulty = False
        self.rng = random.Random(0)
        self.coordinator = self.start_coordinator()
        for name, fields in FIELDS.items():
            self.enroll_device(name, {"stdin": True, "fields": list(fields), "max_age": "1m"})
            agent = self.spawn_daemon(name, stdin=subprocess.PIPE, bufsize=0)
            sandbox.run_periodically(partial(self.write_reading, name, agent), 0.5 / SPEED)
        self.wait_for_devices(len(FIELDS))

    def write_reading(self, name: str, agent: Process) -> None:
        load = math.sin(self.get_time() / 25)
        values = [self.rng.gauss(mean + load * sd, sd / 2) for mean, sd in FIELDS[name].values()]
        if self.is_faulty and name == "bearing":
            values[0] *= FAULT_FACTOR
        assert agent.stdin
        agent.stdin.write(f"{','.join(f'{value:.3f}' for value in values)}\n".encode())

    def run_rounds(self, round_count: int) -> range:
        """Waits for `round_count` rounds, and returns their numbers."""
        start = math.ceil(self.get_time())
        self.sleep_until(start + round_count)
        return range(start, start + round_count)

    def train_normal(self) -> None:
        """Labels the next rounds as `normal`, and waits for the first prediction."""
        rounds = self.run_rounds(TRAINING_ROUNDS + SPEED)
        self.request_json("/labels", {"label": "normal", "from": rounds.start, "to": rounds.stop})
        wait_until(lambda: self.request_json("/predictions"), "the first prediction")
