"""Table rows as timestamped JSON readings, and the source settings that parse them."""

import json
from collections.abc import Iterable, Sequence
from typing import IO

from .tables import Row, get_feature_name

# Readings are written this early, so that none arrives late on a loaded machine.
LEAD_SECONDS = 20


def build_json_source(columns: Sequence[str], **settings: object) -> dict[str, object]:
    fields = list(map(get_feature_name, columns))
    return {"fields": fields, "time": "timestamp", "trust_time": True, **settings}


def format_json_reading(timestamp: float, row: Row, columns: Sequence[str]) -> str:
    values = {get_feature_name(column): float(row[column]) for column in columns}
    return json.dumps({"timestamp": round(timestamp * 1000), **values})


def write_lines(file: IO[bytes], lines: Iterable[str]) -> None:
    file.write("".join(f"{line}\n" for line in lines).encode())
    file.flush()
