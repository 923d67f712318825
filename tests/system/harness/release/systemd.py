"""A container that runs systemd, for installing the packages as docs/deployment.md describes."""

import json
from typing import Any

from ..processes import run_command
from ..sandbox import Sandbox
from ..timing import wait_until
from .docker import Container, build_systemd_image
from .packages import NATIVE_TARGET, find_packages

COORDINATOR_UNIT, AGENT_UNIT = UNITS = "reticent-coordinator", "reticent-agent"
SITE_DIRECTORY = f"/var/lib/{COORDINATOR_UNIT}"
AGENT_CONFIG = f"/etc/{AGENT_UNIT}/agent.toml"
INSTALL_DEBS = "apt-get install --yes /root/*.deb"

# The units' sandboxes need SYS_ADMIN for their mounts. systemd sees only the container's cgroup.
DOCKER_OPTIONS = [
    "--cap-add=SYS_ADMIN",
    "--security-opt=apparmor=unconfined",
    "--cgroupns=private",
    "--tmpfs=/run",
    "--env=container=docker",
]
INIT = "mount -t cgroup2 none /sys/fs/cgroup && mount --make-rshared / && exec /lib/systemd/systemd"

# A pseudo-terminal simulates a serial port. A character device and a sysfs file simulate IIO.
CREATE_SENSORS = """
systemd-run socat -u 'SYSTEM:while sleep 0.05; do echo 21.5; done' \
    PTY,link=/dev/ttyACM0,raw,group=dialout,mode=660
mknod -m 640 /dev/iio:device0 c 1 9 && chgrp dialout /dev/iio:device0
"""
SOURCES = """
[[source]]
serial = "/dev/ttyACM0"
fields = ["serial"]
[[source]]
command = "od -An -N1 -tu1 /dev/iio:device0"
fields = ["buffer"]
[[source]]
command = "cat /sys/class/net/lo/mtu"
fields = ["attribute"]
[[source]]
command = "wc -c </proc/sys/kernel/random/boot_id"
fields = ["boot_id_length"]
"""


class SystemdHost(Container):
    def get_status(self) -> Any:
        return json.loads(self.run_script("reticent status --json"))

    def get_property(self, unit: str, name: str) -> str:
        return self.run_script(f"systemctl show {unit} --value --property {name}")

    def all_units_have(self, **properties: str) -> bool:
        return all(
            self.get_property(unit, name) == value
            for unit in UNITS
            for name, value in properties.items()
        )

    def is_any_unit_active(self) -> bool:
        return self.try_script(f"systemctl is-active {' '.join(UNITS)}")

    def read_journal(self, matches: str) -> list[Any]:
        return list(map(json.loads, self.run_script(f"journalctl -o json {matches}").splitlines()))

    def add_drop_in(self, unit: str, *settings: str) -> None:
        text = "\n".join(["[Service]", *settings, ""])
        self.append_to_file(f"/etc/systemd/system/{unit}.service.d/test.conf", text)
        self.run_script("systemctl daemon-reload")

    def wait_for_agent(self) -> None:
        wait_until(
            lambda: any(device["present"] for device in self.get_status()["devices"]), "the agent"
        )

    def deploy_site(self, install_script: str = INSTALL_DEBS) -> None:
        """Installs the packages, and starts the coordinator and the agent `porch`."""
        self.run_script(f"""{install_script}
            reticent init
            systemctl enable --now {COORDINATOR_UNIT}
            reticent enroll porch --host localhost
            reticent-agent setup {SITE_DIRECTORY}/enrolled/porch
            {CREATE_SENSORS}""")
        self.append_to_file(AGENT_CONFIG, SOURCES)
        wait_until(lambda: self.try_script("test -e /dev/ttyACM0"), "the serial port")
        assert "every feature has a value" in self.run_script("reticent-agent check --rounds 2")
        self.run_script(f"systemctl enable --now {AGENT_UNIT}")
        self.wait_for_agent()


def boot_host(sandbox: Sandbox, package_suffix: str) -> SystemdHost:
    """Boots a host with the native packages in /root."""
    packages = find_packages(NATIVE_TARGET, package_suffix)
    host = SystemdHost.start(sandbox, *DOCKER_OPTIONS, build_systemd_image(), "sh", "-c", INIT)
    journal = sandbox.get_log_path("journal")
    sandbox.cleanup.callback(lambda: journal.write_text(host.run_script("journalctl")))
    for package in packages:
        run_command("docker", "cp", package, f"{host.id}:/root")
    wait_until(lambda: host.try_script("systemctl is-active multi-user.target"), "systemd")
    return host
