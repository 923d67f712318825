"""The dashboard in headless Chromium, and the metrics under promtool.

Needs Debian's `chromium` and `prometheus`. RETICENT_SCREENSHOTS names a directory for screenshots.
"""

import json
import random
import re
import signal
import subprocess

import pytest
from playwright.sync_api import expect

from harness.dashboard import Dashboard
from harness.metrics import get_validated_metrics
from harness.paths import COORDINATOR_BINARY
from harness.processes import run_coordinator
from harness.site import APPLICATION
from harness.timing import wait_until

# Chromium aborts its requests when Docker adds or removes a network interface, so these tests share
# a worker with the container tests.
pytestmark = pytest.mark.xdist_group("packages")

MARKUP_CLASS = '<img src=x onerror="document.title=1">\\&amp;'
SMALL_MODEL = """
model = { branch = [16, 8], trunk = 16 }
training = { first_steps = 150, rate = 0.005 }
"""
FAST_ROUNDS = 'rounds = { period = "50ms", max_delay = "400ms", batch = 20, first_labels = 40 }'
DEVICES = ["desk", "door"]
FIELDS = [f"f{index}" for index in range(12)]


def start_agents(site, level_count):
    """Starts agents whose simulated readings are the current second modulo `level_count`."""
    for name in DEVICES:
        site.enroll_device(name, {"stdin": True, "fields": FIELDS, "max_age": "1s"})
    agents = [site.spawn_daemon(name, stdin=subprocess.PIPE, bufsize=0) for name in DEVICES]
    rng = random.Random(0)

    def write_readings():
        level = int(site.get_time()) % level_count
        for agent in agents:
            values = [f"{rng.gauss(level, 0.5):.3f}" for _ in FIELDS]
            agent.stdin.write(f"{','.join(values)}\n".encode())

    site.sandbox.run_periodically(write_readings, interval=0.02)
    site.wait_for_devices(len(DEVICES))


def label_next_seconds(site, build_label, start=None):
    """Waits for three whole seconds, and labels each since `start` with `build_label(second)`.

    Returns the first labelled second. Passing it as `start` leaves no unlabelled gap, so that the
    labels count as representative and the live metrics are shown.
    """
    next_second = int(site.get_time()) + 1
    seconds = range(start or next_second, next_second + 3)
    site.sleep_until(seconds.stop)
    labels = [{"from": second, "to": second + 1, **build_label(second)} for second in seconds]
    site.request_json("/labels", labels)
    return seconds.start


def assert_new_class_is_learned(dashboard):
    page = dashboard.page
    dashboard.label_span(0.96, 0.99, MARKUP_CLASS)
    expect(page.locator("#toast")).to_contain_text(MARKUP_CLASS)
    wait_until(lambda: MARKUP_CLASS in dashboard.get_predicted_classes(), "the new class")
    for selector in ("#prediction", "#choices", "#classes"):
        expect(page.locator(selector)).to_contain_text(MARKUP_CLASS)
    assert page.locator("main img").count() == 0


def assert_clicked_label_retrains(dashboard):
    before = dashboard.request_json("/status")
    dashboard.page.locator("#strip").press("ArrowLeft")
    dashboard.click_known_class("busy")
    expect(dashboard.page.locator("#toast")).to_contain_text("as busy")
    assert dashboard.request_json("/status")["labelled_rounds"] > before["labelled_rounds"]
    wait_until(
        lambda: dashboard.request_json("/status")["model_version"] > before["model_version"],
        "a new model",
    )


def assert_confirmed_query_is_stored(dashboard):
    with dashboard.page.expect_request(lambda request: request.method == "POST") as request_info:
        dashboard.page.locator("#wanted button.guess").first.click()
    label = request_info.value.post_data_json
    path = "/labels?start={start}&end={end}".format(**label["rounds"])
    wait_until(lambda: dashboard.request_json(path) == [label], "the stored label")
    assert label["rounds"] not in [query["rounds"] for query in dashboard.request_json("/wanted")]


def assert_trend_survives_restart(dashboard, site, coordinator):
    page, trend = dashboard.page, dashboard.request_json("/trend")
    assert trend
    coordinator.terminate()
    coordinator.wait()
    expect(page.locator("#link")).to_have_text("Offline")
    site.start_coordinator()
    expect(page.locator("#link")).to_have_text("Live")
    assert dashboard.request_json("/trend")[: len(trend)] == trend
    # The console has logged the requests that failed while the coordinator was stopped.
    dashboard.errors.clear()
    page.reload()
    for chart in ("#accuracy", "#calibration"):
        expect(page.locator(f"{chart} .line")).to_have_count(2)


