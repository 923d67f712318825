"""Per-process system clocks, through libfaketime."""

import os
from pathlib import Path

from .fleet import Fleet
from .sandbox import Sandbox

HOUR = 3600
DAY = 24 * HOUR


class FakeClock:
    """Offsets the system clock of processes that are started with `environment`.

    With `shifts_monotonic`, the offset applies to the monotonic clocks too, so that raising it
    simulates elapsed time instead of a clock step.
    """

    def __init__(
        self, sandbox: Sandbox, name: str, offset_seconds: int = 0, shifts_monotonic: bool = False
    ) -> None:
        library = next(Path("/usr/lib").glob("*/faketime/libfaketimeMT.so.1"), None)
        assert library, "libfaketime is not installed"
        self.offset_path = sandbox.directory / f"{name}.offset"
        self.environment = os.environ | {
            "LD_PRELOAD": str(library),
            "FAKETIME_TIMESTAMP_FILE": str(self.offset_path),
            "FAKETIME_NO_CACHE": "1",
            "FAKETIME_DONT_FAKE_MONOTONIC": "0" if shifts_monotonic else "1",
        }
        self.set_offset(offset_seconds)

    def set_offset(self, offset_seconds: int) -> None:
        temporary_path = self.offset_path.with_suffix(".tmp")
        temporary_path.write_text(f"{offset_seconds:+}\n")
        temporary_path.replace(self.offset_path)


def install_fake_clock(
    fleet: Fleet, name: str, offset_seconds: int = 0, shifts_monotonic: bool = False
) -> FakeClock:
    """Gives the daemon `name` a `FakeClock`, from its next start."""
    clock = FakeClock(fleet.sandbox, name, offset_seconds, shifts_monotonic)
    fleet.environments[name] = clock.environment
    return clock
