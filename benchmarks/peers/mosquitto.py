"""Race the embedded broker against Mosquitto at QoS 1, and print the ratios.

The load generator is crates/broker/examples/throughput.rs, which starts and drives both.
"""

import argparse
import os
import shutil
import subprocess
import sys


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("programs", help="the directory that contains examples/throughput")
    args = parser.parse_args()
    os.environ["PATH"] += os.pathsep + "/usr/sbin"  # Where Debian puts it.
    if shutil.which("mosquitto") is None:
        sys.exit("scripts/bench: mosquitto is not installed")
    usage = subprocess.run(["mosquitto", "-h"], capture_output=True, text=True, check=False).stdout
    print(f"\n{usage.splitlines()[0]}\n", flush=True)
    subprocess.run([os.path.join(args.programs, "examples", "throughput")], check=True)


if __name__ == "__main__":
    main()
