"""The unit files under systemd-analyze, and the sd_notify messages that they rely on."""

import os
import re
import socket

import pytest

from harness.processes import run_command
from harness.release.packages import NATIVE_TARGET, extract_debs
from harness.site import COORDINATOR

MAX_NOTIFICATIONS = 100


@pytest.mark.xdist_group("packages")
def test_units_are_valid_and_hardened(tmp_path, record_measurement):
    extract_debs(NATIVE_TARGET, tmp_path)
    units = sorted(tmp_path.glob("usr/lib/systemd/system/*.service"))
    assert len(units) == 2
    for unit in units:
        run_command("systemd-analyze", "verify", "--recursive-errors=no", "--root", tmp_path, unit)
        report = run_command(
            "systemd-analyze", "security", "--offline=true", "--threshold=25", unit
        )
        [exposure] = re.findall(r"Overall exposure level for .*: ([0-9.]+)", report)
        record_measurement(f"{unit.stem} has exposure {exposure}")


@pytest.mark.parametrize("name", [COORDINATOR, "agent"])
def test_sd_notify(sandbox, create_site, name):
    site = create_site()
    site.enroll_device("agent", {"command": "echo 1", "fields": ["x"]})
    receiver = sandbox.cleanup.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
    receiver.bind(str(sandbox.directory / "notify"))
    receiver.settimeout(30)
    # The sd-notify crate ignores WATCHDOG_USEC unless WATCHDOG_PID is the daemon's pid.
    command = ["sh", "-c", 'WATCHDOG_PID=$$ exec "$@"', "sh", *site.build_command(name)]
    variables = {"NOTIFY_SOCKET": receiver.getsockname(), "WATCHDOG_USEC": "200000"}
    daemon = sandbox.start_process(name, *command, env=os.environ | variables)

    def assert_notification(expected):
        received = (receiver.recv(4096).decode().strip() for _ in range(MAX_NOTIFICATIONS))
        assert expected in received

    assert_notification("READY=1")
    for _ in range(5):
        assert_notification("WATCHDOG=1")
    daemon.terminate()
    assert_notification("STOPPING=1")
    assert daemon.wait(30) == 0
