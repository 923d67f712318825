"""The agent's sources."""

import subprocess
import time
from collections.abc import Iterator
from typing import IO

from harness.inputs import SourceInputs
from harness.paths import AGENT_BINARY
from harness.processes import Process, get_cpu_seconds
from harness.sandbox import Sandbox
from harness.site import Site

from .measurement import Measurement, measure_command, measure_daemon
from .replays import VIBRATION_FEATURES

FEATURES = {"fields": ["x", "y", "z"], "features": ["mean", "sd", "band:1-9"]}
JSON_LINE = b'{"x":%d.5,"y":-0.11,"z":9.79}\n'
# By description: a line, and the settings of the source that reads it.
LINE_FORMATS: dict[str, tuple[bytes, dict[str, object]]] = {
    "`name:value` lines, with `match` and `missing`": (
        b"id:11,x:%d.5,y:-127,z:9.79\n",
        {"match.id": 11, "missing": [-127]},
    ),
    "Python dicts": (b"{'x': %d.5, 'y': nan, 'z': 9.79}\n", {}),
    "readings, with vibration features": (
        b"%d.5,-0.11,9.79\n",
        {"features": VIBRATION_FEATURES.split(","), "rate": 20_000},
    ),
}


def measure_readings(
    description: str, agent: Process, writer: IO[bytes], line: bytes, scale: int
) -> Measurement:
    """Writes `line` 10,000 times `scale`, at 20,000 lines a second."""
    batch = b"".join(line % (index % 7) for index in range(1_000))
    baseline_seconds = get_cpu_seconds(agent)
    for _ in range(10 * scale):
        writer.write(batch)
        writer.flush()
        time.sleep(0.05)
    time.sleep(1.5)
    return measure_daemon(description, agent, baseline_seconds)


def benchmark_sources(sandbox: Sandbox, scale: int) -> Iterator[Measurement]:
    inputs, site = SourceInputs(sandbox, "sensor", max_queued_messages=1_000_000), Site(sandbox)
    inputs.settings["mqtt"]["availability_topic"] = "sensor-status"
    for kind, settings in inputs.settings.items():
        site.enroll_device(kind, FEATURES | settings)
    site.start_coordinator()
    agents = {kind: site.spawn_daemon(kind, stdin=subprocess.PIPE) for kind in inputs.settings}
    site.wait_for_devices(len(agents))
    time.sleep(1)
    publish = ["mosquitto_pub", "-p", inputs.mqtt_port, "-t", "sensor", "-l"]
    publisher = sandbox.start_process("publisher", *publish, stdin=subprocess.PIPE)
    pipes = {"stdin": agents["stdin"].stdin, "mqtt": publisher.stdin}
    for kind, agent in agents.items():
        description = f"the source `{kind}`, 10,000 JSON readings"
        writer = pipes.get(kind) or inputs.open_writer(kind)
        yield measure_readings(description, agent, writer, JSON_LINE, scale)

    for index, (description, (line, settings)) in enumerate(LINE_FORMATS.items()):
        site.enroll_device(f"format-{index}", FEATURES | {"stdin": True} | settings)
        agent = site.spawn_daemon(f"format-{index}", stdin=subprocess.PIPE)
        site.wait_for_devices(len(agents) + index + 1)
        assert agent.stdin
        yield measure_readings(f"10,000 {description}", agent, agent.stdin, line, scale)

    fields = [f"f{index}" for index in range(50 * scale)]
    command = f"while :; do seq -s, {len(fields)}; sleep 0.1; done"
    site.enroll_device("checked", {"command": command, "fields": fields})
    check = ["check", site.get_member_directory("checked"), "--rounds", 2]
    yield measure_command("`device-agent check`, 50 fields", AGENT_BINARY, *check)
