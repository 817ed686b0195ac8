import hashlib
import random
import re

import httpx
import psutil
import pytest
from features.ports.visiting import link_to, operators_domain, send_raw, serve_site, token_for, visitor
from harness import refusal


@pytest.fixture(scope="module")
def url(ws):
    return serve_site(ws)["url"]


@pytest.fixture
def browser():
    with visitor() as client:
        yield client


def test_a_port_answers_only_its_own_credentials_and_never_sees_them(daemon, ws, url, browser):
    assert re.fullmatch(r"http://8000-[a-z2-7]{16}\.localhost:\d+", url)
    assert (ws.request("PUT", "/ports/8000").status_code, ws.request("PUT", "/ports/8001").status_code) == (
        200,
        201,
    )
    token, link = token_for(ws), link_to(ws)
    others = [
        {},
        token_for(ws, 8001),
        {"Authorization": f"Bearer {daemon.api_key}"},
        {"Cookie": "keyvm-port=sfp_a.b"},
    ]
    others.append({"Authorization": "Bearer " + link.partition("token=")[2]})
    assert [browser.get(url, headers=headers).status_code for headers in others] == [401] * 5
    assert browser.get(url.replace("8000-", "8001-"), headers=token).status_code == 401
    assert "sfp_" not in browser.get(url, headers=token).text
    beside = {
        "X-Shardflux-Token": token["Authorization"][7:],
        "Authorization": "Basic mine",
        "X-Forwarded-Host": "lie",
    }
    seen = browser.get(f"{url}/a?b=c", headers=beside).json()
    assert (seen["path"], seen["headers"]["Authorization"]) == ("/a?b=c", "Basic mine")
    assert ("sfp_" in str(seen), seen["headers"]["X-Forwarded-Host"]) == (False, url[7:])


def test_a_link_starts_a_session_that_other_pages_cannot_use(ws, url, browser):
    arrived = browser.get(link_to(ws, path="/ü?x=1"), follow_redirects=True)
    assert (arrived.json()["path"], "sfp_" in arrived.text) == ("/%C3%BC?x=1", False)
    assert arrived.headers.get_list("set-cookie") == ["mine=1"]
    assert arrived.headers["content-security-policy"] == "frame-ancestors 'self'"
    assert browser.get(url).json()["headers"]["Cookie"] == "mine=1"
    for headers in (
        {"Origin": "http://other.localhost"},
        {"Sec-Fetch-Site": "same-site"},
        {"Service-Worker": "script"},
    ):
        assert browser.get(url, headers=headers).status_code == 403
    framed = browser.get(link_to(ws, embed={"origins": ["https://App.test:8443"]}), follow_redirects=True)
    assert "SameSite=None; Partitioned" in framed.history[0].headers["set-cookie"]


@pytest.mark.parametrize(
    "fields",
    [
        *({"path": path} for path in ("//other.test", "/\\other.test", "https://other.test", "/a\r\nb: c")),
        *(
            {"embed": {"origins": origins}}
            for origins in ([], ["http://a.test"], ["https://a.test/"], ["https://*.test"])
        ),
        *({"embed": {"origins": origins}} for origins in (["https://a.test; b"], ["https://a.test"] * 2)),
        {"ttl_seconds": 59},
    ],
)
def test_bad_links_are_refused(ws, url, fields):
    assert refusal(ws.request("POST", "/ports/8000/links", json=fields))[0] == 422


def test_a_callback_hides_its_secret_and_is_replaced_or_revoked(ws, url, browser):
    first, second = (ws.json("POST", "/ports/8000/callback")["url"] for _ in range(2))
    answer = browser.get(f"{second}hook?a=1")
    assert (answer.json()["path"], "sandbox" in answer.headers["content-security-policy"]) == (
        "/hook?a=1",
        True,
    )
    assert ws.json("GET", "/ports")["ports"][0]["callback"]["created_at"]
    ws.request("DELETE", "/ports/8000/callback")
    assert [browser.get(one).status_code for one in (first, second)] == [401, 401]


