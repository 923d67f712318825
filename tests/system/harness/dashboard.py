"""A page object for the dashboard, in headless Chromium."""

import os
from pathlib import Path
from typing import Any

from playwright.sync_api import Locator, Page, Request, expect

from .network import Response, send_request

VIEWPORT_WIDTHS = (360, 1440)
VIEWPORT_HEIGHT = 900
IS_PLOT_CURRENT = """() => document.querySelector('main').hidden
    || document.querySelector('#strip svg')?.viewBox.baseVal.width
        === document.querySelector('#strip').clientWidth"""
MEASURE_VIEW_LOAD = """async button => {
    const start = performance.now();
    button.click();
    while (document.querySelector('#strip').ariaBusy === 'true') {
        await new Promise(resolve => setTimeout(resolve, 5));
    }
    return (performance.now() - start) / 1000;
}"""
LIST_OVERFLOWS = """[...document.querySelectorAll('html, .card, .banner, .scroll, .tile')]
    .filter(element => element.scrollWidth > element.clientWidth)
    .map(element => element.closest('[id]')?.id ?? 'page')"""


class Dashboard:
    """Opens `url`, and records script errors, console messages and cross-origin requests."""

    def __init__(self, page: Page, url: str) -> None:
        self.page = page
        self.origin, self.token = url.split("/#token=")
        self.errors: list[str] = []
        page.set_viewport_size({"width": VIEWPORT_WIDTHS[-1], "height": VIEWPORT_HEIGHT})
        page.on("pageerror", lambda error: self.errors.append(str(error)))
        page.on("console", lambda message: self.errors.append(message.text))
        page.on("request", self.check_origin)
        page.goto(url)

    def check_origin(self, request: Request) -> None:
        if not request.url.startswith(f"{self.origin}/"):
            self.errors.append(f"cross-origin request for {request.url}")

    def send_request(self, path: str, body: object = None, token: str | None = None) -> Response:
        return send_request(self.origin + path, self.token if token is None else token, body)

    def request_json(self, path: str, body: object = None) -> Any:
        return self.send_request(path, body).parse_json()

    def get_recent_labels(self) -> Any:
        end = self.request_json("/status")["clock"]["round"]
        return self.request_json(f"/labels?start={max(end - 5000, 0)}&end={end}")

    def get_predicted_classes(self) -> list[str]:
        return list(self.request_json("/predictions")[0]["probabilities"])

    def get_class_button(self, class_name: str) -> Locator:
        return self.page.locator("#choices").get_by_role("button", name=class_name, exact=True)

    def wait_for_text_change(self, selector: str) -> None:
        element = self.page.locator(selector)
        expect(element).not_to_have_text(element.text_content() or "")

    def click_known_class(self, class_name: str) -> None:
        """Labels the span as `class_name`, with the additional click if it is unfamiliar."""
        if (button := self.page.locator("#show-classes")).is_visible():
            button.click()
        self.get_class_button(class_name).click()

    def measure_view_load(self, button_name: str) -> float:
        """Clicks a button of the timeline, and returns the seconds until the new view is drawn."""
        button = self.page.get_by_role("button", name=button_name, exact=True)
        return float(button.evaluate(MEASURE_VIEW_LOAD))

    def get_plot_point(self, width_fraction: float) -> tuple[float, float]:
        """Returns the viewport coordinates of a point in the timeline's last feature plot."""
        expect(self.page.locator(".lane.feature").first).to_be_visible()
        timeline = self.page.locator("#strip")
        timeline.evaluate("element => element.scrollIntoView({block: 'center'})")
        box = timeline.bounding_box()
        assert box
        return box["x"] + width_fraction * box["width"], box["y"] + box["height"] - 50

    def drag_mouse(self, start_fraction: float, end_fraction: float) -> None:
        self.page.mouse.move(*self.get_plot_point(start_fraction))
        self.page.mouse.down()
        self.page.mouse.move(*self.get_plot_point(end_fraction))
        self.page.mouse.up()

    def drag_finger(self, start_fraction: float, end_fraction: float) -> None:
        (start_x, y), (end_x, _) = map(self.get_plot_point, (start_fraction, end_fraction))
        session = self.page.context.new_cdp_session(self.page)
        for kind, x in [("Start", start_x), ("Move", (start_x + end_x) / 2), ("Move", end_x)]:
            event = {"type": f"touch{kind}", "touchPoints": [{"x": x, "y": y}]}
            session.send("Input.dispatchTouchEvent", event)
        session.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})

    def label_span(self, start_fraction: float, end_fraction: float, new_class: str) -> None:
        """Drags between two fractions of the timeline's width, and saves `new_class`."""
        self.drag_mouse(start_fraction, end_fraction)
        self.save_new_class(new_class)

    def save_new_class(self, new_class: str) -> None:
        self.page.get_by_placeholder("A new class").fill(new_class)
        self.page.get_by_role("button", name="Save").click()

    def assert_renders(self, screenshot_name: str) -> None:
        """Asserts that no error was recorded, and that nothing is cut off at any viewport width."""
        for width in VIEWPORT_WIDTHS:
            self.page.set_viewport_size({"width": width, "height": VIEWPORT_HEIGHT})
            # The plots are drawn for the new width at the next update.
            self.page.wait_for_function(IS_PLOT_CURRENT)
            assert self.page.evaluate(LIST_OVERFLOWS) == [], f"overflow at width {width}"
            if directory := os.environ.get("RETICENT_SCREENSHOTS"):
                self.save_screenshots(Path(directory) / f"{screenshot_name}-{width}")
        assert self.errors == []

    def save_screenshots(self, path_prefix: Path) -> None:
        self.page.wait_for_timeout(500)
        for color_scheme in ("dark", "light"):
            self.page.emulate_media(color_scheme=color_scheme)
            self.page.screenshot(path=f"{path_prefix}-{color_scheme}.png", full_page=True)
