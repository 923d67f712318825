"""CSV tables with one `DEVICE.FEATURE` column per feature."""

import csv
import gzip
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path

Row = Mapping[str, str]


def read_table(path: Path) -> list[dict[str, str]]:
    with gzip.open(path, "rt") if path.suffix == ".gz" else path.open() as file:
        return list(csv.DictReader(file))


def write_table(path: Path, rows: Sequence[Row]) -> Path:
    with path.open("w") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return path


def group_columns_by_device(row: Row) -> dict[str, list[str]]:
    columns: dict[str, list[str]] = {}
    for column in row:
        if "." in column:
            columns.setdefault(column.split(".")[0], []).append(column)
    return columns


def get_feature_name(column: str) -> str:
    return column.split(".")[1]


def parse_timestamp(text: str) -> float:
    """Converts an RFC 3339 time to Unix seconds."""
    return datetime.fromisoformat(text).timestamp()
