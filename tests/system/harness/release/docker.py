"""Containers, and base images that are built locally so that no test pulls from a registry."""

import os
import platform
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Self

from ..paths import BINARY_DIRECTORY, REPOSITORY, TARGET_DIRECTORY
from ..processes import run_command, try_command
from ..sandbox import Sandbox

IMAGE_REPOSITORY = "reticent-stand-in"


def is_running() -> bool:
    return bool(shutil.which("docker")) and try_command("docker", "info").returncode == 0


def pipe_tar_to(command: Sequence[object], tar_arguments: Sequence[object]) -> None:
    """Runs `command` with a tar archive of `tar_arguments` on its standard input."""
    tar_command = ["tar", "--create", *map(str, tar_arguments)]
    with subprocess.Popen(tar_command, stdout=subprocess.PIPE) as tar:
        run_command(*command, stdin=tar.stdout)
    assert tar.returncode == 0, tar_command


@cache
def build_debian_image() -> str:
    """Bootstraps the host's Debian release, whose glibc the native binaries need."""
    codename = platform.freedesktop_os_release()["VERSION_CODENAME"]
    image = f"{IMAGE_REPOSITORY}:{codename}"
    if try_command("docker", "image", "inspect", image).returncode != 0:
        with tempfile.TemporaryDirectory() as root:
            run_command("debootstrap", "--variant=minbase", codename, root)
            os.chmod(root, 0o755)
            excludes = ["--exclude=./var/cache/apt", "--exclude=./var/lib/apt/lists"]
            pipe_tar_to(["docker", "import", "-", image], [*excludes, "-C", root, "."])
    return image


def build_image(tag: str, instructions: str, *tar_arguments: object) -> str:
    """Applies Dockerfile `instructions` to the Debian image. `tar_arguments` form the context."""
    image = f"{IMAGE_REPOSITORY}:{tag}"
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "Dockerfile").write_text(f"FROM {build_debian_image()}\n{instructions}")
        command = ["docker", "build", "--network=host", "--force-rm", "--tag", image, "-"]
        pipe_tar_to(command, ["-C", directory, "Dockerfile", *tar_arguments])
    return image


def format_apt_install(packages: str) -> str:
    return f"RUN apt-get update && apt-get install -y --no-install-recommends {packages}\n"


@cache
def build_systemd_image() -> str:
    return build_image("systemd", format_apt_install("systemd dbus socat"))


@cache
def build_binaries_image() -> str:
    instructions = "COPY coordinator device-agent /programs/"
    context = ["-C", BINARY_DIRECTORY, "coordinator", "device-agent"]
    return build_image("programs", instructions, *context)


@cache
def build_rust_image() -> str:
    """Copies the host's toolchain and compiled dependencies, but not the workspace's artifacts."""
    run_command("cargo", "fetch", "--locked", cwd=REPOSITORY)
    sysroot, host = run_command("rustc", "--print", "sysroot", "--print", "host-tuple").splitlines()
    cargo_home = Path(os.environ.get("CARGO_HOME", Path.home() / ".cargo"))
    instructions = f"""{format_apt_install("gcc libc6-dev")}
COPY bin /usr/local/bin
COPY lib /usr/local/lib
COPY registry {cargo_home}/registry
COPY release /src/target/release
ENV CARGO_HOME={cargo_home} CARGO_NET_OFFLINE=true
"""
    libraries = [path.relative_to(sysroot) for path in Path(sysroot).glob("lib/*.so*")]
    toolchain = ["-C", sysroot, "bin/cargo", "bin/rustc", f"lib/rustlib/{host}", *libraries]
    workspace_patterns = ("reticent", "coordinator", "device[-_]agent")
    excludes = [f"--exclude=release/*{pattern}*" for pattern in workspace_patterns]
    dependencies = ["-C", cargo_home, "registry", *excludes, "-C", TARGET_DIRECTORY, "release"]
    return build_image("rust", instructions, *toolchain, *dependencies)


@dataclass
class Container:
    id: str

    @classmethod
    def start(cls, sandbox: Sandbox, *arguments: object) -> Self:
        """Starts a container without a network. It is removed with `sandbox`."""
        output = run_command("docker", "run", "--detach", "--network=none", *arguments)
        container = cls(output.strip())
        sandbox.cleanup.callback(run_command, "docker", "rm", "--force", container.id)
        return container

    def run_script(self, script: str) -> str:
        return run_command("docker", "exec", self.id, "sh", "-ec", script).strip()

    def try_script(self, script: str) -> bool:
        return try_command("docker", "exec", self.id, "sh", "-ec", script).returncode == 0

    def append_to_file(self, path: str, text: str) -> None:
        script = f'mkdir -p "$(dirname {path})" && cat >>{path}'
        run_command("docker", "exec", "--interactive", self.id, "sh", "-c", script, input=text)

    def inspect_field(self, field: str) -> str:
        return run_command("docker", "inspect", "--format", f"{{{{{field}}}}}", self.id).strip()

    def is_healthy(self) -> bool:
        return self.inspect_field(".State.Health.Status") == "healthy"

    def read_log(self) -> str:
        result = try_command("docker", "logs", self.id)
        return result.stdout + result.stderr
