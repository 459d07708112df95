"""Debian's Chromium, restricted to the loopback interface."""

import shutil
from contextlib import contextmanager

from playwright.sync_api import sync_playwright

_LOOPBACK_ONLY_FLAG = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"


@contextmanager
def open_chromium_page():
    """Yield a Playwright page and the list of URLs that it requests."""
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=[_LOOPBACK_ONLY_FLAG]
        )
        page, requests = browser.new_page(viewport={"width": 1300, "height": 1000}), []
        page.set_default_timeout(90_000)
        page.on("request", lambda request: requests.append(request.url))
        yield page, requests
        browser.close()
