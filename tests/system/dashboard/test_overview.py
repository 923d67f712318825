"""The overview of several fleets in headless Chromium."""

import re

import pytest
from playwright.sync_api import expect

from harness.added_fleet import AddedFleet, add_warm_fleet, create_trained_fleet
from harness.dashboard import Dashboard
from harness.processes import run_coordinator
from harness.recording import generate_recording
from harness.site import COORDINATOR
from harness.storage import get_database_path

# See test_dashboard.py.
pytestmark = pytest.mark.xdist_group("packages")

MARKUP = "<img src=x>"


def get_tile(page, fleet_name):
    return page.locator(".tile", has=page.get_by_role("heading", name=fleet_name, exact=True))


def assert_fleet_page_is_reached(dashboard, home, press):
    page = dashboard.page
    get_tile(page, "press").click()
    expect(page.locator("#alerts h2")).to_have_text("Device lost: b")
    assert page.url == f"{dashboard.origin}/?fleet=press"
    page.reload()
    expect(page.locator("#fleet")).to_have_text("press")
    dashboard.label_span(0.96, 0.99, "jammed")
    expect(page.locator("#toast")).to_contain_text("as jammed")
    assert press.get_status()["labelled_rounds"] > home.get_status()["labelled_rounds"] == 0
    dashboard.assert_renders("fleet-of-several")
    page.get_by_role("link", name="All fleets").click()


def assert_errors_are_shown(dashboard):
    page = dashboard.page
    get_tile(page, "broken").click()
    expect(page.locator("#error")).to_contain_text("the file is corrupt")
    expect(page.locator("main")).to_be_hidden()
    page.goto(f"{dashboard.origin}/?fleet=unknown")
    expect(page.locator("#error")).to_contain_text("unknown")
    page.get_by_role("link", name="All fleets").click()
    expect(page.locator("#link")).to_have_text("Live")
    # The console has logged the failed requests.
    dashboard.errors.clear()


def assert_thousand_fleets_are_usable(dashboard):
    page, fleets = dashboard.page, dashboard.request_json("/fleets")["fleets"]
    failed, *_, healthy = fleets
    prediction = healthy["prediction"] | {"class": MARKUP * 10, "unfamiliar": False}
    mocked = [failed | {"error": MARKUP * 50}]
    mocked += [healthy | {"fleet": f"room-{n}", "prediction": prediction} for n in range(999)]
    page.route("**/fleets", lambda route: route.fulfill(json={"fleets": mocked}))
    expect(page.locator("#state-counts button:visible")).to_have_text(["1 failed", "999 ok"])
    expect(page.locator(".tile")).to_have_count(60)
    expect(page.locator(".tile h2").last).to_have_text("room-58")
    for name in ("broken", "room-0"):
        expect(get_tile(page, name)).to_contain_text(MARKUP)
    assert page.locator("#overview img").count() == 0
    dashboard.assert_renders("overview-thousand")
    page.get_by_role("button", name="Show more of 1,000").click()
    expect(page.locator(".tile")).to_have_count(240)
    page.locator("#fleet-filter").fill("room-99")
    expect(page.locator(".tile")).to_have_count(10)

    # The focus stays on a tile whose position changes.
    get_tile(page, "room-99").focus()
    mocked[-1]["state"] = "alarm"
    expect(page.locator(".tile h2").first).to_have_text("room-998")
    expect(get_tile(page, "room-99")).to_be_focused()
    page.unroute_all(behavior="wait")


def test_overview(sandbox, page):
    home = create_trained_fleet(sandbox, generate_recording("ab"), "rounds.heartbeat = 10")
    press, broken = add_warm_fleet(home, "press"), add_warm_fleet(home, "broken")
    get_database_path(broken, COORDINATOR).write_bytes(b"?" * 8192)
    AddedFleet(home, "new")
    token = home.enroll_operator()
    home.start()
    press.start().wait_for_prediction()
    press.stop_daemon("b")

    dashboard = Dashboard(page, home.dashboard_url.replace(home.read_token(), token))
    counts = page.locator("#state-counts button:visible")
    expect(counts).to_have_text(["1 failed", "1 alert", "1 waiting", "1 ok"])
    expect(page.locator(".tile h2")).to_have_text(["broken", "press", "new", "home"])
    expect(page).to_have_title("2 in trouble · 4 fleets · Reticent")
    expect(get_tile(page, "broken")).to_contain_text("the file is corrupt")
    expect(get_tile(page, "press")).to_contain_text("1 of 2 devicesDevice lost: bMissing: b")
    expect(get_tile(page, "new")).to_contain_text("Waiting for")
    expect(get_tile(page, "home")).to_contain_text(re.compile(r"(low|middle|high)\d+%2 devices"))
    dashboard.assert_renders("overview")
    page.get_by_role("button", name="1 alert").click()
    expect(page.locator(".tile h2")).to_have_text(["press"])

    assert_fleet_page_is_reached(dashboard, home, press)
    assert_errors_are_shown(dashboard)
    run_coordinator("fleet", home.directory, "remove", "new", sandbox.directory / "backup")
    expect(page.locator(".tile")).to_have_count(3)
    assert_thousand_fleets_are_usable(dashboard)

    # The token of one fleet opens that fleet's page, with no link to an overview.
    page.goto(f"{dashboard.origin}/#token={press.read_token()}")
    expect(page.locator("#fleet")).to_have_text("press")
    expect(page.locator("main")).to_be_visible()
    expect(page.locator("#overview")).to_be_hidden()
    expect(page.locator("#all-fleets")).to_be_hidden()
