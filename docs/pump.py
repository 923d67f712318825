"""A simulated pump, for the worked example in recordings.md.

pump.py record          writes logs/motor.csv, logs/housing.csv and spans.csv
pump.py DEVICE STATE    prints the live readings of `motor` or `housing` in one state
"""

import itertools
import math
import random
import signal
import sys
import time
from datetime import UTC, datetime
from pathlib import Path

STATES = ("off", "running", "worn")
RATES = {"motor": 1000.0, "housing": 0.2}
SPAN_SECONDS = 20
SPAN_COUNT = 30
START_TIME = 1_773_478_800


def simulate_reading(device: str, state: str, seconds: float) -> str:
    if device == "housing":
        return f"{random.gauss(24 if state == 'off' else 41, 1):.1f}"
    rotation = 0 if state == "off" else math.sin(math.tau * 25 * seconds)
    impacts = math.exp(-300 * (seconds % 0.027)) * math.sin(math.tau * 350 * seconds)
    return f"{rotation + (impacts if state == 'worn' else 0) + random.gauss(0, 0.1):.3f}"


def format_time(seconds: float) -> str:
    return datetime.fromtimestamp(START_TIME + seconds, UTC).strftime("%Y-%m-%d %H:%M:%S")


def write_recording() -> None:
    random.seed(0)
    logs = {"motor": ["timestamp,accel"], "housing": ["Time;temperature"]}
    for device, rate in RATES.items():
        for sample in range(round(SPAN_COUNT * SPAN_SECONDS * rate)):
            seconds = sample / rate
            state = STATES[int(seconds // SPAN_SECONDS) % len(STATES)]
            reading = simulate_reading(device, state, seconds)
            if device == "motor":
                logs[device].append(f"{START_TIME * 1000 + sample},{reading}")
            else:
                logs[device].append(
                    f"{format_time(seconds)};{-127 if sample % 50 == 9 else reading}"
                )
        Path("logs").mkdir(exist_ok=True)
        Path(f"logs/{device}.csv").write_text("\n".join([*logs[device], ""]))
    bounds = itertools.pairwise(format_time(span * SPAN_SECONDS) for span in range(SPAN_COUNT + 1))
    spans = zip(bounds, itertools.cycle(STATES))
    rows = "".join(f"{start},{end},{state}\n" for (start, end), state in spans)
    Path("spans.csv").write_text(f"from,to,label\n{rows}")


def print_readings(device: str, state: str) -> None:
    start_time = time.monotonic()
    for sample in itertools.count():
        seconds = sample / RATES[device]
        time.sleep(max(0, start_time + seconds - time.monotonic()))
        print(simulate_reading(device, state, seconds))


if __name__ == "__main__":
    if sys.argv[1:] == ["record"]:
        write_recording()
    elif len(sys.argv) == 3 and sys.argv[1] in RATES and sys.argv[2] in STATES:
        # Exit without a traceback when the agent closes the pipe.
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        print_readings(sys.argv[1], sys.argv[2])
    else:
        sys.exit(__doc__)
