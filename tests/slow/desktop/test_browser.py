"""The headless browser."""

import ssl
from concurrent.futures import ThreadPoolExecutor

import pytest
import trustme
from client.support import client_of, eventually, refused
from resources.egress.servers import HOST, Pages, serving
from slow.desktop.using import SITE, notes, picture

from keyvm import KeyvmError

DONE = {"dom": [{"selector": "#state", "equals": "done"}]}
EVERYTHING = {
    "dom": [*DONE["dom"], {"selector": "#field", "equals": "filled", "property": "value"}],
    "images": ["#dot"],
    "fonts": [{"css": "16px Web", "text": "a"}],
    "focus": "#field",
}


def test_it_starts_at_first_use_and_stays_warm_through_a_suspend(sdk, shared_machine):
    def browsers():
        return shared_machine.run("pgrep -f -- '[-]-headless .*user-data-dir' | head -1").stdout

    assert (browsers(), shared_machine.run("pgrep Xtigervnc").exit_code) == ("", 1)
    cell = sdk.workspaces.get(shared_machine.id).cell()
    assert picture(cell.browser_screenshot(SITE, width=400, height=300)).size == (400, 300)
    first = browsers()
    shared_machine.suspend()
    page = cell.browser_content(f"{SITE}/redirect", format="text")
    assert (page["url"], page["content"], page["truncated"]) == (f"{SITE}/scripted", "東京 1280", False)
    assert cell.browser_content(SITE)["content"].startswith("<html><head><title>Orders")
    assert browsers() == first != ""


def test_readiness_takes_the_place_of_a_load_that_never_comes(browser):
    shot = picture(browser.screenshot(f"{SITE}/late", readiness=EVERYTHING))
    assert shot.convert("RGB").getpixel((600, 600)) == (0, 255, 0)
    assert "done" in browser.content(f"{SITE}/late", format="text", readiness=DONE).content


@pytest.mark.parametrize(
    ("path", "readiness", "reason", "said"),
    [
        ("/never", None, "page_timeout", "its server has not answered"),
        ("/late", None, "page_timeout", "still loading"),
        ("/spin", None, "page_timeout", "not ready"),
        ("/late", {"dom": [{"selector": "#state", "equals": "Done"}]}, "page_timeout", 'is "done"'),
        ("/late", DONE | {"images": ["#state"]}, "page_timeout", "the image #state"),
        ("/late", DONE | {"fonts": [{"css": "16px Other"}]}, "page_timeout", "16px Other"),
        ("/late", DONE | {"focus": "#dot"}, "page_timeout", "#dot does not have the focus"),
        ("/late", {"dom": [{"selector": "'); alert(", "equals": ""}]}, "invalid_readiness", "valid selector"),
        ("1", None, "navigation_failed", "invalid URL"),
    ],
)
def test_a_page_that_is_not_ready_says_what_it_lacks_and_the_next_works(
    browser, path, readiness, reason, said
):
    with refused(reason) as caught:
        browser.screenshot(SITE + path, readiness=readiness, timeout=4)
    assert said in caught.value.message
    assert "New order" in browser.content(SITE, format="text").content


def test_a_state_that_ends_during_the_capture_is_refused(browser):
    outcomes = set()
    for _ in range(20):
        try:
            browser.screenshot(f"{SITE}/fickle", readiness=DONE)
        except KeyvmError as error:
            outcomes.add(error.reason)
            break
    assert outcomes == {"page_changed"}


def test_it_is_held_to_the_network_policy_and_reads_no_files(browser):
    with refused("navigation_failed") as caught:
        browser.content("https://denied.test")
    assert "denied.test" in caught.value.hint
    with refused("validation_failed"):
        browser.content("file:///etc/passwd")


def test_it_trusts_the_authorities_of_the_host_and_no_other(new_daemon, tmp_path):
    authority, tls, untrusted = trustme.CA(), *(ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER) for _ in range(2))
    authority.issue_cert(HOST).configure_cert(tls)
    trustme.CA().issue_cert(HOST).configure_cert(untrusted)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    daemon = new_daemon(KEYVM_EGRESS_PERMIT="127.0.0.1", REQUESTS_CA_BUNDLE=tmp_path / "ca.pem")
    with (
        serving(Pages, tls=tls) as server,
        serving(Pages, tls=untrusted) as fake,
        client_of(daemon) as client,
    ):
        browser = client.open("a", egress={"mode": "allowlist", "allow": [HOST]}).browser
        assert browser.content(f"https://{HOST}:{server.port}/here", format="text").content == "/here"
        with refused("navigation_failed") as caught:
            browser.content(f"https://{HOST}:{fake.port}")
        assert "ERR_CERT_AUTHORITY_INVALID" in caught.value.message


@pytest.mark.parametrize("victim", ["-f -- '[-]-type=renderer'", "chromium", "-f 'helpers.* [b]rowser '"])
def test_a_crash_is_reported_and_the_next_call_works(browser, shared_machine, victim):
    shared_machine.write("notes", b"")
    with ThreadPoolExecutor() as threads:
        visit = threads.submit(browser.content, f"{SITE}/spin?asked")
        eventually(lambda: notes(shared_machine))
        # A renderer may be replaced until the page has reached it.
        eventually(lambda: visit.done() or not shared_machine.run(f"pkill -9 {victim}"))
        with refused("browser_crashed"):
            visit.result()
    assert "New order" in browser.content(SITE, format="text").content
