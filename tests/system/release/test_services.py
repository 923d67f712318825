"""The packages and their services under a real systemd."""

import json
import re
import time

import pytest

from harness.release.systemd import (
    AGENT_CONFIG,
    AGENT_UNIT,
    COORDINATOR_UNIT,
    INSTALL_DEBS,
    SITE_DIRECTORY,
    UNITS,
    boot_host,
)
from harness.timing import wait_until

pytestmark = [pytest.mark.docker, pytest.mark.root, pytest.mark.xdist_group("packages")]

BOTH_UNITS = " ".join(UNITS)
BOTH_PACKAGES = "reticent-coordinator reticent-device-agent"


@pytest.fixture
def host(sandbox):
    return boot_host(sandbox, ".deb")


def test_debs_install_and_run_demo(host):
    host.run_script(INSTALL_DEBS)
    assert host.run_script(f"dpkg --verify {BOTH_PACKAGES}") == ""
    assert not host.is_any_unit_active()
    for program in ("coordinator", "device-agent"):
        completions = f"/usr/share/bash-completion/completions/{program}"
        host.run_script(f"bash -ec '. {completions}; complete -p {program}'")
    report = json.loads(host.run_script("runuser -u nobody -- coordinator demo --json"))
    assert report["live_accuracy"] >= 0.9


def test_services_are_sandboxed(host):
    host.deploy_site()
    host.run_script(
        "systemd-analyze verify --recursive-errors=no /lib/systemd/system/reticent-*.service"
    )
    export = "reticent export --out /tmp/export >/dev/null; cat /tmp/export/slices.csv"
    wait_until(lambda: re.search(r"21\.5,\d+,65536,37", host.run_script(export)), "a full slice")
    for unit in UNITS:
        pid, uid = host.get_property(unit, "MainPID"), host.run_script(f"id -u {unit}")
        process_status = host.run_script(f"cat /proc/{pid}/status")
        for expected in (f"Uid:\t{uid}", "Seccomp:\t2", "NoNewPrivs:\t1"):
            assert expected in process_status
        assert host.run_script(f"findmnt -n -o VFS-OPTIONS --task {pid} /").startswith("ro")
        assert host.read_journal(f"-u {unit} EVENT=joined FLEET=home DEVICE=porch")

    read_token = f"cat /etc/{AGENT_UNIT}/token"
    assert host.run_script(read_token) not in host.run_script("journalctl -o verbose")
    assert not host.try_script(f"runuser -u nobody -- {read_token}")
    assert "left to the running agent" in host.run_script("reticent-agent check")

    host.append_to_file("/etc/credstore/reticent-broker-password", "secret")
    credential = f"/run/credentials/{COORDINATOR_UNIT}.service/reticent-broker-password"
    host.add_drop_in(COORDINATOR_UNIT, f"ExecStartPre=grep -q secret {credential}")
    host.run_script(f"chmod 600 /etc/credstore/*; systemctl restart {COORDINATOR_UNIT}")


def test_restart_policy(host):
    """The watchdog restarts a hung daemon. A daemon with invalid settings stays stopped."""
    host.deploy_site()
    for unit in UNITS:
        host.add_drop_in(unit, "WatchdogSec=4s", "TimeoutAbortSec=1s", "RestartSec=100ms")
    host.run_script(f"systemctl restart {BOTH_UNITS}")
    time.sleep(6)
    assert host.all_units_have(NRestarts="0")
    host.run_script(f"systemctl kill --signal STOP {BOTH_UNITS}")
    wait_until(lambda: host.all_units_have(NRestarts="1", SubState="running"), "both restarts")
    host.wait_for_agent()

    for config in (f"{SITE_DIRECTORY}/coordinator.toml", AGENT_CONFIG):
        host.append_to_file(config, "unknown_key = 1\n")
    assert not host.try_script(f"systemctl restart {BOTH_UNITS}")
    time.sleep(1)
    assert host.all_units_have(ExecMainStatus="78", SubState="failed")
    assert len(host.read_journal("EVENT=failed")) == 2


def test_upgrade_and_removal_keep_state(host):
    host.deploy_site()
    host.run_script("reticent label quiet --last 1m")
    fingerprint_script = f"""cd {SITE_DIRECTORY}
        sha256sum *.toml tls/* members/* /etc/{AGENT_UNIT}/*
        stat -c '%n %i %U' state/coordinator.db /var/lib/{AGENT_UNIT}/agent.db"""
    fingerprint = host.run_script(fingerprint_script)

    def assert_state_is_unchanged():
        host.wait_for_agent()
        assert host.run_script(fingerprint_script) == fingerprint
        assert host.get_status()["labelled_rounds"] == 60

    def get_pids():
        return {host.get_property(unit, "MainPID") for unit in UNITS}

    old_pids = get_pids()
    host.run_script(f"""for deb in /root/*.deb; do
            dpkg-deb --raw-extract $deb $deb.tree
            sed -i '/^Version:/s/$/+next/' $deb.tree/DEBIAN/control
            dpkg-deb -Znone --build $deb.tree $deb
        done
        {INSTALL_DEBS}""")
    assert get_pids().isdisjoint({"0", *old_pids})
    assert_state_is_unchanged()

    # Reinstalling starts the services after `remove`. After `purge` they are disabled.
    for removal, action in [("remove", "is-active"), ("purge", "start")]:
        host.run_script(f"apt-get {removal} --yes {BOTH_PACKAGES}")
        assert not host.is_any_unit_active()
        host.run_script(INSTALL_DEBS)
        for unit in UNITS:
            host.run_script(f"systemctl {action} {unit}")
        assert_state_is_unchanged()


@pytest.mark.slow
def test_tarballs_install(sandbox):
    host = boot_host(sandbox, ".tar.gz")
    host.deploy_site("""for tarball in /root/*.tar.gz; do
            tar -xf $tarball -C /usr/local --strip-components 1
        done
        systemd-sysusers""")
    assert host.run_script("command -v coordinator") == "/usr/local/bin/coordinator"
