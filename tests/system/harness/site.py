"""A coordinator's directory on loopback ports, and its documented interfaces."""

import json
import time
import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from paho.mqtt.client import Client, MQTTMessage

from .network import Response, is_listening, reserve_port, send_request
from .paths import AGENT_BINARY, COORDINATOR_BINARY
from .processes import Process, run_coordinator
from .sandbox import Sandbox
from .timing import wait_until

COORDINATOR = "coordinator"
APPLICATION = "app"
DEFAULT_FLEET = "home"


class Site:
    """Runs `coordinator init`, and enrolls the application `APPLICATION`.

    `settings` is TOML for coordinator.toml. From `start_time`, the clocks of the site's daemons run
    at `speed` times real time. Commands and requests are for the site's own fleet.
    """

    name: str
    # The prefix of the fleet's HTTP paths.
    path_prefix = ""

    def __init__(
        self,
        sandbox: Sandbox,
        settings: str = "",
        *,
        init_arguments: Sequence[object] = (),
        speed: float = 1,
        start_time: int | None = None,
    ) -> None:
        self.sandbox = sandbox
        self.speed, self.start_time = speed, start_time or int(time.time())
        self.create_fleet(settings, init_arguments)
        self.dashboard_url = self.enroll_application(APPLICATION)

    def create_fleet(self, settings: str, init_arguments: Sequence[object]) -> None:
        self.directory = self.sandbox.directory / "site"
        self.mqtt_port, self.http_port = reserve_port(), reserve_port()
        run_coordinator("init", self.directory, *init_arguments)
        self.write_settings(settings)

    def get_fleet_directory(self) -> Path:
        """Returns the directory that contains the fleet's `state` and `members`."""
        return self.directory

    def run_command(self, command: str, *arguments: object) -> str:
        """Runs a command of `coordinator` on the fleet, with `--fleet` only if there are others."""
        options = ["--fleet", self.name] if (self.directory / "fleets").exists() else []
        return run_coordinator(command, self.directory, *arguments, *options)

    def get_time(self) -> float:
        """Returns the site's clock in Unix seconds."""
        return self.start_time + (time.time() - self.start_time) * self.speed

    def sleep_until(self, site_time: float) -> None:
        time.sleep(max(0, site_time - self.get_time()) / self.speed)

    def format_clock_settings(self) -> str:
        start = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(self.start_time))
        return f'[clock]\nspeed = {self.speed}\nstart = "{start}"\n'

    def write_settings(self, settings: str, mqtt_host: str = "127.0.0.1") -> None:
        """Replaces coordinator.toml with `settings`, the listeners and the clock."""
        self.name = tomllib.loads(settings).get("fleet", DEFAULT_FLEET)
        (self.directory / "coordinator.toml").write_text(
            f'mqtt.listen = "{mqtt_host}:{self.mqtt_port}"\n'
            f'http.listen = "127.0.0.1:{self.http_port}"\n'
            f"{settings}\n{self.format_clock_settings()}"
        )

    def get_member_directory(self, name: str) -> Path:
        return self.directory / "enrolled" / name

    def read_token(self, name: str = APPLICATION) -> str:
        return (self.get_member_directory(name) / "token").read_text().strip()

    def enroll_member(self, name: str, *options: object) -> str:
        return self.run_command("enroll", name, *options)

    def enroll_application(self, name: str) -> str:
        """Returns the application's dashboard URL."""
        return self.enroll_member(name, "--application").split()[-1]

    def enroll_operator(self, name: str = "operator", *fleets: str) -> str:
        """Enrolls an application in `fleets`, or else in every fleet, and returns its token."""
        options = [f"--fleet={fleet}" for fleet in fleets] or ["--all-fleets"]
        options += ["--application", f"--out={self.get_member_directory(name)}"]
        run_coordinator("enroll", self.directory, name, *options)
        return self.read_token(name)

    def enroll_device(self, name: str, source: Mapping[str, object]) -> None:
        """Enrolls a device, and appends `source` to its agent.toml as a `[[source]]`."""
        self.enroll_member(name)
        with (self.get_member_directory(name) / "agent.toml").open("a") as file:
            file.write(self.format_clock_settings())
        self.append_source(name, source)

    def append_source(self, name: str, source: Mapping[str, object]) -> None:
        keys = "".join(f"{key} = {json.dumps(value)}\n" for key, value in source.items())
        with (self.get_member_directory(name) / "agent.toml").open("a") as file:
            file.write(f"[[source]]\n{keys}")

    def set_agent_setting(self, name: str, key: str, toml_value: object) -> None:
        """Sets a top-level or dotted `key` in the agent.toml of the device `name`."""
        path = self.get_member_directory(name) / "agent.toml"
        lines = [line for line in path.read_text().splitlines() if not line.startswith(f"{key} = ")]
        path.write_text("\n".join([f"{key} = {toml_value}", *lines, ""]))

    def build_command(self, name: str) -> list[object]:
        """Returns the command line of the daemon `name`: `COORDINATOR` or a device."""
        if name == COORDINATOR:
            return [COORDINATOR_BINARY, "serve", self.directory]
        return [AGENT_BINARY, "run", self.get_member_directory(name)]

    def spawn_daemon(self, name: str, **options: Any) -> Process:
        """Starts the daemon `name` with its log in NAME.log, and does not wait for it."""
        return self.sandbox.start_process(name, *self.build_command(name), **options)

    def start_coordinator(self, **options: Any) -> Process:
        process = self.spawn_daemon(COORDINATOR, **options)
        self.wait_until_listening(process)
        return process

    def wait_until_listening(self, coordinator: Process) -> None:
        def is_ready() -> bool:
            assert coordinator.poll() is None, "the coordinator exited"
            return is_listening(self.http_port)

        wait_until(is_ready, f"the coordinator on port {self.http_port}")

    def wait_for_devices(self, device_count: int) -> None:
        def count_present() -> int:
            return sum(device["present"] for device in self.get_status()["devices"])

        wait_until(lambda: count_present() == device_count, f"{device_count} present devices")

    def get_status(self) -> Any:
        """Runs `coordinator status`, which works with or without the daemon."""
        return json.loads(self.run_command("status", "--json"))

    def send_request(self, path: str, body: object = None, token: str | None = None) -> Response:
        url = f"http://127.0.0.1:{self.http_port}{self.path_prefix}{path}"
        return send_request(url, token or self.read_token(), body)

    def request_json(self, path: str, body: object = None) -> Any:
        return self.send_request(path, body).parse_json()

    def get_overview(self, token: str) -> dict[str, Any]:
        """Returns the entries of `GET /fleets` by name, in their order."""
        response = send_request(f"http://127.0.0.1:{self.http_port}/fleets", token)
        return {entry["fleet"]: entry for entry in response.parse_json()["fleets"]}

    def connect_application(self, *topic_filters: str) -> tuple[Client, list[MQTTMessage]]:
        return self.sandbox.connect_mqtt(
            self.mqtt_port,
            *topic_filters,
            credentials=(APPLICATION, self.read_token()),
            ca_file=self.get_member_directory(APPLICATION) / "ca.pem",
        )

    def export_data(self) -> Path:
        """Runs `coordinator export`, and returns the output directory."""
        output_directory = self.sandbox.directory / "export"
        self.run_command("export", "--out", output_directory)
        return output_directory
