"""External MQTT brokers: Mosquitto with the shipped configuration, and a NATS cluster."""

import secrets
import signal

from .network import is_listening, reserve_port
from .paths import REPOSITORY
from .processes import Process, find_daemon, run_command
from .sandbox import Sandbox
from .site import APPLICATION, COORDINATOR, Site
from .timing import wait_until

SHIPPED_CONFIG = REPOSITORY / "deploy/mosquitto"
# The names that the shipped ACL uses as examples.
EXAMPLE_DEVICE, EXAMPLE_APPLICATION = "kitchen", "dashboard"
NATS_NODE_COUNT = 3


class Mosquitto:
    """Mosquitto with the files of deploy/mosquitto, relocated to the sandbox and to loopback."""

    def __init__(self, sandbox: Sandbox) -> None:
        self.sandbox, self.port = sandbox, reserve_port()
        self.directory = sandbox.directory / "mosquitto"
        self.ca_file = self.directory / "certs/broker.pem"
        self.ca_file.parent.mkdir(parents=True)
        self.coordinator_password = self.directory / "coordinator.password"
        self.coordinator_password.write_text(secrets.token_hex())
        request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=b"
        extensions = "-addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:false"
        outputs = ["-out", self.ca_file, "-keyout", self.ca_file.with_suffix(".key")]
        run_command(*request.split(), *extensions.split(), *outputs)

    def format_coordinator_settings(self) -> str:
        return (
            f'mqtt.broker = {{ url = "mqtts://127.0.0.1:{self.port}", username = "{COORDINATOR}",'
            f' password_file = "{self.coordinator_password}", ca_file = "{self.ca_file}" }}\n'
        )

    def start_for_site(self, site: Site) -> None:
        """Writes the ACL and the passwords for every member of `site`, and starts the broker."""
        members = [path.name for path in (site.directory / "enrolled").iterdir()]
        blocks = (SHIPPED_CONFIG / "acl").read_text().split("\n\n")
        for name in members:
            example = EXAMPLE_APPLICATION if name == APPLICATION else EXAMPLE_DEVICE
            template = next(block for block in blocks if f"user {example}" in block)
            blocks.append(template.replace(example, name))
        (self.directory / "acl").write_text("\n\n".join(blocks) + "\n")

        passwords = {name: site.read_token(name) for name in members}
        passwords[COORDINATOR] = self.coordinator_password.read_text()
        lines = [f"{name}:{password}\n" for name, password in passwords.items()]
        (self.directory / "passwords").write_text("".join(lines))
        run_command("mosquitto_passwd", "-U", self.directory / "passwords")

        listener = f"user root\nlog_type debug\nlistener {self.port} 127.0.0.1"
        config = (SHIPPED_CONFIG / "mosquitto.conf").read_text()
        config = config.replace("/etc/mosquitto", str(self.directory))
        (self.directory / "mosquitto.conf").write_text(config.replace("listener 8883", listener))
        self.start_process()

    def start_process(self) -> None:
        command = [find_daemon("mosquitto"), "-c", self.directory / "mosquitto.conf"]
        self.process = self.sandbox.start_process("mosquitto", *command)
        wait_until(lambda: is_listening(self.port), f"Mosquitto on port {self.port}")

    def restart_process(self) -> None:
        self.process.kill()
        self.process.wait()
        self.start_process()

    def revoke_user(self, name: str) -> None:
        run_command("mosquitto_passwd", "-D", self.directory / "passwords", name)
        self.process.send_signal(signal.SIGHUP)


def start_nats_cluster(sandbox: Sandbox) -> dict[int, Process]:
    """Returns the nodes by MQTT port."""
    cluster_ports = {f"nats-{index}": reserve_port() for index in range(NATS_NODE_COUNT)}
    routes = [f"nats://127.0.0.1:{port}" for port in cluster_ports.values()]
    nodes = {}
    for name, cluster_port in cluster_ports.items():
        mqtt_port, config = reserve_port(), sandbox.directory / f"{name}.conf"
        config.write_text(f"""
            server_name: {name}
            listen: "127.0.0.1:{reserve_port()}"
            jetstream {{ store_dir: "{sandbox.directory / name}" }}
            cluster {{ name: fleets, listen: "127.0.0.1:{cluster_port}", routes: {routes} }}
            mqtt {{ listen: "127.0.0.1:{mqtt_port}" }}
        """)
        nodes[mqtt_port] = sandbox.start_process(name, find_daemon("nats-server"), "-c", config)
    wait_until(
        lambda: any("metadata leader" in sandbox.read_log(name) for name in cluster_ports),
        "the NATS leader election",
    )
    assert all(map(is_listening, nodes))
    return nodes
