"""Running commands, and reading the resource usage of processes."""

import json
import os
import shutil
import subprocess
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .paths import COORDINATOR_BINARY

Process = subprocess.Popen[bytes]

MAX_REPORTED_CHARACTERS = 3000


def try_command(
    *command: object, env: Mapping[str, object] | None = None, **options: Any
) -> subprocess.CompletedProcess[str]:
    """Runs `command` with `env` added to the environment, and captures its output."""
    environment = os.environ | {name: str(value) for name, value in (env or {}).items()}
    arguments = list(map(str, command))
    return subprocess.run(arguments, env=environment, capture_output=True, text=True, **options)


def run_command(*command: object, **options: Any) -> str:
    """Runs `command`, asserts that it exits with 0, and returns its standard output."""
    result = try_command(*command, **options)
    output = result.stdout[-MAX_REPORTED_CHARACTERS:] + result.stderr[-MAX_REPORTED_CHARACTERS:]
    assert result.returncode == 0, f"{result.args} exited with {result.returncode}: {output}"
    return result.stdout


def run_coordinator(*arguments: object) -> str:
    return run_command(COORDINATOR_BINARY, *arguments)


def run_simulation(*arguments: object) -> Any:
    """Returns the report of `coordinator simulate`."""
    return json.loads(run_coordinator("simulate", "--json", *arguments))


def find_daemon(name: str) -> str:
    """Finds a server's executable. Debian's are in /usr/sbin, which is not on a user's PATH."""
    return shutil.which(name) or f"/usr/sbin/{name}"


def get_resident_megabytes(process: Process, peak: bool = False) -> float:
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(status.split("VmHWM:" if peak else "VmRSS:")[1].split()[0]) * 1024 / 1e6


def get_written_bytes(process: Process) -> int:
    """Returns the bytes that `process` has caused to be written to disks, in whole pages."""
    counters = Path(f"/proc/{process.pid}/io").read_text()
    return int(counters.split("\nwrite_bytes:")[1].split()[0])


def get_cpu_seconds(process: Process) -> float:
    # The id that clock_getcpuclockid returns on Linux. This clock includes exited threads.
    return time.clock_gettime(~process.pid << 3 | 2)
