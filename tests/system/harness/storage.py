"""What the daemons have stored.

Slices, labels and predictions are read through `coordinator export`. SQL is used only for what no
command shows, and never to decode a stored structure.
"""

import sqlite3
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

from .fleet import Fleet
from .site import COORDINATOR
from .tables import Row, parse_timestamp, read_table

# An export reads the whole database, so it is polled less often than the status.
EXPORT_INTERVAL = 0.5

Slices = dict[int, list[float]]


class SliceOrigins(NamedTuple):
    """Where a device's stored slices come from."""

    measured_rounds: set[int]
    # The first round of each held slice, and whether that slice has a reading.
    held_slices: dict[int, bool]


def get_database_path(fleet: Fleet, name: str) -> Path:
    if name == COORDINATOR:
        return fleet.get_fleet_directory() / "state/coordinator.db"
    return fleet.get_member_directory(name) / "state/agent.db"


def query_database(fleet: Fleet, name: str, sql: str) -> list[Any]:
    uri = f"file:{get_database_path(fleet, name)}?mode=ro"
    with closing(sqlite3.connect(uri, uri=True)) as connection:
        return connection.execute(sql).fetchall()


def get_disk_mebibytes(fleet: Fleet, name: str) -> float:
    state_directory = get_database_path(fleet, name).parent
    return sum(path.stat().st_size for path in state_directory.rglob("*")) / 2**20


def export_rows(fleet: Fleet) -> dict[int, Row]:
    """Returns the rows of slices.csv by round, in ascending order."""
    rows = read_table(fleet.export_data() / "slices.csv")
    rows_by_round = {round(parse_timestamp(row["time"]) / fleet.period): row for row in rows}
    assert len(rows_by_round) == len(rows), "two exported rounds have the same time"
    return dict(rows_by_round)


def export_slices(fleet: Fleet) -> dict[str, Slices]:
    """Returns each device's stored slices by round, in ascending order."""
    rows = export_rows(fleet)
    return {
        device: {
            round_number: [float(row[column]) for column in columns]
            for round_number, row in rows.items()
            if row.get(columns[0])
        }
        for device, columns in fleet.recording.device_columns.items()
    }


def query_slice_origins(fleet: Fleet, device_id: int) -> SliceOrigins:
    sql = f"SELECT round, held_since, slice IS NOT NULL FROM evidence WHERE device = {device_id}"
    rows = query_database(fleet, COORDINATOR, sql)
    return SliceOrigins(
        {number for number, held_since, has_slice in rows if has_slice and held_since is None},
        {held_since: has_slice for _, held_since, has_slice in rows if held_since is not None},
    )
