"""Replays the benchmark tables under several policies, and prints the means of seeds as Markdown.

Usage: policies.py COORDINATOR DATA_DIRECTORY SECTION...
"""

import json
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from os import cpu_count
from pathlib import Path
from statistics import fmean

SEEDS = range(3)
TABLES = ["har", "sports", "gas", "cwru", "hydraulic-pump", "hydraulic-valve", "occupancy"]
SCARCE_LABELS = ("--label-delay=100", "--label-share=0.1")
GATE_COMPONENTS = ["head-change", "fused-change", "feature-change", "variance"]
DELTA_THRESHOLDS = [0.001, 0.003, 0.01]


@dataclass(frozen=True)
class Variant:
    name: str
    options: tuple[str, ...] = ()
    sampling: str = ""
    """The content of `[sampling]` in the settings file."""


def build_policy(policy: str, *options: str) -> Variant:
    return Variant(f"`{policy}`", (f"--policy={policy}", *options))


def list_gate_variants() -> list[Variant]:
    ablations = [
        Variant(f"without `{name}`", (), f"without = ['{name}']") for name in GATE_COMPONENTS
    ]
    only_features = "without = ['head-change', 'fused-change']\n"
    return ablations + [
        Variant(f"send-on-delta at {threshold}", (), f"{only_features}threshold = {threshold}")
        for threshold in DELTA_THRESHOLDS
    ]


COMMON_POLICIES = ["adaptive", "passive-compact", "passive"]
SECTIONS = {
    "default": (TABLES, [build_policy(policy) for policy in COMMON_POLICIES]),
    "scarce": (
        TABLES,
        [build_policy(policy, *SCARCE_LABELS) for policy in ["adaptive", "passive"]],
    ),
    "gate": (["har", "hydraulic-valve"], list_gate_variants()),
    "numbers": (["air", "taxi"], [build_policy(policy) for policy in COMMON_POLICIES]),
    "unordered": (
        ["mnist"],
        [build_policy(policy, "--frame-rounds=50") for policy in ["adaptive", "passive"]],
    ),
}


def run_replay(coordinator: str, table: Path, variant: Variant, seed: int) -> dict[str, float]:
    with tempfile.NamedTemporaryFile("w", suffix=".toml") as settings:
        print(f"[sampling]\n{variant.sampling}", file=settings, flush=True)
        options = [
            f"--data={table}",
            f"--config={settings.name}",
            f"--seed={seed}",
            *variant.options,
        ]
        command = [coordinator, "simulate", "--json", *options]
        report = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
    if report["live_mae"] is None:
        scores = {"Live %": 100 * report["live_accuracy"], "Live ECE": report["live_ece"]}
    else:
        scores = {"Live MAE": report["live_mae"], "Coverage %": 100 * report["live_coverage_90"]}
    return scores | {
        "Wire bytes": report["wire_bytes_per_device_round"],
        "JSON bytes": report["json_wire_bytes_per_device_round"],
        "Rounds per message": report["rounds"] * len(report["devices"]) / report["messages"],
        "Raw / MQTT bytes": report["raw_bytes"]
        / (report["uplink_bytes"] + report["downlink_bytes"]),
    }


def print_section(coordinator: str, data_directory: Path, section: str) -> None:
    tables, variants = SECTIONS[section]
    with ThreadPoolExecutor(cpu_count()) as pool:
        rows = {
            (table, variant.name): [
                pool.submit(
                    run_replay, coordinator, data_directory / f"{table}.csv.gz", variant, seed
                )
                for seed in SEEDS
            ]
            for table in tables
            for variant in variants
        }
        for index, ((table, name), futures) in enumerate(rows.items()):
            runs = [future.result() for future in futures]
            if index == 0:
                print(f"\n### {section}\n\n| Table | Policy | {' | '.join(runs[0])} |")
                print("|---|---|" + "--:|" * len(runs[0]))
            means = (f"{fmean(run[key] for run in runs):.4g}" for key in runs[0])
            print(f"| {table} | {name} | {' | '.join(means)} |", flush=True)


if __name__ == "__main__":
    for section_name in sys.argv[3:]:
        print_section(sys.argv[1], Path(sys.argv[2]), section_name)
