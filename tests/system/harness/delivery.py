"""Checks that every slice that entered an outbox is stored by the coordinator exactly once."""

import csv
import sqlite3
from contextlib import closing, suppress
from itertools import chain

from .fleet import Fleet
from .frame_decoder import FrameSlice, decode_slices
from .site import COORDINATOR
from .storage import (
    EXPORT_INTERVAL,
    SliceOrigins,
    export_slices,
    get_database_path,
    query_database,
    query_slice_origins,
)
from .tables import group_columns_by_device
from .timing import wait_until

# The trigger runs in the agent's own transaction, so the copy is exact after a kill at any point.
AUDIT_SCHEMA = """
    CREATE TABLE outbox_audit (sequence INTEGER PRIMARY KEY, body BLOB);
    INSERT INTO outbox_audit SELECT sequence, body FROM outbox;
    CREATE TRIGGER audit_outbox_insert AFTER INSERT ON outbox
        BEGIN INSERT OR REPLACE INTO outbox_audit VALUES (new.sequence, new.body); END;
"""


def install_outbox_audit(fleet: Fleet) -> None:
    """Restarts each agent with a trigger that copies every frame inserted into its outbox."""
    for name in fleet.agents:
        fleet.kill_daemon(name)
        with closing(sqlite3.connect(get_database_path(fleet, name))) as connection:
            connection.executescript(AUDIT_SCHEMA)
        fleet.start_agent(name)


def read_enqueued_frames(fleet: Fleet, name: str) -> list[list[FrameSlice]]:
    bodies = query_database(fleet, name, "SELECT body FROM outbox_audit")
    return [decode_slices(body) for (body,) in bodies]


def query_fleet_origins(fleet: Fleet) -> dict[str, SliceOrigins]:
    # The export's columns are in the order of the devices' ids.
    with (fleet.export_data() / "slices.csv").open() as file:
        names = group_columns_by_device(dict.fromkeys(next(csv.reader(file)), ""))
    return {name: query_slice_origins(fleet, index) for index, name in enumerate(names)}


def is_stored(frame_slice: FrameSlice, origins: SliceOrigins) -> bool:
    """An earlier slice that is held for the same rounds does not count."""
    if origins.measured_rounds.issuperset(frame_slice.rounds):
        return True
    has_reading = origins.held_slices.get(frame_slice.first_round)
    # A single round with a reading must be stored as measured.
    return has_reading is not None and (len(frame_slice.rounds) > 1 or not has_reading)


def list_lost_slices(
    frame: list[FrameSlice], origins: SliceOrigins, reading_rounds: range | None
) -> list[FrameSlice]:
    """`reading_rounds` are the rounds of a recording that plays once.

    A report marks rounds without readings by a slice that has no values, and that adds no row. Such
    a slice is outside `reading_rounds`, or in a frame whose other slices prove its delivery.
    """
    absent = [item for item in frame if not is_stored(item, origins)]
    is_delivered = len(absent) < len(frame)

    def may_have_no_values(item: FrameSlice) -> bool:
        is_outside = reading_rounds is not None and (
            item.rounds.stop <= reading_rounds.start or item.rounds.start >= reading_rounds.stop
        )
        return item.is_held and (is_outside or is_delivered)

    return [item for item in absent if not may_have_no_values(item)]


def wait_for_delivery(fleet: Fleet) -> int:
    """Waits until every slice enqueued so far is stored, and returns their count."""
    enqueued = {name: read_enqueued_frames(fleet, name) for name in fleet.agents}
    for name, frames in enqueued.items():
        assert any(frames), f"{name} enqueued no slices"
    rounds = range(fleet.first_round, fleet.first_round + len(fleet.recording.rows))
    reading_rounds = rounds if fleet.recording.is_timestamped else None

    def list_missing() -> list[tuple[str, FrameSlice]]:
        origins = query_fleet_origins(fleet)
        return [
            (name, item)
            for name, frames in enqueued.items()
            for frame in frames
            for item in list_lost_slices(frame, origins[name], reading_rounds)
        ]

    with suppress(TimeoutError):
        wait_until(lambda: not list_missing(), "every enqueued slice", interval=EXPORT_INTERVAL)
    assert list_missing() == []
    return sum(len(set(chain(*frames))) for frames in enqueued.values())


def assert_delivered_once(fleet: Fleet) -> int:
    """Calls `wait_for_delivery`, kills the coordinator, and calls `assert_counted_once`."""
    slice_count = wait_for_delivery(fleet)
    fleet.kill_daemon(COORDINATOR)
    assert_counted_once(fleet)
    return slice_count


def assert_counted_once(fleet: Fleet) -> None:
    """Checks the export and the counts of a fleet whose coordinator is not running."""
    exported, origins = export_slices(fleet), query_fleet_origins(fleet)
    for device in fleet.get_status()["devices"]:
        name = device["name"]
        measured_rounds, held_slices = origins[name]
        assert measured_rounds <= exported[name].keys(), name
        means = [item for item in chain(*read_enqueued_frames(fleet, name)) if len(item.rounds) > 1]
        kept = {item.first_round for item in means if held_slices.get(item.first_round)}
        # A mean whose rounds were all recalled has been counted only if it arrived before them.
        replaced = {item.first_round for item in means if measured_rounds.issuperset(item.rounds)}
        mean_count = sum(device["slices"].values()) - len(measured_rounds)
        assert len(kept) <= mean_count <= len(kept | replaced), name
