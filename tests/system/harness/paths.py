"""Locations of the repository, the binaries under test and the benchmark data."""

import os
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parents[3]
TARGET_DIRECTORY = Path(os.environ.get("CARGO_TARGET_DIR") or REPOSITORY / "target").resolve()
BINARY_DIRECTORY = Path(os.environ.get("RETICENT_BIN") or TARGET_DIRECTORY / "release").resolve()
SHARED_DIRECTORY = Path(os.environ.get("RETICENT_SHARED") or REPOSITORY / "../shared").resolve()
DATA_DIRECTORY = SHARED_DIRECTORY / "data"
REFERENCE_DIRECTORY = SHARED_DIRECTORY / "reference"

COORDINATOR_BINARY = BINARY_DIRECTORY / "coordinator"
AGENT_BINARY = BINARY_DIRECTORY / "device-agent"
HAR_TABLE = DATA_DIRECTORY / "har.csv.gz"
