"""One log per board and a file of spans replay as well as the single table they came from."""

import csv
import itertools

import pytest

from harness.paths import DATA_DIRECTORY
from harness.processes import run_simulation
from harness.tables import group_columns_by_device, read_table

TABLE = DATA_DIRECTORY / "sports-raw.csv.gz"
OPTIONS = ("--period", "1s", "--features", "mean,sd")
ROW_MILLISECONDS = 40
# Each log keeps every n-th row of the 25 Hz table, and has its own clock offset.
STRIDES = (1, 2, 3, 4, 5)
OFFSETS_IN_MILLISECONDS = (0, 7, 13, 21, 34)


def write_csv(path, header, rows):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([header, *rows])
    return path


@pytest.mark.cpu_bound
def test_logs_at_different_rates_match_single_table(tmp_path, record_measurement):
    rows, arguments = read_table(TABLE), []
    devices = group_columns_by_device(rows[0]).items()
    for (name, columns), stride, offset in zip(
        devices, STRIDES, OFFSETS_IN_MILLISECONDS, strict=True
    ):
        header = ["time", *(column.split(".")[1] for column in columns)]
        log = ([int(row["time"]) + offset, *map(row.get, columns)] for row in rows[::stride])
        arguments += ["--data", write_csv(tmp_path / f"{name}.csv", header, log)]
    runs = (list(run) for _, run in itertools.groupby(rows, lambda row: row["label"]))
    spans = ([r[0]["time"], int(r[-1]["time"]) + ROW_MILLISECONDS, r[0]["label"]] for r in runs)
    arguments += ["--labels", write_csv(tmp_path / "spans.csv", ["from", "to", "label"], spans)]

    joined, single = run_simulation(*arguments, *OPTIONS), run_simulation("--data", TABLE, *OPTIONS)

    assert joined["rounds"] == single["rounds"]
    for metric in ("live_accuracy", "test_accuracy"):
        record_measurement(f"{metric}: {joined[metric]:.1%} joined, {single[metric]:.1%} single")
        assert joined[metric] >= single[metric] - 0.02
