"""Measures the CPU time and peak memory of each feature, on simulated input at two sizes.

Run it with `scripts/check wide`. It needs GNU time. `ten_million_rounds` takes 15 minutes, and runs
only when it is named.
"""

import argparse

from harness.sandbox import create_temporary_sandbox
from scaling.fleets import benchmark_fleets
from scaling.inference import benchmark_infer
from scaling.integrations import benchmark_alerts, benchmark_broker
from scaling.measurement import Benchmark, Measurement
from scaling.replays import benchmark_recordings, benchmark_replays
from scaling.sources import benchmark_sources
from scaling.stores import (
    benchmark_long_run,
    benchmark_new_features,
    benchmark_recall,
    benchmark_stores,
)

DEFAULT_BENCHMARKS: dict[str, Benchmark] = {
    "infer": benchmark_infer,
    "replays": benchmark_replays,
    "recordings": benchmark_recordings,
    "sources": benchmark_sources,
    "stores": benchmark_stores,
    "recall": benchmark_recall,
    "new_features": benchmark_new_features,
    "alerts": benchmark_alerts,
    "broker": benchmark_broker,
    "fleets": benchmark_fleets,
}
BENCHMARKS = DEFAULT_BENCHMARKS | {"ten_million_rounds": benchmark_long_run}


def run_benchmark(name: str, scale: int) -> list[Measurement]:
    with create_temporary_sandbox() as sandbox:
        return list(BENCHMARKS[name](sandbox, scale))


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/check wide", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="BENCHMARK", help=", ".join(BENCHMARKS))
    names = parser.parse_args().names or list(DEFAULT_BENCHMARKS)
    if unknown := set(names) - set(BENCHMARKS):
        parser.error(f"unknown benchmarks {sorted(unknown)}: expected any of {list(BENCHMARKS)}")
    print("| Work | CPU seconds | At 10 times the size | Peak MB | At 10 times the size |")
    print("|---|--:|--:|--:|--:|")
    for name in names:
        for small, large in zip(run_benchmark(name, 1), run_benchmark(name, 10), strict=True):
            print(
                f"| {small.description} | {small.cpu_seconds:.2f} | {large.cpu_seconds:.2f}"
                f" | {small.peak_megabytes:.0f} | {large.peak_megabytes:.0f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
