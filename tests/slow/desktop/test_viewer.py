"""The live viewer, in a real browser on the host, and VNC for viewers of one's own."""

import base64
import socket
import struct
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from client.support import eventually, kill_machine
from harness import wait_until
from slow.desktop.using import do, notes, open_desktop, show_page
from slow.web.chromium import chromium
from websockets.sync.client import connect

STATE = "document.getElementById('state').textContent"
PIXEL = "document.querySelector('canvas')?.getContext('2d').getImageData(5, 700, 1, 1).data.join()"
EMPTY, PAGE = "47,65,84,255", "230,244,234,255"


@pytest.fixture(scope="module")
def host_browser(tmp_path_factory):
    with chromium(tmp_path_factory.mktemp("chromium")) as browser:
        yield browser


def shows(browser, page, expected):
    def is_near():
        found = (browser.run(page, PIXEL) or "0,0,0,0").split(",")
        return all(abs(int(a) - int(b)) < 6 for a, b in zip(found, expected.split(","), strict=True))

    wait_until(is_near, f"the colour {expected}")


def click(browser, page):
    for kind in ("mouseMoved", "mousePressed", "mouseReleased"):
        browser.call("Input.dispatchMouseEvent", page, type=kind, x=100, y=200, button="left", clickCount=1)


def test_it_is_live_leaves_a_suspend_alone_and_returns_after_any_wake(daemon, client, host_browser, tmp_path):
    workspace = open_desktop(daemon)
    computer = client.get(workspace.key).computer
    page = host_browser.open(computer.stream().url)
    shows(host_browser, page, EMPTY)
    show_page(workspace, "/")
    shows(host_browser, page, PAGE)
    computer.act([do("type", "Żaneta 東京\ttwo app")])
    workspace.suspend()
    wait_until(lambda: host_browser.run(page, STATE).startswith("Asleep"), "the notice")
    assert workspace.view()["observed_state"] == "suspended"
    computer.act([do("wait", duration=5)])
    wait_until(lambda: host_browser.run(page, STATE) == "", "the view")
    shows(host_browser, page, PAGE)
    (tmp_path / "viewer.png").write_bytes(
        base64.b64decode(host_browser.call("Page.captureScreenshot", page)["data"])
    )
    computer.act([do("type", "les\n")])
    assert eventually(lambda: notes(workspace)) == ["Żaneta 東京: two apples"]
    kill_machine(daemon, workspace.id)
    workspace.resume()
    shows(host_browser, page, EMPTY)

    controlling = host_browser.open(computer.stream(interactive=True).url)
    shows(host_browser, controlling, EMPTY)
    before = computer.act([]).cursor
    click(host_browser, controlling)
    eventually(lambda: computer.act([]).cursor != before)
    client.get(workspace.key).set_computer_use(False)
    wait_until(lambda: host_browser.run(controlling, STATE) == "This view has ended.", "the end")


def greet(viewer):
    received = bytearray()

    def read(size):
        while len(received) < size:
            received.extend(viewer.recv(30))
        data, received[:size] = bytes(received[:size]), b""
        return data

    assert read(12) == b"RFB 003.008\n"
    for reply, size in ((b"RFB 003.008\n", 2), (b"\1", 4), (b"\1", 24 + len("keyvm"))):
        viewer.send(reply)
        read(size)
    return read


def point_at(viewer, x, y):
    """Returns once the server has answered a later request."""
    read = greet(viewer)
    viewer.send(struct.pack(">BBHH", 5, 0, x, y) + struct.pack(">BBHHHH", 3, 0, 0, 0, 1, 1))
    assert read(1) == b"\0"


def test_view_only_is_enforced_whatever_the_client_sends(daemon, client, machine, computer):
    ports, key = client.get(machine.key).ports, {"Authorization": f"Bearer {daemon.api_key}"}
    for interactive in (False, True):
        token = ports.token(computer.stream(interactive=interactive).port)
        address = httpx.URL(token.url)
        with (
            socket.create_connection(("127.0.0.1", address.port)) as raw,
            connect(
                f"ws://{address.netloc.decode()}/vnc",
                sock=raw,
                additional_headers={"X-Shardflux-Token": token.token},
            ) as viewer,
        ):
            point_at(viewer, 11, 12)
        assert (computer.act([]).cursor == (11, 12)) is interactive
    assert machine.sh("curl -so /dev/null -w '%{http_code}' localhost:61003") == "403"

    address = f"{daemon.url.replace('http', 'ws')}{machine.path}/computer/vnc"
    with connect(address, additional_headers=key, subprotocols=["binary"], proxy=None) as viewer:
        point_at(viewer, 21, 22)
        assert computer.act([do("key", "a")]).cursor == (11, 12)
    with ThreadPoolExecutor() as threads:
        with connect(f"{address}?control=true", additional_headers=key, proxy=None) as person:
            point_at(person, 21, 22)
            assert computer.act([do("screenshot")]).cursor == (21, 22)
            waiting = threads.submit(computer.act, [do("mouse_move", coordinate=[1, 1])])
            # Batches take turns, so this one runs out only once the first is waiting.
            eventually(lambda: times_out(machine))
        assert (waiting.result().results[0].error.code, waiting.result().cursor) == ("taken_over", (21, 22))


def times_out(machine):
    try:
        return not machine.request("POST", "/computer/actions", json={"actions": []}, timeout=2)
    except httpx.ReadTimeout:
        return True


def test_only_the_named_origins_may_frame_it(computer):
    def policy(link):
        address = httpx.URL(link.url)
        with httpx.Client(base_url=f"http://127.0.0.1:{address.port}", trust_env=False) as visitor:
            host = {"Host": address.netloc.decode()}
            cookie = (
                visitor.get(address.raw_path.decode(), headers=host).headers["set-cookie"].partition(";")[0]
            )
            assert visitor.get("/vnc.html", headers=host | {"Cookie": cookie}).status_code == 404
            return visitor.get("/", headers=host | {"Cookie": cookie}).headers["content-security-policy"]

    assert policy(computer.stream()) == "frame-ancestors 'self'"
    assert (
        policy(computer.stream(embed_origins=["https://app.test"]))
        == "frame-ancestors 'self' https://app.test"
    )
