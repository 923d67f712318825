"""The CPU time and peak memory of a command or a daemon."""

import subprocess
from collections.abc import Callable, Iterator
from typing import IO, NamedTuple

from harness.paths import COORDINATOR_BINARY
from harness.processes import Process, get_cpu_seconds, get_resident_megabytes
from harness.sandbox import Sandbox
from harness.site import Site


class Measurement(NamedTuple):
    description: str
    cpu_seconds: float
    peak_megabytes: float


# Takes a sandbox and the factor by which to scale its input.
Benchmark = Callable[[Sandbox, int], Iterator[Measurement]]


def measure_command(
    description: str, *command: object, stdin: IO[bytes] | None = None
) -> Measurement:
    arguments = ["time", "--format=%U %S %M", *map(str, command)]
    result = subprocess.run(
        arguments, stdin=stdin, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
    )
    if result.returncode != 0:
        raise RuntimeError(f"{command} exited with {result.returncode}: {result.stderr}")
    user_seconds, system_seconds, kibibytes = map(float, result.stderr.split()[-3:])
    return Measurement(description, user_seconds + system_seconds, kibibytes * 1024 / 1e6)


def measure_coordinator(description: str, *arguments: object) -> Measurement:
    return measure_command(description, COORDINATOR_BINARY, *arguments)


def measure_daemon(description: str, process: Process, baseline_seconds: float = 0) -> Measurement:
    """Returns the CPU time of `process` beyond `baseline_seconds`, and its peak memory."""
    cpu_seconds = get_cpu_seconds(process) - baseline_seconds
    return Measurement(description, cpu_seconds, get_resident_megabytes(process, peak=True))


def measure_operation(description: str, daemon: Process, *arguments: object) -> Measurement:
    """Runs `coordinator` with `arguments`, and adds the CPU time of `daemon` meanwhile."""
    baseline_seconds = get_cpu_seconds(daemon)
    client = measure_coordinator(description, *arguments)
    return add_measurements(client, measure_daemon(description, daemon, baseline_seconds))


def measure_requests(
    description: str, site: Site, daemon: Process, paths: list[str], token: str | None = None
) -> Measurement:
    """Measures `daemon` during ten requests for each of `paths`."""
    baseline_seconds = get_cpu_seconds(daemon)
    for path in paths * 10:
        if (response := site.send_request(path, token=token)).status != 200:
            raise RuntimeError(f"GET {path} returned {response.status}: {response.text}")
    return measure_daemon(description, daemon, baseline_seconds)


def add_measurements(first: Measurement, second: Measurement) -> Measurement:
    """Returns the sum of the CPU times, and the higher peak."""
    peak_megabytes = max(first.peak_megabytes, second.peak_megabytes)
    return Measurement(first.description, first.cpu_seconds + second.cpu_seconds, peak_megabytes)
