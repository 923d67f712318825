"""The operations on a site with many stored rounds."""

import time
from collections.abc import Iterator
from functools import partial

from harness.processes import Process, get_cpu_seconds, run_coordinator
from harness.sandbox import Sandbox
from harness.site import COORDINATOR, Site
from harness.timing import wait_until

from .measurement import (
    Measurement,
    add_measurements,
    measure_coordinator,
    measure_daemon,
    measure_operation,
    measure_requests,
)
from .tables import CLASS_COUNT, generate_table


class HighRateSite(Site):
    """A running site with a model and one agent, at 1,000 times `speed` rounds a second."""

    def __init__(self, sandbox: Sandbox, settings: str = "", speed: float = 8) -> None:
        rounds = 'rounds = { period = "1ms", max_delay = "8s", heartbeat = 1000 }\n'
        table = generate_table(sandbox, 1_000, device_count=1, feature_count=8)
        init_arguments = ["--data", table, "--period", "1ms", "--features", "last"]
        super().__init__(sandbox, rounds + settings, speed=speed, init_arguments=init_arguments)
        command = "while :; do echo 1,2,3,4,5,6,7,$(date +%N | cut -c1); sleep 0.05; done"
        fields = [f"f{index}" for index in range(8)]
        self.enroll_device("d0", {"command": command, "fields": fields, "max_age": "1h"})
        self.set_agent_setting("d0", "storage.megabytes", 32)
        self.coordinator = self.start_coordinator()
        self.first_round = round(1e3 * self.get_time())
        self.agent = self.spawn_daemon("d0")
        self.wait_for_devices(1)

    def run_rounds(self, round_count: int) -> None:
        """Posts one label a second until the device has reported `round_count` rounds."""
        while self.get_status()["devices"][0]["rounds"] < round_count:
            label = int(time.time()) % CLASS_COUNT
            run_coordinator("label", self.directory, label, "--last", "50ms")
            time.sleep(1)


def benchmark_stores(sandbox: Sandbox, scale: int) -> Iterator[Measurement]:
    site = HighRateSite(sandbox)
    site.run_rounds(50_000 * scale)
    for process in (site.agent, site.coordinator):
        process.terminate()
        process.wait()
    export = ["export", site.directory, "--out", sandbox.directory / "export"]
    yield measure_coordinator("`export`, 50,000 stored rounds", *export)
    span = ["--from", site.first_round, "--to", site.first_round + 10_000]
    yield measure_coordinator("`export` of a fixed range, the same", *export, *span)
    yield measure_coordinator("`status` with no daemon, the same", "status", site.directory)
    coordinator = site.start_coordinator()
    yield measure_daemon("a restart, the same", coordinator)

    last_round = site.request_json("/predictions")[0]["round"]
    query = f"?start={last_round - 1_000}&end={last_round}"
    paths = ["/status", "/trend", "/metrics", f"/timeline{query}", f"/labels{query}"]
    description = "ten loads of the dashboard's data, the same"
    yield measure_requests(description, site, coordinator, paths)
    query = f"?start={site.first_round}&end={last_round}"
    paths = [f"/slices{query}&top=3", f"/summary{query}&step={100 * scale}"]
    paths += [f"/predictions?from={site.first_round}&to={last_round}"]
    description = "ten `/slices`, `/summary` and `/predictions` over all of them"
    yield measure_requests(description, site, coordinator, paths)
    backup = ["backup", site.directory, sandbox.directory / "backup"]
    yield measure_operation("`backup`, the same", coordinator, *backup)

    yield measure_label_file(site, coordinator, row_count=10_000 * scale)
    for edit in (["rename", 0, "idle"], ["merge", 1, 2], ["delete", 3]):
        description = f"`class {edit[0]}` among those labels, and training"
        yield measure_training(description, site, coordinator, "class", site.directory, *edit)
    span = ["--from", site.first_round, "--to", site.first_round + 20_000 * scale]
    description = "`label --clear`, 20,000 rounds"
    yield measure_operation(description, coordinator, "label", site.directory, "--clear", *span)


def measure_training(
    description: str, site: Site, coordinator: Process, *arguments: object
) -> Measurement:
    """Measures a command, and the daemon until it has finished a training job."""

    def count_jobs() -> int:
        refusals = site.sandbox.read_events(COORDINATOR, "update_refused")
        return int(site.request_json("/status")["model_version"]) + len(refusals)

    job_count, baseline_seconds = count_jobs(), get_cpu_seconds(coordinator)
    client = measure_coordinator(description, *arguments)
    wait_until(lambda: count_jobs() > job_count, "a training job")
    return add_measurements(client, measure_daemon(description, coordinator, baseline_seconds))


def measure_label_file(site: HighRateSite, coordinator: Process, row_count: int) -> Measurement:
    path = site.sandbox.directory / "labels.csv"
    timestamps = (site.first_round + 2_000 + 4 * index for index in range(row_count))
    rows = (f"{timestamp},{timestamp // 1000 % CLASS_COUNT}\n" for timestamp in timestamps)
    path.write_text("time,label\n" + "".join(rows))
    description = "`label --file`, 10,000 rows, and training on them"
    return measure_training(description, site, coordinator, "label", site.directory, "--file", path)


def benchmark_recall(sandbox: Sandbox, scale: int) -> Iterator[Measurement]:
    site, round_count = HighRateSite(sandbox, speed=2), 5_000

    def count_recalled() -> int:
        return int(site.request_json("/status")["devices"][0]["slices"].get("requested", 0))

    def recall_unless_answered(start: int, initial_count: int) -> bool:
        """A lost device gets no recall, and an overloaded one has no slices for some rounds."""
        is_answered = count_recalled() - initial_count >= round_count / 2
        if not is_answered:
            run_coordinator("recall", site.directory, "--from", start, "--to", start + round_count)
        return is_answered

    first_round = round(1e3 * site.get_time()) + round_count
    for start in range(first_round, first_round + round_count * scale, round_count):
        site.sleep_until((start + 2 * round_count) / 1e3)
        wait_until(partial(recall_unless_answered, start, count_recalled()), "a recall", interval=1)
    yield measure_daemon("the coordinator, 5,000 rounds and their `recall`", site.coordinator)
    yield measure_daemon("the agent, the same", site.agent)


def benchmark_new_features(sandbox: Sandbox, scale: int) -> Iterator[Measurement]:
    site = HighRateSite(sandbox)
    site.agent.terminate()
    site.agent.wait()
    fields = [f"new{index}" for index in range(5 * scale)]
    command = f"while :; do shuf -rn {len(fields)} -i 0-99 | paste -sd,; sleep 0.1; done"
    site.append_source("d0", {"command": command, "fields": fields, "max_age": "1h"})
    site.spawn_daemon("d0")

    def label_and_check_model() -> bool:
        site.request_json("/labels", {"label": str(int(time.time()) % CLASS_COUNT), "last": "50ms"})
        return fields[-1] in (site.export_data() / "model/model.json").read_text()

    wait_until(label_and_check_model, "a model with the new features", interval=1)
    yield measure_daemon("the coordinator, while a device gains 5 features", site.coordinator)


def benchmark_long_run(sandbox: Sandbox, scale: int) -> Iterator[Measurement]:
    site = HighRateSite(sandbox, "storage.megabytes = 64\ntraining.replay_megabytes = 1")
    site.run_rounds(1_000_000 * scale)
    yield measure_daemon("the coordinator, a million rounds", site.coordinator)
    yield measure_daemon("the agent, a million rounds", site.agent)
