"""A site's first fault on the dashboard, and the dashboard over a long history."""

import re
import sqlite3
import time
from contextlib import closing, suppress
from pathlib import Path

import pytest
from playwright.sync_api import expect

from harness.dashboard import VIEWPORT_HEIGHT, VIEWPORT_WIDTHS, Dashboard
from harness.processes import get_cpu_seconds
from harness.pump_site import FAULT_FACTOR, PumpSite
from harness.timing import wait_until

# See test_dashboard.py.
pytestmark = pytest.mark.xdist_group("packages")

DAY_ROUNDS = 86_400
ZOOM_BUTTONS = ["1 min", "10 min", "1 h", "6 h", "1 d", "7 d", "30 d"]
MARKUP_CLASS = "<i>worn bearing"


def get_selected_rounds(dashboard):
    """Returns the selected span, as the request that clears its labels has it."""
    with dashboard.page.expect_request(lambda request: request.method == "POST") as request_info:
        dashboard.page.get_by_role("button", name="Clear labels").click()
    expect(dashboard.page.locator("#selection")).to_be_hidden()
    rounds = request_info.value.post_data_json["rounds"]
    return range(rounds["start"], rounds["end"])


def assert_fault_is_shown(dashboard):
    page = dashboard.page
    expect(page.locator("#alerts h2")).to_have_text("Unfamiliar readings on bearing")
    expect(page.locator("#alerts .reason")).to_contain_text(re.compile(r"bearing\.rms is .*usual"))
    expect(page.locator("#prediction .headline")).to_have_text("Unfamiliar")
    expect(page.locator("#prediction .bars .name").first).to_have_text("bearing")
    expect(page).to_have_title(re.compile("^Unfamiliar readings"))
    lane = page.locator(".lane.feature").first
    expect(lane.locator("header")).to_contain_text(re.compile(r"bearing\.rmsusually 0\.\d+ to 1\."))
    expect(lane.locator(".readout .warn")).to_be_visible()
    expect(lane.locator(".unusual")).to_be_visible()
    expect(dashboard.get_class_button("normal")).to_be_hidden()
    request = page.locator("#wanted li", has_text="unfamiliar")
    expect(request.first).to_contain_text("Label…")
    expect(request.filter(has_text="normal")).to_have_count(0)


def assert_spans_can_be_selected(dashboard):
    """Selects parts of a view of 600 rounds in each way."""
    page = dashboard.page
    dashboard.drag_mouse(0.8, 0.9)
    assert len(get_selected_rounds(dashboard)) == pytest.approx(60, abs=2)
    for _ in range(3):
        page.locator("#strip").press("Shift+ArrowLeft")
    page.locator("#strip").press("Shift+ArrowRight")
    assert len(get_selected_rounds(dashboard)) == 21
    page.set_viewport_size({"width": VIEWPORT_WIDTHS[0], "height": VIEWPORT_HEIGHT})
    dashboard.drag_finger(0.5, 0.9)
    assert len(get_selected_rounds(dashboard)) == pytest.approx(240, abs=4)
    dashboard.assert_renders("selection")


def assert_span_is_recalled(dashboard, site, rounds):
    def list_states():
        series = site.request_json(f"/slices?start={rounds.start}&end={rounds.stop}&device=motor")
        return set(series["devices"][0]["states"])

    assert list_states() != {"reported"}
    page = dashboard.page
    page.get_by_role("button", name="Enter times").click()
    for label, second in [("Start of the span", rounds.start), ("End of the span", rounds.stop)]:
        # An input omits the seconds of a whole minute.
        local_time = time.strftime("%Y-%m-%dT%H:%M:%S", time.localtime(second))
        page.get_by_label(label).fill(local_time.removesuffix(":00"))
    page.get_by_role("button", name="Select", exact=True).click()
    page.get_by_role("button", name="Recall readings").click()
    expect(page.locator("#toast")).to_contain_text(f"Requested {len(rounds)} rounds")
    wait_until(lambda: list_states() == {"reported"}, "the recalled slices")
    assert site.request_json(f"/labels?start={rounds.start}&end={rounds.stop}") == []


def test_first_fault(sandbox, page):
    site = PumpSite(sandbox)
    site.train_normal()
    dashboard = Dashboard(page, site.dashboard_url)
    expect(page.locator("#prediction .headline")).to_contain_text("normal")
    normal_rounds = site.run_rounds(100)
    expect(page.locator("#alerts")).to_be_hidden()

    site.is_faulty = True
    site.run_rounds(60)
    assert_fault_is_shown(dashboard)
    dashboard.assert_renders("first-fault")
    site.is_faulty = False
    expect(page.locator("#alerts")).to_be_hidden()
    assert_spans_can_be_selected(dashboard)
    assert_span_is_recalled(dashboard, site, normal_rounds[40:])

    page.locator("#alert-history button", has_text="Unfamiliar readings").click()
    expect(page.locator("#unfamiliar-note")).to_be_visible()
    expect(dashboard.get_class_button("normal")).to_be_hidden()
    page.get_by_role("button", name="Use a known class").click()
    expect(dashboard.get_class_button("normal")).to_be_visible()
    dashboard.save_new_class(MARKUP_CLASS)
    expect(page.locator("#toast")).to_contain_text(f"as {MARKUP_CLASS}")
    [alert] = [alert for alert in site.request_json("/alerts") if alert["kind"] == "unfamiliar"]
    rounds = {"start": alert["start_round"], "end": alert["end_round"]}
    assert dashboard.get_recent_labels()[-1] == {"rounds": rounds, "label": MARKUP_CLASS}
    assert page.locator("main i").count() == 0
    dashboard.assert_renders("labelled-fault")


