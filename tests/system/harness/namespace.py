"""A network namespace for agents, behind a veth pair that counts their bytes."""

import json
import os
from ipaddress import IPv4Address

from .fleet import Fleet
from .processes import run_command
from .sandbox import Sandbox

# The range that RFC 2544 reserves for benchmarks, as subnets of four addresses.
FIRST_ADDRESS, SUBNET_COUNT = IPv4Address("198.18.0.0"), 1 << 15
ETHERNET_HEADER_BYTES = 14


def run_ip(arguments: str) -> str:
    return run_command("ip", *arguments.split())


class Namespace:
    """Its name and subnet derive from the process id, so parallel test workers do not collide."""

    def __init__(self, sandbox: Sandbox) -> None:
        self.name = name = f"reticent{os.getpid()}"
        self.host_address = FIRST_ADDRESS + 4 * (os.getpid() % SUBNET_COUNT) + 1
        run_ip(f"netns add {name}")
        sandbox.cleanup.callback(run_ip, f"netns delete {name}")
        run_ip(f"link add {name} type veth peer name agent netns {name}")
        # The kernel deletes a namespace's interfaces asynchronously.
        sandbox.cleanup.callback(run_ip, f"link delete {name}")
        ends = [("", name, self.host_address), (f"-netns {name}", "agent", self.host_address + 1)]
        for options, interface, address in ends:
            # Without IPv6 addresses and segmentation offload, the counters show only the agents'
            # packets, each with its own headers.
            run_ip(f"{options} link set {interface} addrgenmode none gso_max_segs 1")
            run_ip(f"{options} address add {address}/30 dev {interface}")
            run_ip(f"{options} link set {interface} up")

    def move_agents(self, fleet: Fleet, settings: str = "") -> None:
        """Configures the agents of `fleet` to run here, and its coordinator with `settings`."""
        fleet.write_settings(settings, mqtt_host=str(self.host_address))
        url = f"mqtts://{self.host_address}:{fleet.mqtt_port}"
        for name in fleet.recording.device_columns:
            fleet.command_prefixes[name] = ["ip", "netns", "exec", self.name]
            fleet.set_agent_setting(name, "broker", json.dumps(url))

    def count_bytes(self, includes_ethernet: bool) -> int:
        """Returns the bytes that have crossed the veth pair in both directions."""
        [link] = json.loads(run_ip(f"-json -statistics link show {self.name}"))
        header_bytes = 0 if includes_ethernet else ETHERNET_HEADER_BYTES
        counters = [link["stats64"][direction] for direction in ("rx", "tx")]
        return sum(counter["bytes"] - header_bytes * counter["packets"] for counter in counters)
