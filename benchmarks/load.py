"""Measures one fleet of simulated devices at ten rounds a second, all on one machine.

Run it with `scripts/check load`. It fails only if the fleet does not start.
"""

import argparse
from statistics import mean

from crowd import format_latencies, generate_centres, run_load
from harness.sandbox import create_temporary_sandbox
from harness.site import Site

ROUNDS_PER_SECOND = 10
# With `max_delay` under two periods, each frame has one round.
SETTINGS = 'rounds = { period = "100ms", max_delay = "199ms" }'


def run_benchmark(device_count: int, seconds: int) -> dict[str, object]:
    with create_temporary_sandbox() as sandbox:
        site, centres = Site(sandbox, SETTINGS), generate_centres(device_count)
        period = 1000 // ROUNDS_PER_SECOND
        result = run_load(
            site, ["home"], centres, seconds, period_milliseconds=period, label_interval=1
        )
        dropped = site.get_status()["dropped"]

    predictions, round_count = result.predictions, seconds * ROUNDS_PER_SECOND
    # A round without a prediction counts as wrong.
    half_count = round_count // 2
    correct_count = sum(e["is_correct"] for e in predictions if e["round"] >= half_count)
    absent_fraction = mean(entry["absent_count"] for entry in predictions) / device_count
    return {
        "devices": f"{device_count}, for {seconds} s after all had weights",
        "rounds predicted": f"{len(predictions)} of {round_count}",
        "uplink messages a second": f"{result.uplink_count / seconds:.0f}",
        "devices absent from predictions": f"{absent_fraction:.2%}",
        "model versions": len({entry["model_version"] for entry in predictions}),
        "accuracy in the second half": f"{correct_count / half_count:.1%}",
        "latency from the round's end": format_latencies([e["latency"] for e in predictions]),
        "coordinator's CPU": f"{result.cpu_cores:.2f} cores",
        "coordinator's peak memory": f"{result.peak_megabytes:.0f} MB",
        "dropped": dropped or "nothing",
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/check load", description=__doc__)
    parser.add_argument("devices", type=int, nargs="?", default=1000)
    parser.add_argument("seconds", type=int, nargs="?", default=120)
    arguments = parser.parse_args()
    for name, value in run_benchmark(arguments.devices, arguments.seconds).items():
        print(f"{name:32} {value}")


if __name__ == "__main__":
    main()
