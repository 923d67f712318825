"""The commands that read a recording: `simulate`, `compare` and `init`."""

from collections.abc import Iterator

from harness.paths import COORDINATOR_BINARY
from harness.sandbox import Sandbox

from .measurement import Measurement, measure_command, measure_coordinator
from .tables import LOG_RATE, generate_logs, generate_long_table, generate_table

VIBRATION_FEATURES = "kurtosis,skewness,crest,peak-to-peak,bands:8,envelope:4,velocity"


def benchmark_replays(sandbox: Sandbox, scale: int) -> Iterator[Measurement]:
    def measure_simulation(size: str, row_count: int = 2_000, **shape: int) -> Measurement:
        table = generate_table(sandbox, row_count, **shape)
        return measure_coordinator(f"`simulate`, {size}", "simulate", "--json", "--data", table)

    yield measure_simulation("10,000 rows", row_count=10_000 * scale)
    yield measure_simulation("4 devices", device_count=4 * scale)
    yield measure_simulation("40 features a device", feature_count=40 * scale)
    yield measure_simulation("5 classes", class_count=5 * scale)

    options = ["--study", "rivals", "--seeds", 1, "--out", sandbox.directory / "comparison"]
    table = generate_table(sandbox, 2_000 * scale)
    yield measure_coordinator("`compare`, 2,000 rows", "compare", *options, "--data", table)

    init = ["init", "--data", generate_table(sandbox, 20_000 * scale)]
    yield measure_coordinator("`init --data`, 20,000 rows", *init, sandbox.directory / "plain")
    init += ["--period", "1s", "--features", "mean,sd,min,max,band:5-20"]
    yield measure_coordinator("the same, with window features", *init, sandbox.directory / "window")


def benchmark_recordings(sandbox: Sandbox, scale: int) -> Iterator[Measurement]:
    # Training is shortened, so that reading the input dominates.
    config = sandbox.directory / "short.toml"
    config.write_text("training.first_steps = 50")
    simulate = ["simulate", "--json", "--config", config]

    logs, spans = generate_logs(sandbox, seconds=300 * scale)
    options = ["--data", logs, "--labels", spans, "--period", "1s", "--rate", LOG_RATE]
    options += ["--features", VIBRATION_FEATURES, "--predictions", sandbox.directory / "out.csv"]
    description = "`simulate`, two logs of 300,000 samples, with `--labels` and vibration features"
    yield measure_coordinator(description, *simulate, *options)

    options = ["--data", "-", "--key", "node", "--timezone", "Europe/Berlin"]
    description = "`simulate`, a long table of 20,000 rows on standard input"
    with generate_long_table(sandbox, 5_000 * scale).open("rb") as table:
        yield measure_command(description, COORDINATOR_BINARY, *simulate, *options, stdin=table)
