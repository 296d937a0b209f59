"""Real Chromium, and a page that fails its test on any error or any request to elsewhere."""

import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

QUIET = ("--disable-gpu", "--disable-quic", "--no-proxy-server", "--disable-background-networking")
expect.set_options(timeout=60_000)


@contextmanager
def chromium():
    if not (path := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs chromium")
    with sync_playwright() as playwright:
        rules = "--host-resolver-rules=MAP *.test 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        browser = playwright.chromium.launch(executable_path=path, args=[*QUIET, rules])
        yield browser
        browser.close()


@contextmanager
def request(browser, url, **options):
    page, faults = browser.new_page(**options), []
    page.set_default_timeout(60_000)
    page.on("pageerror", faults.append)
    page.on("console", lambda said: "Failed to load" in said.text or faults.append(said.text))
    page.on("request", lambda request: request.url.startswith(url) or faults.append(request.url))
    page.on(
        "dialog",
        lambda d: d.accept() if d.type == "confirm" else faults.append(d.message) or d.dismiss(),
    )
    page.goto(url)
    yield page
    page.close()
    assert faults == [], faults


def fits(page):
    return page.evaluate("document.documentElement.scrollWidth <= innerWidth")
