import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.router.web.dashboard.browsing import SCREENS
from tests.support.programs import missing

expect.set_options(timeout=60_000)


@pytest.fixture(scope="package")
def browser():
    if not (program := os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("chromium-browser")):
        missing("Chromium is not installed: apt install chromium, or set CHROMIUM to its path")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture(params=SCREENS)
def screen(request):
    """Runs a test at a desktop's width and at a phone's. Pass it to `visit` as `viewport`."""
    return SCREENS[request.param]


@pytest.fixture
def visit(browser):
    """Opens an address in a browser of its own. A script's error or a breach of the content policy fails the test."""
    contexts, faults = [], []

    def visit(url, **options):
        contexts.append(browser.new_context(**options))
        page = contexts[-1].new_page()
        page.set_default_timeout(60_000)
        page.on("pageerror", lambda error: faults.append(str(error)))
        page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
        page.on("dialog", lambda dialog: dialog.accept() if dialog.type == "confirm" else faults.append("an alert"))
        page.goto(url)
        return page

    yield visit
    for context in contexts:
        context.close()
    assert not faults
