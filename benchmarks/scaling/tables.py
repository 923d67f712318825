"""Simulated recordings."""

from pathlib import Path

import numpy as np

from harness.sandbox import Sandbox

CLASS_COUNT = 5
ROWS_PER_CLASS_RUN = 30
START_SECONDS = 1_700_000_000
LOG_RATE = 1_000
SPAN_SECONDS = 10


def generate_table(
    sandbox: Sandbox,
    row_count: int,
    device_count: int = 4,
    feature_count: int = 16,
    class_count: int = CLASS_COUNT,
) -> Path:
    """Writes a classification table with 100 rows a second."""
    rng, path = np.random.default_rng(0), sandbox.directory / "table.csv"
    columns = [
        f"d{device}.f{feature}"
        for device in range(device_count)
        for feature in range(feature_count)
    ]
    run_classes = rng.integers(class_count, size=row_count // ROWS_PER_CLASS_RUN + 1)
    labels = run_classes.repeat(ROWS_PER_CLASS_RUN)[:row_count]
    centroids = rng.normal(size=(class_count, len(columns)))
    values = centroids[labels] + 2 * rng.normal(size=(row_count, len(columns)))
    np.savetxt(
        path,
        np.column_stack([1e3 * START_SECONDS + 10 * np.arange(row_count), labels, values]),
        fmt=["%d", "%d"] + ["%.3f"] * len(columns),
        delimiter=",",
        header=",".join(["time", "label", *columns]),
        comments="",
    )
    return path


def generate_logs(sandbox: Sandbox, seconds: int) -> tuple[Path, Path]:
    """Writes the vibration logs of two boards at `LOG_RATE`, and a file of labelled spans."""
    rng, directory = np.random.default_rng(0), sandbox.directory / "logs"
    directory.mkdir()
    offsets = np.arange(seconds * LOG_RATE) / LOG_RATE
    amplitudes = 1 + offsets // SPAN_SECONDS % 2
    for name in ("motor", "pump"):
        values = amplitudes * rng.normal(size=len(offsets))
        rows = np.column_stack([1e3 * (START_SECONDS + offsets), values])
        path = directory / f"{name}.csv"
        np.savetxt(path, rows, ["%.0f", "%.3f"], ",", header="time,accel", comments="")
    starts = range(START_SECONDS, START_SECONDS + seconds, SPAN_SECONDS)
    lines = (f"{start},{start + SPAN_SECONDS},c{index % 2}\n" for index, start in enumerate(starts))
    spans = sandbox.directory / "spans.csv"
    spans.write_text("from,to,label\n" + "".join(lines))
    return directory, spans


def generate_long_table(sandbox: Sandbox, round_count: int) -> Path:
    """Writes one row a second for each of four keys, with times that have no zone."""
    rng, path = np.random.default_rng(0), sandbox.directory / "long.csv"
    with path.open("w") as file:
        file.write("time,node,label,x,y\n")
        for index in range(round_count):
            time = np.datetime64(START_SECONDS + index, "s")
            label = index // ROWS_PER_CLASS_RUN % CLASS_COUNT
            for node, (x, y) in enumerate(rng.normal(label, size=(4, 2))):
                file.write(f"{time},n{node},{label},{x:.3f},{y:.3f}\n")
    return path
