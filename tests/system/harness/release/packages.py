"""The outputs of scripts/package. A target is `ARCH` or `ARCH/PROGRAM`, as in that script."""

import platform
from functools import cache
from pathlib import Path

from ..paths import BINARY_DIRECTORY, REPOSITORY, TARGET_DIRECTORY
from ..processes import run_command

NATIVE_TARGET = platform.machine()


@cache
def build_packages(target: str) -> list[Path]:
    # .ci/run may still be building the same packages in the background, under this lock.
    lock_file = TARGET_DIRECTORY / f"{target.partition('/')[0]}.lock"
    command = ["flock", lock_file, "nice", REPOSITORY / "scripts/package", target]
    output = run_command(*command, env={"RETICENT_BIN": BINARY_DIRECTORY})
    return list(map(Path, output.splitlines()))


def find_packages(target: str, suffix: str) -> list[Path]:
    return [path for path in build_packages(target) if path.name.endswith(suffix)]


def extract_debs(target: str, output_directory: Path) -> Path:
    """Extracts the .deb files of `target`, and returns the directory of their binaries."""
    for deb in find_packages(target, ".deb"):
        run_command("dpkg-deb", "--extract", deb, output_directory)
    return output_directory / "usr/bin"