def copy_rounds(connection, source, destination):
    """Fills the rounds of `destination` with repeated copies of the rows of `source`."""
    for table, view in (("evidence", "resolved_evidence"), ("predictions", "predictions")):
        key, *columns = (row[1] for row in connection.execute(f"PRAGMA table_info({table})"))
        # The low 16 bits of the key `id` are the device.
        shift = 16 if key == "id" else 0
        statement = f"""
            INSERT OR REPLACE INTO {table} SELECT {key} + ?, {", ".join(columns)} FROM {view}
            WHERE {key} >= {source.start << shift} AND {key} < {source.stop << shift}"""
        offsets = (((start - source.start) << shift,) for start in destination[:: len(source)])
        connection.executemany(statement, offsets)


def get_event_loop_seconds(process):
    """Returns the CPU time of the runtime's threads. Each query has a thread of another name."""
    nanoseconds = 0
    for thread in Path(f"/proc/{process.pid}/task").iterdir():
        with suppress(FileNotFoundError, ProcessLookupError):
            if (thread / "comm").read_text().startswith("tokio"):
                nanoseconds += int((thread / "schedstat").read_text().split()[0])
    return nanoseconds / 1e9


def store_history(site, day_count):
    """Stores `day_count` days of copied rounds. Returns them, and the one that has a fault."""
    first_round = site.start_time - 100
    site.train_normal()
    normal_rounds = site.run_rounds(120)[20:]
    site.is_faulty = True
    fault_rounds = site.run_rounds(40)[20:21]
    site.is_faulty = False
    site.run_rounds(40)
    site.coordinator.terminate()
    site.coordinator.wait()
    history = range(first_round - day_count * DAY_ROUNDS, first_round)
    fault_round = history[len(history) // 3]
    with closing(sqlite3.connect(site.directory / "state/coordinator.db")) as connection:
        copy_rounds(connection, normal_rounds, history)
        copy_rounds(connection, fault_rounds, range(fault_round, fault_round + 1))
        # As after an upgrade, the coordinator must build the rollups of the stored rounds.
        connection.execute("DELETE FROM rollups")
        connection.commit()
    site.coordinator = site.start_coordinator()
    return history, fault_round


def measure_view_loads(dashboard, coordinator):
    """Returns the maximum elapsed seconds of a view, and its CPU seconds in the daemon and page."""
    session = dashboard.page.context.new_cdp_session(dashboard.page)
    session.send("Performance.enable")

    def get_total_cpu_seconds():
        metrics = session.send("Performance.getMetrics")["metrics"]
        [page_seconds] = [metric["value"] for metric in metrics if metric["name"] == "ProcessTime"]
        return page_seconds + get_cpu_seconds(coordinator)

    elapsed_seconds, cpu_seconds = [], []
    for name in 2 * ZOOM_BUTTONS:
        start_seconds = get_total_cpu_seconds()
        elapsed_seconds.append(dashboard.measure_view_load(name))
        cpu_seconds.append(get_total_cpu_seconds() - start_seconds)
    return max(elapsed_seconds), max(cpu_seconds)


def measure_event_loop_fraction(site, start):
    """Returns the event loop's fraction of the daemon's CPU time during the costliest queries."""
    loop_seconds = get_event_loop_seconds(site.coordinator)
    total_seconds = get_cpu_seconds(site.coordinator)
    for _ in range(10):
        site.request_json(f"/summary?start={start}&end={start + 30_000}")
    loop_seconds = get_event_loop_seconds(site.coordinator) - loop_seconds
    return loop_seconds / (get_cpu_seconds(site.coordinator) - total_seconds)


@pytest.mark.timeout(2400)
def test_long_history(sandbox, page, is_quick, record_measurement):
    """Stores 30 days of rounds, or 1 with --quick, of which one round has a fault."""
    site = PumpSite(sandbox, "storage.megabytes = 4096")
    history, fault_round = store_history(site, day_count=1 if is_quick else 30)
    query = f"?start={history.start}&end={history.stop}&step={len(history)}"

    def is_indexed():
        return all(site.request_json(path + query)["complete"] for path in ("/summary", "/slices"))

    wait_until(is_indexed, "the rollups", timeout=1800, interval=2)
    indexing_seconds = get_cpu_seconds(site.coordinator)
    [summary] = site.request_json(f"/summary{query}")["predictions"]
    assert (summary["total"], summary["unfamiliar"] > 0) == (len(history), True)
    [device] = site.request_json(f"/slices{query}&top=1")["devices"]
    assert device["features"][0]["name"] == "rms"
    assert device["features"][0]["max"][0] > 0.8 * FAULT_FACTOR

    loop_fraction = measure_event_loop_fraction(site, history.start)
    dashboard = Dashboard(page, site.dashboard_url)
    expect(page.locator(".lane.feature")).to_have_count(3)
    elapsed_seconds, cpu_seconds = measure_view_loads(dashboard, site.coordinator)
    record_measurement(
        f"{len(history):,} rounds indexed in {indexing_seconds:.0f} CPU s; the slowest view takes "
        f"{cpu_seconds:.2f} CPU s and {elapsed_seconds:.2f} s; the event loop takes "
        f"{loop_fraction:.0%} of the CPU time during queries"
    )
    assert cpu_seconds < 1
    assert loop_fraction < 0.5

    # In the view of 30 days, the one faulty round is the first unusual value.
    mark = page.locator(".lane.feature .unusual").first
    fraction = mark.evaluate("path => path.getBBox().x / path.viewportElement.clientWidth")
    expected_fraction = 1 - (site.get_time() - fault_round) / (30 * DAY_ROUNDS)
    assert fraction == pytest.approx(expected_fraction, abs=0.005)
    dashboard.assert_renders("long-history")
