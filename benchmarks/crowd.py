"""Runs a coordinator under the simulated devices of the example `crowd`, and measures both."""

import json
import os
import random
import resource
import subprocess
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import quantiles
from typing import Any

from harness.processes import (
    get_cpu_seconds,
    get_resident_megabytes,
    get_written_bytes,
    run_command,
    run_coordinator,
)
from harness.site import APPLICATION, Site
from harness.tables import write_table

FEATURE_COUNT, CLASS_COUNT = 16, 6
START_TIMEOUT = 600

# The mean of each device's features in each class.
Centres = dict[str, list[list[float]]]


@dataclass
class LoadResult:
    predictions: list[dict[str, Any]]
    uplink_count: int
    start_seconds: float
    cpu_cores: float
    written_bytes_per_second: float
    peak_megabytes: float


def generate_centres(device_count: int) -> Centres:
    """The centres and the noise both have unit variance."""
    rng = random.Random(0)
    return {
        f"d{index}": [[rng.gauss() for _ in range(FEATURE_COUNT)] for _ in range(CLASS_COUNT)]
        for index in range(device_count)
    }


def build_load_generator() -> Path:
    if "RETICENT_BIN" in os.environ:
        return Path(os.environ["RETICENT_BIN"]) / "examples/crowd"
    command = "cargo build --quiet --release --locked --workspace --example crowd"
    messages = map(json.loads, run_command(*command.split(), "--message-format=json").splitlines())
    return next(Path(message["executable"]) for message in messages if message.get("executable"))


def format_latencies(seconds: Sequence[float]) -> str:
    percentiles = quantiles(seconds, n=100, method="inclusive")
    median, p99, maximum = 1e3 * percentiles[49], 1e3 * percentiles[98], 1e3 * max(seconds)
    return f"median {median:.0f} ms, p99 {p99:.0f} ms, maximum {maximum:.0f} ms"


def enroll_members(site: Site, fleets: list[str], centres: Centres) -> Path:
    """Enrolls every device, and the application in all fleets. Returns the boards' directory."""
    boards = site.sandbox.directory / "boards"
    rows = [{"fleet": fleet, "name": name} for fleet in fleets for name in centres]
    table = write_table(boards.with_suffix(".csv"), rows)
    run_coordinator("enroll", site.directory, "--file", table, "--out", boards)
    run_coordinator("revoke", site.directory, APPLICATION)
    run_coordinator("enroll", site.directory, APPLICATION, "--application", "--all-fleets")
    return boards


def run_load(
    site: Site, fleets: list[str], centres: Centres, seconds: int, **workload: int
) -> LoadResult:
    """`workload` has `period_milliseconds` and `label_interval`. The coordinator keeps running."""
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    load_generator = build_load_generator()
    description = workload | {
        "broker": f"mqtts://127.0.0.1:{site.mqtt_port}",
        "boards": str(enroll_members(site, fleets, centres)),
        "application": str(site.get_member_directory(APPLICATION)),
        "fleets": fleets,
        "centres": centres,
        "seconds": seconds,
    }
    start_time = time.monotonic()
    coordinator = site.start_coordinator()
    with subprocess.Popen(load_generator, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdin
        assert process.stdout
        timer = threading.Timer(START_TIMEOUT + seconds, process.kill)
        timer.daemon = True
        timer.start()
        with process.stdin:
            process.stdin.write(json.dumps(description).encode())
        assert process.stdout.readline(), "some devices received no weights"
        start_seconds = time.monotonic() - start_time
        initial_cpu, initial_bytes = get_cpu_seconds(coordinator), get_written_bytes(coordinator)
        time.sleep(seconds)
        cpu_seconds = get_cpu_seconds(coordinator) - initial_cpu
        written_bytes = get_written_bytes(coordinator) - initial_bytes
        measurements = json.load(process.stdout)
    return LoadResult(
        start_seconds=start_seconds,
        cpu_cores=cpu_seconds / seconds,
        written_bytes_per_second=written_bytes / seconds,
        peak_megabytes=get_resident_megabytes(coordinator, peak=True),
        **measurements,
    )
