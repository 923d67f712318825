"""The Compose lab in deploy/, under a unique project name."""

import secrets
import ssl
from collections.abc import Callable
from typing import Any

from ..network import Response, reserve_port, send_request
from ..paths import REPOSITORY
from ..processes import run_command, try_command
from ..sandbox import Sandbox
from ..timing import Stopwatch, wait_until
from .docker import Container, build_debian_image


class ComposeLab:
    """Builds and starts the lab. `variables` override those of deploy/.env."""

    def __init__(self, sandbox: Sandbox, rust_image: str, **variables: object) -> None:
        self.project, self.port = f"reticent-{secrets.token_hex(4)}", reserve_port()
        images = {"RUST_IMAGE": rust_image, "BASE_IMAGE": build_debian_image()}
        self.variables = {"PORT": self.port, "SPEED": 20, **images, **variables}
        self.run_compose("build")
        stopwatch, log = Stopwatch(), sandbox.get_log_path("lab")
        sandbox.cleanup.callback(self.remove_project)
        sandbox.cleanup.callback(lambda: log.write_text(self.run_compose("logs", "--no-color")))
        self.run_compose("up", "--detach")
        self.wait_until_healthy()
        self.startup_seconds = stopwatch.elapsed_seconds
        [self.coordinator] = self.list_containers("coordinator")
        self.token = self.coordinator.run_script("cat enrolled/dashboard/token")
        self.tls = ssl.create_default_context(cadata=self.coordinator.run_script("cat tls/ca.pem"))

    def run_compose(self, *arguments: object) -> str:
        has_plugin = try_command("docker", "compose", "version").returncode == 0
        program = ["docker", "compose"] if has_plugin else ["docker-compose"]
        command = [*program, "-p", self.project, *arguments]
        return run_command(*command, env=self.variables, cwd=REPOSITORY / "deploy")

    def list_objects(self, kind: str, *options: str) -> list[str]:
        """Returns the ids of the project's objects of `kind`: container, network or volume."""
        project_filter = f"--filter=label=com.docker.compose.project={self.project}"
        return run_command("docker", kind, "ls", "--quiet", project_filter, *options).split()

    def list_containers(self, service: str | None = None) -> list[Container]:
        filters = [f"--filter=label=com.docker.compose.service={service}"] if service else []
        return list(map(Container, self.list_objects("container", "--all", *filters)))

    def wait_until_healthy(self) -> None:
        for container in self.list_containers():
            description = f"{container.inspect_field('.Name')} to be healthy"
            wait_until(container.is_healthy, description, timeout=120)

    def send_request(self, path: str) -> Response:
        return send_request(f"https://localhost:{self.port}{path}", self.token, tls=self.tls)

    def get_status(self) -> Any:
        return self.send_request("/status").parse_json()

    def wait_for_status(self, predicate: Callable[[Any], object], description: str) -> Any:
        """Returns the first status that has a prediction and satisfies `predicate`."""

        def get_matching_status() -> Any:
            status = self.get_status()
            return status if status["prediction"] and predicate(status) else None

        return wait_until(get_matching_status, description, timeout=180, interval=0.35)

    def remove_project(self) -> None:
        self.run_compose("down", "--volumes", "--rmi", "local")
        assert self.list_containers() == []
        assert self.list_objects("volume") + self.list_objects("network") == []
