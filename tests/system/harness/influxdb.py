"""An InfluxDB server on loopback."""

import subprocess
from collections.abc import Callable
from typing import Any
from urllib.parse import urlencode

from .network import is_listening, reserve_port, send_request
from .sandbox import Sandbox
from .timing import wait_until


def start_influxdb(sandbox: Sandbox, port: int) -> Callable[[str], Any]:
    """Creates the database `reticent`, and returns a function that queries it for series."""
    directory, config = sandbox.directory / "influxdb", sandbox.directory / "influxdb.conf"
    config.write_text(f"""
        reporting-enabled = false
        bind-address = "127.0.0.1:{reserve_port()}"
        meta = {{ dir = "{directory}/meta" }}
        data = {{ dir = "{directory}/data", wal-dir = "{directory}/wal" }}
        http = {{ bind-address = "127.0.0.1:{port}" }}
    """)
    run_influxd = ["influxd", "-config", config]
    sandbox.start_process("influxdb", *run_influxd, stdout=subprocess.DEVNULL)
    wait_until(lambda: is_listening(port), f"InfluxDB on port {port}")

    def query_series(statement: str) -> Any:
        parameters = urlencode({"db": "reticent", "epoch": "s", "q": statement})
        response = send_request(f"http://127.0.0.1:{port}/query?{parameters}", "", body={})
        [result] = response.parse_json()["results"]
        assert "error" not in result, result
        return result.get("series", [])

    query_series("CREATE DATABASE reticent")
    return query_series
