"""The readings that a fleet's agents receive, one row per round."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from .tables import Row, get_feature_name, group_columns_by_device

SYNTHETIC_ROW_COUNT = 1200
SYNTHETIC_ROWS_PER_CLASS = 10
SYNTHETIC_CLASSES = ["low", "middle", "high"]


@dataclass
class Recording:
    """Table rows. With timestamps they play once; without, they loop."""

    rows: Sequence[Row]
    is_timestamped: bool = False

    @cached_property
    def device_columns(self) -> dict[str, list[str]]:
        return group_columns_by_device(self.rows[0])

    def get_row(self, row_index: int) -> Row:
        return self.rows[row_index % len(self.rows)]

    def build_source(self, device: str) -> dict[str, object]:
        """Returns the `[[source]]` settings that parse the lines of `format_line`."""
        fields = list(map(get_feature_name, self.device_columns[device]))
        if self.is_timestamped:
            time_settings = {"time": "timestamp", "trust_time": True}
            return {"stdin": True, "fields": ["timestamp", *fields], **time_settings}
        return {"stdin": True, "fields": fields, "max_age": "1h"}

    def format_line(self, device: str, row_index: int, timestamp: float) -> str:
        row = self.get_row(row_index)
        cells = [row[column] for column in self.device_columns[device]]
        if self.is_timestamped:
            cells.insert(0, str(round(timestamp * 1000)))
        return ",".join(cells) + "\n"


def generate_recording(
    devices: Sequence[str] = "abc",
    feature_count: int = 4,
    is_timestamped: bool = False,
    class_rows: int = SYNTHETIC_ROWS_PER_CLASS,
) -> Recording:
    """Generates three classes that each device can separate. Feature 0 is the row index.

    The class changes every `class_rows` rows.
    """
    rng = random.Random(0)

    def generate_row(row_index: int) -> Row:
        class_index = row_index // class_rows % len(SYNTHETIC_CLASSES)
        row = {"label": SYNTHETIC_CLASSES[class_index]}
        for device in devices:
            row[f"{device}.row"] = str(row_index)
            for feature in range(1, feature_count):
                row[f"{device}.x{feature}"] = f"{rng.gauss(class_index, 0.2):.3f}"
        return row

    return Recording(list(map(generate_row, range(SYNTHETIC_ROW_COUNT))), is_timestamped)
