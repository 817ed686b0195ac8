"""Links, frames and hot reload in a real browser. Vite comes from the host's npm registry."""

import html
import ssl

import pytest
from features.ports.visiting import link_to, operators_domain, serve_site
from harness import wait_until
from resources.egress.servers import Pages, serving
from slow.web.chromium import chromium

MAIN = "window.loads ??= 0; document.body.textContent = '{} ' + ++window.loads; import.meta.hot.accept()"


@pytest.fixture
def browser(tmp_path):
    with chromium(tmp_path) as opened:
        yield opened


@pytest.fixture(params=["localhost", "domain"])
def workspace(request, new_daemon, tmp_path):
    settings, request.node.certificate, _ = operators_domain(tmp_path)
    return new_daemon(**settings if request.param == "domain" else {}).open()


def test_a_page_reads_no_credential_and_reaches_no_other_port(workspace, browser):
    other = serve_site(workspace, 8001)["url"]
    serve_site(workspace)
    pages = [browser.open(link_to(workspace, port, path="/page")) for port in (8001, 8000)]
    assert [browser.run(page, "document.body.innerText") for page in pages] == ["From the workspace"] * 2
    visible = "document.cookie + location.href + document.referrer + JSON.stringify(performance.getEntries())"
    seen = browser.run(pages[1], f"fetch('/').then(answer => answer.text()).then(text => text + {visible})")
    assert ("X-Forwarded-Host" in seen, "sfp_" in seen) == (True, False)
    fetch = f"fetch('{other}', {{credentials: 'include'}}).then(answer => answer.status, () => 'blocked')"
    assert [browser.run(page, fetch) for page in pages] == [200, "blocked"]
    workspace.request("DELETE", "/ports/8001")
    assert browser.run(pages[0], fetch) == 401


def test_only_the_named_origin_can_frame_a_link(request, workspace, browser):
    serve_site(workspace)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    request.node.certificate.configure_cert(tls)
    with serving(Pages, tls=tls) as site:
        link = link_to(workspace, path="/page", embed={"origins": [f"https://app.test:{site.port}"]})
        site.pages = {"/": f'<!doctype html><iframe src="{html.escape(link)}"></iframe>'.encode()}
        for host, is_shown in (("other.test", False), ("app.test", True)):
            page = browser.open(f"https://{host}:{site.port}/")
            assert ("From the workspace" in wait_until(browser.frame_text, "the frame")) is is_shown
            browser.call("Page.navigate", page, url="about:blank")
            wait_until(lambda: not browser.frame_text(), "the frame's end")


def test_vite_reloads_through_a_link_before_and_after_a_suspend(daemon, browser):
    workspace = daemon.open(template="default", egress={"mode": "registries"})
    workspace.write("index.html", b'<body><script type="module" src="/main.js"></script></body>')
    workspace.write("main.js", MAIN.format("first").encode())
    workspace.sh("npm install --no-audit --no-fund vite@6")
    workspace.start("npx vite --port 5173")
    wait_until(lambda: workspace.run("curl -s localhost:5173").exit_code == 0, "Vite")
    workspace.json("PUT", "/ports/5173")
    page = browser.open(link_to(workspace, 5173))

    def change_to(word, shown):
        workspace.write("main.js", MAIN.format(word).encode())
        wait_until(lambda: browser.run(page, "document.body.innerText") == shown, shown, 60)

    wait_until(lambda: browser.run(page, "document.body.innerText") == "first 1", "the page")
    change_to("second", "second 2")
    workspace.suspend()
    # The page's own attempt to reconnect wakes the workspace, and then it loads again.
    wait_until(lambda: browser.run(page, "document.body.innerText") == "second 1", "the reload")
    change_to("third", "third 2")
