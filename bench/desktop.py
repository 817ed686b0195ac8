"""The warm browser beside a cold one, a desktop screenshot beside scrot, and a batch beside one action."""

import asyncio

from bench.rig import Samples, timing_table
from keyvm import Client

URL = "http://localhost:8000"
COLD = (
    f"chromium --headless --user-data-dir=/tmp/cold --window-size=1280,800 --screenshot=/tmp/shot.png {URL}"
)


def _run(workspace, command):
    done = workspace.commands.run(command)
    assert done.exit_code == 0, done.stderr


def _measure(client, samples):
    workspace = client.open("desktop", computer_use=True, idle_policy="never", egress={"mode": "registries"})
    _run(workspace, "sudo apt-get update && sudo apt-get install -y --no-install-recommends scrot")
    _run(workspace, "python3 -m http.server 8000 -d /usr >/dev/null 2>&1 &")
    _run(workspace, f"until curl -so /dev/null {URL}; do sleep .1; done; {COLD}")
    workspace.browser.screenshot(URL)
    for _ in range(5):
        with samples.timing("warm"):
            workspace.browser.screenshot(URL)
        with samples.timing("starting Chromium"):
            _run(workspace, COLD)
    samples.report("Warm `browser_screenshot`", "warm", "starting Chromium", times=0.2)

    _run(workspace, "xterm -maximized -e 'ls -C /usr/bin; touch shown; cat' >/dev/null 2>&1 &")
    _run(workspace, "until [ -e shown ]; do sleep .1; done")
    moves = [{"action": "mouse_move", "coordinate": [x, 100]} for x in range(10)]
    for _ in range(25):
        with samples.timing("screenshot"):
            workspace.computer.screenshot()
        with samples.timing("scrot"):
            _run(workspace, "scrot --overwrite --pointer /tmp/shot.png")
        for name, actions in (("ten", moves), ("one action", moves[:1])):
            with samples.timing(name):
                workspace.computer.act(actions)
    samples.report("Desktop screenshot", "screenshot", "scrot", times=0.5)
    samples.report("A batch of 10 actions", "ten", "one action", times=2)


async def run(daemon, _):
    timing_table()
    with Client(api_url=daemon.url, api_key=daemon.api_key) as client:
        await asyncio.to_thread(_measure, client, Samples())
