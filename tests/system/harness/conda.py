"""Programs that Debian does not package, from conda-forge."""

import shutil
from pathlib import Path

import pytest

from .paths import TARGET_DIRECTORY
from .processes import run_command


def install_conda_environment(name: str, *packages: str) -> Path:
    """Returns the prefix of an environment with `packages`, which is kept for later runs."""
    prefix, specification = TARGET_DIRECTORY / "conda" / name, " ".join(packages)
    marker = prefix / "packages.txt"
    if not marker.exists() or marker.read_text() != specification:
        if not shutil.which("micromamba"):
            pytest.skip(f"needs micromamba to install {specification}")
        shutil.rmtree(prefix, ignore_errors=True)
        options = ["--quiet", "--yes", "--prefix", prefix, "--channel", "conda-forge"]
        run_command("micromamba", "create", *options, *packages)
        marker.write_text(specification)
    return prefix
