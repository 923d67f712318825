"""Measures many fleets of simulated devices on one coordinator with default settings.

Run it with `scripts/check fleets`. Each fleet has 10 devices at one round a second, starts from the
model of the first, and has one span in ten labelled. It exits with 1 if a figure misses its limit.
"""

import argparse
import random
import sys
from collections import defaultdict
from statistics import mean

from crowd import CLASS_COUNT, Centres, LoadResult, format_latencies, generate_centres, run_load
from harness.processes import run_coordinator
from harness.sandbox import create_temporary_sandbox
from harness.site import Site
from harness.tables import write_table

DEVICE_COUNT = 10
LABEL_INTERVAL = 10
TRAINING_ROUNDS, SPAN_ROUNDS = 720, 40
MAX_DELAY_SECONDS = 5
MIN_PUNCTUAL_FRACTION = 0.99
MAX_MEGABYTES = 2000
MAX_WRITTEN_MEGABYTES_PER_SECOND = 5

# A name, its formatted value, and whether that is within its limit.
Figure = tuple[str, str, bool]


def generate_training_rows(centres: Centres) -> list[dict[str, str]]:
    rng, rows = random.Random(1), []
    for index in range(TRAINING_ROUNDS):
        label = index // SPAN_ROUNDS % CLASS_COUNT
        cells = {
            f"{name}.f{feature}": f"{rng.gauss(centre):.3f}"
            for name, classes in centres.items()
            for feature, centre in enumerate(classes[label])
        }
        rows.append(cells | {"label": str(label)})
    return rows


def run_benchmark(fleet_count: int, seconds: int) -> LoadResult:
    centres = generate_centres(DEVICE_COUNT)
    fleets = ["home", *(f"fleet-{index}" for index in range(1, fleet_count))]
    with create_temporary_sandbox() as sandbox:
        table = write_table(sandbox.directory / "table.csv", generate_training_rows(centres))
        site = Site(sandbox, init_arguments=["--data", table])
        if fleet_count > 1:
            run_coordinator("fleet", site.directory, "add", *fleets[1:], "--from", "home")
        return run_load(
            site, fleets, centres, seconds, period_milliseconds=1000, label_interval=LABEL_INTERVAL
        )


def list_figures(result: LoadResult, fleet_count: int, seconds: int) -> list[Figure]:
    predictions, expected_count = result.predictions, fleet_count * seconds
    predicted_count = len({(entry["fleet"], entry["round"]) for entry in predictions})
    latencies = [entry["latency"] for entry in predictions]
    punctual_fraction = mean(latency <= MAX_DELAY_SECONDS for latency in latencies)
    absent_fraction = mean(entry["absent_count"] for entry in predictions) / DEVICE_COUNT
    versions = defaultdict(set)
    for entry in predictions:
        versions[entry["fleet"]].add(entry["model_version"])
    new_model_counts = [len(fleet_versions) - 1 for fleet_versions in versions.values()]
    retrained_count = sum(count > 0 for count in new_model_counts)
    megabytes, written = result.peak_megabytes, result.written_bytes_per_second / 1e6
    return [
        ("fleets", f"{fleet_count} of {DEVICE_COUNT} devices, for {seconds} s", True),
        ("start, until all had weights", f"{result.start_seconds:.0f} s", True),
        ("uplink messages a second", f"{result.uplink_count / seconds:.0f}", True),
        ("devices absent from predictions", f"{absent_fraction:.2%}", True),
        ("accuracy", f"{mean(entry['is_correct'] for entry in predictions):.1%}", True),
        ("latency from the round's end", format_latencies(latencies), True),
        ("coordinator's CPU", f"{result.cpu_cores:.2f} cores", True),
        (
            "new models",
            f"{sum(new_model_counts)}, in {retrained_count} fleets",
            retrained_count > 0,
        ),
        (
            "rounds predicted",
            f"{predicted_count} of {expected_count}, {len(predictions) - predicted_count} twice",
            len(predictions) == predicted_count == expected_count,
        ),
        (
            "within rounds.max_delay",
            f"{punctual_fraction:.2%}",
            punctual_fraction >= MIN_PUNCTUAL_FRACTION,
        ),
        ("coordinator's peak memory", f"{megabytes:.0f} MB", megabytes <= MAX_MEGABYTES),
        (
            "coordinator's disk writes",
            f"{written:.2f} MB a second",
            0 < written <= MAX_WRITTEN_MEGABYTES_PER_SECOND,
        ),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/check fleets", description=__doc__)
    parser.add_argument("fleets", type=int, nargs="?", default=1000)
    parser.add_argument("seconds", type=int, nargs="?", default=120)
    arguments = parser.parse_args()
    result = run_benchmark(arguments.fleets, arguments.seconds)
    figures = list_figures(result, arguments.fleets, arguments.seconds)
    for name, value, is_met in figures:
        print(f"{name:32} {value}{'' if is_met else '   MISSED'}")
    sys.exit(not all(is_met for _, _, is_met in figures))


if __name__ == "__main__":
    main()
