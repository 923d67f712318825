"""Options, markers, reporting and fixtures shared by all system tests."""

import os
import tomllib
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import pytest

pytest.register_assert_rewrite("harness")

from harness.fleet import FAST_SETTINGS, Fleet  # noqa: E402
from harness.release import docker  # noqa: E402
from harness.sandbox import Sandbox  # noqa: E402
from harness.site import Site  # noqa: E402

CASE_ALIASES = Path(__file__).parent / "faults/aliases.toml"
MAX_REPORTED_LOGS = 10
MAX_REPORTED_LINES = 5
MAX_LINE_LENGTH = 400


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--quick", action="store_true", help="shorten long tests; deselect slow ones")
    parser.addoption(
        "--case", action="append", default=[], metavar="NAME", help="run only test_NAME"
    )


def get_case_name(item: pytest.Item) -> str:
    return item.name.partition("[")[0].removeprefix("test_")


# Must precede xdist's hook, which reads the `xdist_group` markers.
@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    aliases = tomllib.loads(CASE_ALIASES.read_text())
    requested = {aliases.get(name, name) for name in config.getoption("case")}
    available = set(map(get_case_name, items))
    if unknown := requested - available:
        message = f"unknown cases {sorted(unknown)}: expected any of {sorted(available)}"
        raise pytest.UsageError(message)

    def is_selected(item: pytest.Item) -> bool:
        if requested:
            return get_case_name(item) in requested
        return not (config.getoption("quick") and item.get_closest_marker("slow"))

    config.hook.pytest_deselected(items=[item for item in items if not is_selected(item)])
    items[:] = filter(is_selected, items)
    for item in items:
        if item.get_closest_marker("cpu_bound"):
            item.add_marker(pytest.mark.xdist_group("cpu_bound"))


def pytest_runtest_setup(item: pytest.Item) -> None:
    if item.get_closest_marker("root") and os.geteuid() != 0:
        pytest.skip("needs root privileges")
    if item.get_closest_marker("docker") and not docker.is_running():
        pytest.skip("needs a running Docker engine")


def fail_if_skipped_in_ci(report: pytest.TestReport | pytest.CollectReport) -> None:
    if report.skipped and os.environ.get("CI"):
        report.outcome = "failed"
        report.longrepr = f"a skip is a failure when CI is set: {report.longrepr}"


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report() -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
    report = yield
    fail_if_skipped_in_ci(report)
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(
    item: pytest.Item,
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    """Adds the last lines of the sandbox's logs to the report of a failure."""
    report = yield
    fail_if_skipped_in_ci(report)
    if report.failed and (sandbox := getattr(item, "funcargs", {}).get("sandbox")):
        for log in sorted(sandbox.directory.rglob("*.log"))[:MAX_REPORTED_LOGS]:
            lines = log.read_text(errors="replace").splitlines()[-MAX_REPORTED_LINES:]
            report.sections.append((str(log), "\n".join(line[:MAX_LINE_LENGTH] for line in lines)))
    return report


def pytest_terminal_summary(terminalreporter: pytest.TerminalReporter) -> None:
    lines = [
        f"{report.head_line}: {value} ({report.duration:.0f} s)"
        for report in terminalreporter.getreports("passed")
        for name, value in report.user_properties
        if name == "measurement"
    ]
    if lines:
        terminalreporter.section("measurements")
        terminalreporter.line("\n".join(line[:MAX_LINE_LENGTH] for line in lines))


@pytest.fixture
def is_quick(pytestconfig: pytest.Config) -> bool:
    return bool(pytestconfig.getoption("quick"))


@pytest.fixture
def record_measurement(request: pytest.FixtureRequest) -> Callable[[str], None]:
    """Records a line for the terminal summary and the JUnit report."""
    return lambda text: request.node.user_properties.append(("measurement", text))


@pytest.fixture
def sandbox(tmp_path: Path) -> Iterator[Sandbox]:
    """A temporary directory. Processes started through it are killed when the test ends."""
    with ExitStack() as cleanup:
        yield Sandbox(tmp_path, cleanup)


@pytest.fixture
def create_site(sandbox: Sandbox) -> Callable[..., Site]:
    """Initialises a `Site` from the arguments of its constructor. Starts no process."""
    return partial(Site, sandbox)


@pytest.fixture
def create_fleet(sandbox: Sandbox) -> Callable[..., Fleet]:
    """Initialises a `Fleet` from the arguments of its constructor. Starts no process."""
    return partial(Fleet, sandbox)


@pytest.fixture
def fleet(sandbox: Sandbox) -> Fleet:
    """A running coordinator with `FAST_SETTINGS`, and the agents `a`, `b` and `c`."""
    return Fleet(sandbox, FAST_SETTINGS).start()
