"""Debian's Chromium in a jail on the host, over its DevTools protocol. It resolves only the tests' names."""

import asyncio
import contextlib
import itertools
import json
import subprocess

from harness import wait_until
from websockets.sync.client import connect

from keyvm.common.home import cache_folder
from keyvm.runtimes.host.jail import jail_command
from keyvm.runtimes.images.debian.unpack import unpack_packages
from keyvm.runtimes.images.store import ImageStore, Recipe

_PACKAGES = ["chromium", "fonts-dejavu-core", "fonts-inter"]
_OPTIONS = [
    *("--headless", "--no-sandbox", "--disable-gpu", "--no-proxy-server", "--disable-background-networking"),
    *("--ignore-certificate-errors", "--remote-debugging-port=0", "--user-data-dir=/profile"),
    "--test-third-party-cookie-phaseout",
    "--host-resolver-rules=MAP *.test 127.0.0.1, MAP *.localhost 127.0.0.1, "
    "MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


class Browser:
    def __init__(self, socket):
        self._socket, self._numbers = socket, itertools.count(1)

    def call(self, method, session=None, **params):
        request = {"id": next(self._numbers), "method": method, "params": params}
        self._socket.send(json.dumps(request | ({"sessionId": session} if session else {})))
        while (reply := json.loads(self._socket.recv(120))).get("id") != request["id"]:
            pass
        return reply.get("result", {})

    def _attach(self, target):
        return self.call("Target.attachToTarget", targetId=target, flatten=True)["sessionId"]

    def open(self, url):
        page = self._attach(self.call("Target.createTarget", url=url)["targetId"])
        wait_until(
            lambda: self.run(page, "location.href != 'about:blank' && document.readyState == 'complete'"), url
        )
        return page

    def frame_text(self):
        """Of the one frame from another site."""
        frames = [one for one in self.call("Target.getTargets")["targetInfos"] if one["type"] == "iframe"]
        return frames and self.run(
            self._attach(frames[0]["targetId"]), "location.protocol + document.body.innerText"
        )

    def run(self, page, script):
        reply = self.call("Runtime.evaluate", page, expression=script, awaitPromise=True, returnByValue=True)
        return reply.get("result", {}).get("value")


@contextlib.contextmanager
def chromium(scratch):
    with started(scratch) as url, connect(url, proxy=None, max_size=None, max_queue=None) as socket:
        yield Browser(socket)


@contextlib.contextmanager
def started(scratch):
    """Yields the address of its DevTools socket."""
    recipe = Recipe(
        "test-chromium", repr(_PACKAGES), lambda build: unpack_packages(build, _PACKAGES, build.output)
    )
    tree = asyncio.run(ImageStore(scratch / "shelf", cache_folder()).get(recipe, print))
    (profile := scratch / "profile").mkdir()
    (scratch / "fonts.conf").write_text("<fontconfig><dir>/usr/share/fonts</dir></fontconfig>")
    jail = jail_command(
        tree, readable={"/etc/fonts/fonts.conf": scratch / "fonts.conf"}, writable={"/profile": profile}
    )
    jail.remove("--unshare-net")
    command = [*jail, "--proc", "/proc", "--die-with-parent", "--", "/usr/lib/chromium/chromium", *_OPTIONS]
    with (scratch / "chromium.log").open("w") as log, subprocess.Popen(command, stderr=log) as process:
        try:
            address = profile / "DevToolsActivePort"
            wait_until(
                lambda: process.poll() is not None or (address.exists() and address.read_text()), "Chromium"
            )
            port, path = address.read_text().split()
            yield f"ws://127.0.0.1:{port}{path}"
        finally:
            process.kill()
