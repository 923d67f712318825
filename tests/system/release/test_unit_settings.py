"""The settings that the units and packages need for the systems around them."""

import shlex
import subprocess

import pytest

from harness.paths import REPOSITORY
from harness.processes import run_command, try_command


def read_unit_values(service, key):
    lines = (REPOSITORY / f"deploy/systemd/{service}.service").read_text().splitlines()
    return [line.removeprefix(f"{key}=") for line in lines if line.startswith(f"{key}=")]


def test_lgpio_directory_is_writable_and_private():
    assert "LG_WD=/tmp" in read_unit_values("reticent-agent", "Environment")
    assert read_unit_values("reticent-agent", "PrivateTmp") == ["yes"]


@pytest.mark.parametrize("outcome", ["synchronized", "offline", "timesyncd_stopped"])
def test_coordinator_waits_for_clock_only_during_boot(tmp_path, outcome):
    assert "time-sync.target" in " ".join(read_unit_values("reticent-coordinator", "After"))
    timesync, uptime = tmp_path / "timesync", tmp_path / "uptime"
    [line] = read_unit_values("reticent-coordinator", "ExecStartPre")
    line = line.replace("/run/systemd/timesync", str(timesync)).replace("/proc/uptime", str(uptime))
    command = shlex.split(line.removeprefix("-").replace("$$", "$"))
    uptime.write_text("89.99 300.00\n")
    if outcome == "timesyncd_stopped":
        run_command(*command, timeout=60)
        return
    timesync.mkdir()
    with subprocess.Popen(command) as process:
        try:
            with pytest.raises(subprocess.TimeoutExpired):
                process.wait(2)
            if outcome == "synchronized":
                (timesync / "synchronized").touch()
            else:
                uptime.write_text("90.01 300.00\n")
            assert process.wait(60) == 0
        finally:
            process.kill()


@pytest.mark.parametrize(("page_bytes", "exit_code"), [(4096, 1), (16384, 1), (65536, 0)])
def test_package_checks_page_alignment(tmp_path, page_bytes, exit_code):
    executable = tmp_path / "program"
    flags = ["-x", "c", "-", f"-Wl,-z,max-page-size={page_bytes}", "-o", executable]
    run_command("cc", *flags, input="int main(void) { return 0; }")
    definitions = r"/^readonly ARM_/p; /^\(fail\|check_page_alignment\)() {/,/^}/p"
    script = run_command("sed", "-n", definitions, REPOSITORY / "scripts/package")
    result = try_command("bash", "-c", f'{script}\ncheck_page_alignment "$0"', executable)
    assert result.returncode == exit_code, result.stderr
