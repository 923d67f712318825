"""`enroll --file` enrolls many boards, in several fleets, or none."""

import tomllib

import pytest

from harness.paths import COORDINATOR_BINARY
from harness.processes import run_coordinator, try_command
from harness.raw_mqtt import ACCEPTED, connect_client


@pytest.fixture
def site(create_site):
    site = create_site()
    run_coordinator("fleet", site.directory, "add", "press-1", "press-2")
    return site


def enroll_file(site, content):
    file, output_directory = (site.sandbox.directory / name for name in ("boards.csv", "boards"))
    file.write_bytes(content.encode())
    arguments = ["enroll", site.directory, "--file", file, "--out", output_directory]
    return try_command(COORDINATOR_BINARY, *arguments)


def test_boards_are_enrolled_from_spreadsheet(sandbox, site):
    site.start_coordinator()
    rows = ["\ufeffFleet;Name;Note", "press-1;bearing;", "press-2; bearing ;spare", ";door;", ";;"]
    result = enroll_file(site, "\r\n".join(rows))
    assert result.returncode == 0, result.stderr

    boards = sorted(sandbox.directory.glob("boards/*/*"))
    names = [(board.parent.name, board.name) for board in boards]
    assert names == [("home", "door"), ("press-1", "bearing"), ("press-2", "bearing")]
    for board, (fleet_name, name) in zip(boards, names, strict=True):
        settings = tomllib.loads((board / "agent.toml").read_text())
        assert (settings["fleet"], settings["name"]) == (fleet_name, name)
        token = (board / "token").read_text().strip()
        client, return_code = connect_client(site.mqtt_port, name, token)
        assert (return_code, client.subscribe(f"{fleet_name}/down/{name}")) == (ACCEPTED, 0)


@pytest.mark.parametrize(
    ("invalid_row", "cause"),
    [("press-3,motor", "press-3"), ("press-1,a/b", "a/b"), ("press-1,bearing", "bearing")],
    ids=["unknown fleet", "invalid name", "duplicate"],
)
def test_invalid_row_enrolls_nothing(sandbox, site, invalid_row, cause):
    members = set(site.directory.glob("**/members/*"))
    result = enroll_file(site, f"fleet,name\npress-1,bearing\n{invalid_row}\n")
    assert result.returncode != 0
    assert cause in result.stderr
    assert set(site.directory.glob("**/members/*")) == members
    assert list(sandbox.directory.glob("boards/*")) == []