def assert_token_is_required(dashboard, site):
    for path in ("/status", "/wanted", "/trend", "/timeline", "/summary", "/labels", "/metrics"):
        assert dashboard.send_request(path, token="").status == 401, path
    assert dashboard.send_request("/ready", token="").status == 200

    page = dashboard.page
    run_coordinator("revoke", site.directory, APPLICATION)
    expect(page.locator("#refusal")).to_contain_text("revoked")
    expect(page.locator("main")).to_be_hidden()
    site.enroll_application(APPLICATION)
    page.get_by_label("Token").fill(site.read_token())
    page.get_by_role("button", name="Sign in").click()
    expect(page.locator("main")).to_be_visible()


def test_classification_dashboard(create_site, page):
    def build_label(second):
        return {"label": ["empty", "busy"][second % 2]}

    site = create_site(SMALL_MODEL + FAST_ROUNDS)
    coordinator = site.start_coordinator()
    start_agents(site, level_count=2)
    dashboard = Dashboard(page, site.dashboard_url)
    expect(page.locator("#notice")).to_contain_text("no model yet")
    expect(page.locator("#presence")).to_have_text("2 present")
    assert "token" not in page.url
    dashboard.assert_renders("waiting")

    start = label_next_seconds(site, build_label)
    expect(page.locator("#prediction .headline")).to_contain_text(re.compile("empty|busy"))
    dashboard.wait_for_text_change("#prediction header")
    label_next_seconds(site, build_label, start)
    expect(page.locator("#accuracy .headline")).to_contain_text("%")
    label_next_seconds(site, build_label, start)
    expect(page.locator("#accuracy .line")).to_have_count(2)
    dashboard.assert_renders("classes")
    assert_trend_survives_restart(dashboard, site, coordinator)

    assert_new_class_is_learned(dashboard)
    assert_clicked_label_retrains(dashboard)
    assert_confirmed_query_is_stored(dashboard)
    dashboard.assert_renders("new-class")
    assert f"class={json.dumps(MARKUP_CLASS)}" in get_validated_metrics(site)
    assert_token_is_required(dashboard, site)


def test_regression_dashboard(create_site, page):
    def build_label(second):
        return {"target": {"co": second % 3, "<b>nox": 100 + 20 * (second % 3)}}

    site = create_site(f'targets = ["co", "<b>nox"]\n{SMALL_MODEL}{FAST_ROUNDS}')
    site.start_coordinator()
    start_agents(site, level_count=3)
    dashboard = Dashboard(page, site.dashboard_url)
    start = label_next_seconds(site, build_label)
    expect(page.locator("#prediction")).to_contain_text("<b>nox")
    label_next_seconds(site, build_label, start)
    expect(page.locator("#calibration .headline")).to_contain_text("inside the interval")

    page.get_by_placeholder("co", exact=True).fill("2.6")
    page.get_by_role("button", name="Save").click()
    wait_until(
        lambda: {"co": 2.6} in [label["target"] for label in dashboard.get_recent_labels()],
        "the label 2.6, without rounding error",
    )
    dashboard.assert_renders("numbers")
    assert 'target="<b>nox"' in get_validated_metrics(site)


def test_demo_dashboard(sandbox, page):
    config = sandbox.directory / "small.toml"
    config.write_text(SMALL_MODEL)
    options = ["--watch", "--speed", 40, "--label-share", 0.5, "--config", config]
    demo = sandbox.start_process("demo", COORDINATOR_BINARY, "demo", *options)
    match = wait_until(lambda: re.search(r"(http://\S+)\n", sandbox.read_log("demo")), "the URL")
    dashboard = Dashboard(page, match[1])
    expect(page.locator("#accuracy .line")).to_have_count(2)
    dashboard.wait_for_text_change("#prediction header")

    dashboard.label_span(0.7, 0.95, "flooded")
    wait_until(lambda: "flooded" in dashboard.get_predicted_classes(), "the new class")
    # One span: the table's labels have not overwritten any part of it.
    assert [label["label"] for label in dashboard.get_recent_labels()].count("flooded") == 1
    dashboard.assert_renders("demo")

    # A mocked status with 1,000 devices, of which one is absent.
    status = dashboard.request_json("/status")
    status["devices"] = [
        {**status["devices"][index % 5], "name": f"board-{index}", "present": index != 777}
        for index in range(1000)
    ]
    page.route("**/status", lambda route: route.fulfill(json=status))
    expect(page.locator("#presence")).to_have_text("999 present1 absent")
    expect(page.locator("#devices tbody tr").first).to_contain_text("board-777")
    dashboard.assert_renders("thousand")
    page.get_by_placeholder("Name or state").fill("board-99")
    expect(page.locator("#devices tbody tr")).to_have_count(11)
    page.unroute_all(behavior="wait")

    demo.send_signal(signal.SIGINT)
    expect(page.locator("#link")).to_have_text("Offline")
