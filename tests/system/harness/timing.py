"""Polling and elapsed time."""

import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


def wait_until(
    predicate: Callable[[], T | None], description: str, timeout: float = 60, interval: float = 0.05
) -> T:
    """Calls `predicate` every `interval` seconds, and returns its first truthy result."""
    deadline = time.monotonic() + timeout
    while not (result := predicate()):
        if time.monotonic() >= deadline:
            raise TimeoutError(f"timed out after {timeout} s waiting for {description}")
        time.sleep(interval)
    return result


class Stopwatch:
    def __init__(self) -> None:
        self.start_time = time.monotonic()

    @property
    def elapsed_seconds(self) -> float:
        return time.monotonic() - self.start_time

    def __str__(self) -> str:
        return f"{self.elapsed_seconds:.1f} s"
