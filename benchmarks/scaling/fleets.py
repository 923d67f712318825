"""The commands and requests of a site with many fleets. `scripts/check fleets` adds devices."""

from collections.abc import Iterator

from harness.sandbox import Sandbox
from harness.site import Site
from harness.timing import wait_until

from .measurement import (
    Measurement,
    measure_coordinator,
    measure_daemon,
    measure_operation,
    measure_requests,
)
from .tables import generate_table

DEVICE_COUNT = 4


def benchmark_fleets(sandbox: Sandbox, scale: int) -> Iterator[Measurement]:
    table = generate_table(sandbox, 10_000, DEVICE_COUNT)
    site = Site(sandbox, init_arguments=["--data", table, "--period", "1s"])
    token, names = site.enroll_operator(), [f"room-{index}" for index in range(50 * scale)]
    fleet = ["fleet", site.directory]
    add = [*fleet, "add", *names, "--from", site.name]
    yield measure_coordinator("`fleet add --from`, 50 fleets", *add)
    file = sandbox.directory / "boards.csv"
    rows = (f"{name},d{index}\n" for name in names for index in range(DEVICE_COUNT))
    file.write_text("fleet,name\n" + "".join(rows))
    enroll = ["enroll", site.directory, "--file", file]
    yield measure_coordinator("`enroll --file`, their 200 boards", *enroll)
    yield measure_coordinator("`status` with no daemon, the same", "status", site.directory)

    coordinator = site.start_coordinator()

    def is_started() -> bool:
        return all(entry["model_version"] for entry in site.get_overview(token).values())

    wait_until(is_started, "every fleet", timeout=300, interval=1)
    yield measure_daemon("a start, the same", coordinator)
    for path in ("/fleets", "/metrics"):
        yield measure_requests(f"ten `{path}`, the same", site, coordinator, [path], token)
    backup = sandbox.directory / "removed"
    operations = {
        "`enroll` of one board": ["enroll", site.directory, "spare", "--fleet", names[0]],
        "`fleet restart` of one": [*fleet, "restart", names[0]],
        "`fleet remove` of one": [*fleet, "remove", names[0], backup],
        "`fleet restore` of one": [*fleet, "restore", backup],
        "`backup` of all": ["backup", site.directory, sandbox.directory / "backup"],
    }
    for description, arguments in operations.items():
        yield measure_operation(f"{description}, the same", coordinator, *arguments)
