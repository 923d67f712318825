"""Installation from source."""

import json

import pytest

from harness.paths import REPOSITORY, TARGET_DIRECTORY
from harness.processes import run_command


@pytest.mark.slow
@pytest.mark.cpu_bound
@pytest.mark.timeout(3600)
def test_cargo_install_from_git(tmp_path):
    """Installs HEAD, not the working tree."""
    revision = run_command("git", "rev-parse", "HEAD", cwd=REPOSITORY).strip()
    source = ["--git", REPOSITORY.as_uri(), "--rev", revision]
    directories = ["--root", tmp_path, "--target-dir", TARGET_DIRECTORY / "install"]
    crates = ["reticent-coordinator", "reticent-device-agent"]
    run_command("cargo", "install", "--locked", *source, *directories, *crates, cwd=tmp_path)
    demo = run_command(
        "coordinator", "demo", "--json", env={"PATH": tmp_path / "bin"}, cwd=tmp_path
    )
    assert json.loads(demo)["live_accuracy"] >= 0.9
