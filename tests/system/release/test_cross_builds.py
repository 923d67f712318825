"""The cross-compiled binaries, extracted from their packages and run under qemu-user."""

import csv
import itertools
import json
import os
import shlex
import shutil
from dataclasses import dataclass
from statistics import fmean, stdev

import pytest

from harness.network import reserve_port
from harness.paths import AGENT_BINARY, COORDINATOR_BINARY, REFERENCE_DIRECTORY
from harness.processes import run_command, run_coordinator, run_simulation, try_command
from harness.release.packages import extract_debs, find_packages
from harness.timing import wait_until

# The timeout includes the cross build.
pytestmark = [pytest.mark.xdist_group("packages"), pytest.mark.timeout(3600)]


@dataclass
class Platform:
    architecture: str
    debian_architecture: str
    instruction_set: str
    qemu_command: str

    def install_program(self, directory, program):
        """Returns a wrapper script that runs the platform's build of `program` under qemu."""
        target, root = f"{self.architecture}/{program}", directory / self.architecture
        [deb], [tarball] = find_packages(target, ".deb"), find_packages(target, ".tar.gz")
        deb_architecture = run_command("dpkg-deb", "--field", deb, "Architecture").strip()
        assert deb_architecture == self.debian_architecture
        binary = extract_debs(target, root) / program
        run_command("tar", "--extract", "--strip-components=1", "--file", tarball, cwd=root)
        run_command("cmp", binary, root / "bin" / program)
        wrapper = root / program
        wrapper.write_text(f'#!/bin/sh\nexec {self.qemu_command} {shlex.quote(str(binary))} "$@"\n')
        wrapper.chmod(0o755)
        return wrapper


# The CPUs of a Raspberry Pi 3, of a Pi 2, and an Atom older than the Intel Edison's.
AARCH64 = Platform(
    "aarch64", "arm64", "neon", "qemu-aarch64 -cpu cortex-a53 -L /usr/aarch64-linux-gnu"
)
ARMV7 = Platform(
    "armv7", "armhf", "portable", "qemu-arm -cpu cortex-a7 -L /usr/arm-linux-gnueabihf"
)
I686 = Platform("i686", "i386", "sse2", "qemu-i386 -cpu n270")


def run_inference(agent, model, method):
    files = (REFERENCE_DIRECTORY / f"{model}.{suffix}" for suffix in ("onnx", "inputs.csv"))
    rows = csv.DictReader(run_command(agent, "infer", *files, "--method", method).splitlines())
    return [float(row[column]) for row in rows for column in ("mean", "sd")]


def assert_inference_matches_native(agent):
    for model, method in itertools.product(("har-relu", "air-tanh"), ("correlated", "diagonal")):
        expected = pytest.approx(run_inference(AGENT_BINARY, model, method), rel=1e-4, abs=1e-4)
        assert run_inference(agent, model, method) == expected, (model, method)


def assert_report_matches_native(report, native_report):
    """A rounding difference can flip one gate decision, which perturbs every later round."""

    def count_bytes(report):
        return report["uplink_bytes"] + report["downlink_bytes"]

    assert report["live_accuracy"] == pytest.approx(native_report["live_accuracy"], abs=0.01)
    assert count_bytes(report) == pytest.approx(count_bytes(native_report), rel=0.03)


def assert_joins_live_site(sandbox, agent):
    """Covers what the demo does not use: TLS, SQLite, sources and host name resolution."""
    site, boards = sandbox.directory / "site", sandbox.directory / "boards"
    environment = os.environ | {
        f"COORDINATOR_{protocol}__LISTEN": f"127.0.0.1:{reserve_port()}"
        for protocol in ("MQTT", "HTTP")
    }
    play = [COORDINATOR_BINARY, "play", site, boards, "--speed", 20]
    sandbox.start_process("play", *play, env=environment)
    sandbox.wait_for_event("play", "playing")
    sandbox.start_process("serve", COORDINATOR_BINARY, "serve", site, env=environment)
    sandbox.wait_for_event("serve", "started")
    for board in boards.iterdir():
        sandbox.start_process(board.name, agent, "run", board)

    def all_are_held():
        prediction = json.loads(run_coordinator("status", site, "--json"))["prediction"]
        return prediction and list(prediction["devices"].values()) == ["held"] * 5

    wait_until(all_are_held, "held slices from five agents", timeout=180)


@pytest.mark.parametrize(
    "platform",
    [
        pytest.param(AARCH64, id="aarch64"),
        pytest.param(ARMV7, id="armv7", marks=pytest.mark.slow),
        pytest.param(I686, id="i686", marks=pytest.mark.slow),
    ],
)
def test_cross_compiled_agent(sandbox, platform):
    agent = platform.install_program(sandbox.directory, "device-agent")
    benchmark = try_command(agent, "bench", "--seconds", 0, "--batch", 2)
    assert f"with {platform.instruction_set} instructions" in benchmark.stderr
    assert_inference_matches_native(agent)
    # The demo starts the agent in the directory of the coordinator's binary.
    demo_output = run_command(shutil.copy(COORDINATOR_BINARY, agent.parent), "demo", "--json")
    assert_report_matches_native(json.loads(demo_output), run_simulation())
    assert_joins_live_site(sandbox, agent)


@pytest.mark.slow
def test_i686_agent_is_static(tmp_path):
    agent = extract_debs("i686/device-agent", tmp_path) / "device-agent"
    assert "NEEDED" not in run_command("readelf", "--dynamic", agent)


@pytest.mark.slow
@pytest.mark.parametrize("platform", [AARCH64, ARMV7], ids=["aarch64", "armv7"])
def test_cross_compiled_coordinator(tmp_path, platform):
    # A small model, because training is slow under emulation.
    config = tmp_path / "small.toml"
    config.write_text("model = { branch = [16, 8], trunk = 16 }\ntraining.first_steps = 300\n")
    coordinator = platform.install_program(tmp_path, "coordinator")
    simulate = [coordinator, "simulate", "--json", "--config", config]
    assert_report_matches_native(
        json.loads(run_command(*simulate, "--policy", "passive")),
        run_simulation("--config", config, "--policy", "passive"),
    )

    # With gating, different rounding selects different training slices, like a different seed.
    native_accuracies = [
        run_simulation("--config", config, "--seed", seed)["live_accuracy"] for seed in range(10)
    ]
    expected = pytest.approx(fmean(native_accuracies), abs=3 * stdev(native_accuracies))
    assert json.loads(run_command(*simulate))["live_accuracy"] == expected