def test_streams_and_large_uploads_pass_in_flat_memory(daemon, ws, url, browser):
    token = token_for(ws)
    with browser.stream("GET", f"{url}/stream", headers=token) as answer:
        lines = answer.iter_lines()
        assert next(lines) == "first"
        browser.get(f"{url}/go-on", headers=token)
        assert list(lines) == ["second"]
    chunk, process, sizes = random.Random(0).randbytes(1 << 20), psutil.Process(daemon.pid), []

    def chunks():
        for _ in range(128):
            sizes.append(process.memory_info().rss)
            yield chunk

    stored = browser.put(url, content=chunks(), headers=token | {"Content-Length": str(128 << 20)})
    assert stored.text == hashlib.sha256(chunk * 128).hexdigest()
    assert max(sizes) - sizes[0] < 32 << 20


def test_failures_of_either_side_are_answered(ws, url, browser):
    assert browser.get(f"{url}/garbage", headers=token_for(ws)).status_code == 502
    silent = browser.get(ws.json("PUT", "/ports/9")["url"], headers=token_for(ws, 9))
    assert (silent.status_code, "listens on port 9" in silent.text) == (502, True)
    with send_raw(url, "nonsense\r\n\r\n") as connection:
        assert connection.recv(99).startswith(b"HTTP/1.1 400")
    assert refusal(ws.request("POST", "/ports/10/links"))[2] == "port_not_exposed"


def test_closing_cuts_an_open_websocket_and_ends_every_credential_for_good(ws, browser):
    url = serve_site(ws, 8100)["url"]
    token, link = token_for(ws, 8100), link_to(ws, 8100)
    head = "GET / HTTP/1.1\r\nHost: {host}\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n"
    with send_raw(url, f"{head}Authorization: {token['Authorization']}\r\n\r\n") as connection:
        received = connection.makefile("rb")
        assert b"".join(iter(received.readline, b"\r\n")).startswith(b"HTTP/1.1 101")
        connection.sendall(b" there")
        assert received.read(11) == b"hello THERE"
        assert [ws.request("DELETE", "/ports/8100").status_code for _ in range(2)] == [204, 204]
        assert received.read() == b""
    again = ws.json("PUT", "/ports/8100")["url"]
    assert [browser.get(one, headers=token).status_code for one in (url, link, again)] == [401] * 3


@pytest.mark.contract
def test_a_request_wakes_it_and_finds_a_server_on_any_address(drowsy, browser):
    workspace = drowsy.open()
    ports = [
        serve_site(workspace, 8000 + number, address) for number, address in enumerate(("127.0.0.7", "::1"))
    ]
    for port, park in zip(
        ports, (workspace.suspend, lambda: workspace.wait_for(residency="hibernated")), strict=True
    ):
        park()
        assert browser.get(port["url"], headers=token_for(workspace, port["port"])).json()["path"] == "/"
    link = link_to(workspace)
    assert workspace.fork().json("GET", "/ports") == {"ports": []}
    workspace.operate("", "DELETE")
    assert browser.get(link).status_code == 401


def test_a_workspace_may_expose_only_so_many(daemon):
    workspace = daemon.open()
    assert {workspace.request("PUT", f"/ports/{port}").status_code for port in range(1, 33)} == {201}
    assert refusal(workspace.request("PUT", "/ports/33"))[2] == "port_limit"


@pytest.mark.heavy
def test_the_operators_domain_has_https_and_links_outlive_the_daemon(new_daemon, tmp_path):
    settings, _, trust = operators_domain(tmp_path)
    daemon = new_daemon(**settings)
    workspace = daemon.open()
    url, link = serve_site(workspace)["url"], link_to(workspace)
    assert re.fullmatch(r"https://8000-\w+\.ports\.example\.test:\d+", url)
    daemon.kill()
    daemon.start()
    with visitor(trust, follow_redirects=True) as browser:
        arrived = browser.get(link)
    assert arrived.json()["headers"]["X-Forwarded-Proto"] == "https"
    assert arrived.history[0].headers["set-cookie"].startswith("__Host-")
    with visitor(True) as stranger, pytest.raises(httpx.ConnectError):
        stranger.get(link)
    assert "sfp_" not in daemon.log
