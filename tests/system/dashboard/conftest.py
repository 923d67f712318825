"""The browser that the dashboard's tests use."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

expect.set_options(timeout=30_000)


@pytest.fixture
def page():
    executable = shutil.which("chromium")
    assert executable, "chromium is not installed"
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=executable) as browser,
    ):
        yield browser.new_page()
