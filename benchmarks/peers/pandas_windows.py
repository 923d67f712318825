"""Times reading and windowing a raw recording against pandas, and prints the ratio.

The input is simulated: three axes at 10 kHz as CSV, with Unix times in microseconds. Both sides
compute the mean and standard deviation per second, and their results must agree. The pandas side
is `read_csv` with the C parser and explicit types, followed by `groupby`; its import is not timed.
"""

import argparse
import json
import os
import subprocess
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import NDArray

RATE = 10_000
START_SECONDS = 1_767_225_600
# The samples repeat after this many seconds, which makes the file quick to write.
PATTERN_SECONDS = 10
VIBRATION_FEATURES = (
    "mean,sd,rms,peak-to-peak,crest,skewness,kurtosis,bands:8,envelope:8,band:10-100,velocity"
)


@dataclass
class Measurement:
    cpu_seconds: float
    peak_megabytes: float
    features: NDArray[np.float64]


def write_recording(directory: Path, seconds: int) -> None:
    generator = np.random.default_rng(0)
    blocks = []
    for _ in range(PATTERN_SECONDS):
        samples = generator.normal([0, 0, 9.81], 1, (RATE, 3))
        rows = (f"@{i * 100:06},{x:.4f},{y:.4f},{z:.4f}\n" for i, (x, y, z) in enumerate(samples))
        blocks.append("".join(rows))
    with (directory / "motor.csv").open("w") as file:
        file.write("time,motor.x,motor.y,motor.z\n")
        for second in range(seconds):
            file.write(blocks[second % PATTERN_SECONDS].replace("@", str(START_SECONDS + second)))
    span = f"{START_SECONDS},{START_SECONDS + seconds}"
    (directory / "spans.csv").write_text(f"from,to,label\n{span},running\n")


def measure_reticent(binary: Path, directory: Path, features: str) -> Measurement:
    options = ["--labels=spans.csv", "--period=1s", f"--features={features}", "--rows=1000000"]
    # The peak memory of a direct child would include that of this process before `exec`.
    peak_kibibytes = 0
    with tempfile.TemporaryFile("w+") as output:
        process = subprocess.Popen(
            [binary, "motor.csv", *options], cwd=directory, stdout=output, stderr=subprocess.DEVNULL
        )
        while not (result := os.wait4(process.pid, os.WNOHANG))[0]:
            status = Path(f"/proc/{process.pid}/status").read_text().partition("VmHWM:")[2]
            peak_kibibytes = int(status.split()[0]) if status else peak_kibibytes
            time.sleep(0.02)
        process.returncode = os.waitstatus_to_exitcode(result[1])
        if process.returncode:
            raise subprocess.CalledProcessError(process.returncode, process.args)
        output.seek(0)
        rows = [json.loads(line[line.index("[") :]) for line in output.readlines()[1:]]
    usage = result[2]
    return Measurement(usage.ru_utime + usage.ru_stime, peak_kibibytes * 1024 / 1e6, np.array(rows))


def measure_pandas(directory: Path) -> Measurement:
    start = time.process_time()
    types = {"time": "int64", "motor.x": "float64", "motor.y": "float64", "motor.z": "float64"}
    frame = pd.read_csv(directory / "motor.csv", dtype=types)
    groups = frame.groupby(frame.pop("time") // 1_000_000)
    features = np.stack([groups.mean(), groups.std(ddof=0)], axis=-1).reshape(-1, 6)
    cpu_seconds = time.process_time() - start
    peak_kibibytes = int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
    return Measurement(cpu_seconds, peak_kibibytes * 1024 / 1e6, features)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary_directory", type=Path)
    parser.add_argument("--seconds", type=int, default=3600, help="the length of the recording")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    binary = arguments.binary_directory.resolve() / "examples/read_table"
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        write_recording(directory, arguments.seconds)
        pairs = [
            (measure_reticent(binary, directory, "mean,sd"), measure_pandas(directory))
            for _ in range(arguments.repeats)
        ]
        vibration = measure_reticent(binary, directory, VIBRATION_FEATURES)
    ours, peer = (min(runs, key=lambda run: run.cpu_seconds) for runs in zip(*pairs, strict=True))
    np.testing.assert_allclose(ours.features, peer.features, rtol=1e-6, atol=1e-7)

    print(f"{arguments.seconds} s of three axes at {RATE} Hz, best of {arguments.repeats}\n")
    print("| reader | CPU s | peak MB |\n|---|---|---|")
    for title, run in [
        ("Reticent, mean and sd", ours),
        (f"pandas {pd.__version__}, mean and sd", peer),
        ("Reticent, all vibration features", vibration),
    ]:
        print(f"| {title} | {run.cpu_seconds:.2f} | {run.peak_megabytes:.0f} |")
    print(f"\nReticent is {peer.cpu_seconds / ours.cpu_seconds:.2f} times as fast as pandas.")


if __name__ == "__main__":
    main()
