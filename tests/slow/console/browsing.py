"""Playwright on Debian's Chromium. KEYVM_TEST_SCREENSHOTS names a folder for a picture of each page."""

import contextlib
import os

from playwright.sync_api import expect, sync_playwright
from slow.console.axe import serious_findings
from slow.web.chromium import started

MARKUP = "<img src=x onerror=alert(1)>"
_OFF_SCREEN = """() => [...document.querySelectorAll("button, .chip")]
    .filter((one) => one.getBoundingClientRect().right > innerWidth).map((one) => one.textContent)"""
expect.set_options(timeout=60_000)


@contextlib.contextmanager
def open_browser(scratch):
    with started(scratch) as url, sync_playwright() as playwright:
        yield playwright.chromium.connect_over_cdp(url)


def sign_in_link(server):
    return server.api.post("/v1/admin/links").json()["url"]


def enter(page, person, name):
    page.goto(person.json("POST", "/v1/auth/links")["url"])
    click(page, name, "link")


def click(page, name, role="button"):
    page.get_by_role(role, name=name, exact=True).last.click()


def submit(page, opener, closer, **fields):
    """Fills in a dialog, or without an opener the page's own form."""
    if opener:
        click(page, opener)
    form = page.get_by_role("dialog") if opener else page
    for label, value in fields.items():
        form.get_by_label(label, exact=True).fill(value)
    click(form, closer)


def look(page, name, text):
    """Waits for the text, and checks the page: light and wide, then dark and narrow."""
    expect(page.locator("body")).to_contain_text(text)
    size, folder = page.viewport_size, os.environ.get("KEYVM_TEST_SCREENSHOTS")
    if folder:
        page.screenshot(path=f"{folder}/{name}.png")
    assert serious_findings(page) == [], name
    page.set_viewport_size({"width": 380, "height": 760})
    page.emulate_media(color_scheme="dark")
    assert page.evaluate("() => document.documentElement.scrollWidth") <= 380, name
    if folder:
        page.screenshot(path=f"{folder}/{name}.narrow.png")
    assert (page.evaluate(_OFF_SCREEN), serious_findings(page)) == ([], []), name
    page.emulate_media(color_scheme="light")
    page.set_viewport_size(size)
