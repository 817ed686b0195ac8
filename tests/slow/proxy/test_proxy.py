"""A host that has a proxy, and a public address of its own. Each test runs in a network namespace."""

import base64
import os
import subprocess
import sys

import pytest
from resources.egress.servers import Echo, Pages, serving

FAR, OWN = "9.9.9.9", "9.9.9.10"
_INSIDE = "KEYVM_TEST_OWN_NETWORK"
_ADD_ADDRESS = f"""
import fcntl, os, socket, struct, sys
request = struct.pack("16sH2x4s16x", b"lo:1", socket.AF_INET, socket.inet_aton("{OWN}"))
fcntl.ioctl(control := socket.socket(), 0x8916, request)
fcntl.ioctl(control, 0x891C, request[:20] + bytes([255] * 4) + request[24:])
os.execvp("setpriv", ["setpriv", "--inh-caps=-all", "--ambient-caps=-all", *sys.argv[1:]])
"""


@pytest.fixture
def is_inside(request):
    """Outside, it runs the test again inside."""
    if _INSIDE not in os.environ:
        jail = ["bwrap", "--unshare-net", "--cap-add", "CAP_NET_ADMIN", "--dev-bind", "/", "/"]
        again = [sys.executable, "-c", _ADD_ADDRESS, sys.executable, "-m", "pytest", request.node.nodeid]
        subprocess.run([*jail, *again], env=os.environ | {_INSIDE: "1"}, check=True)
    return _INSIDE in os.environ


class Proxy(Pages):
    def do_CONNECT(self):
        self.server.seen.append((self.path, self.headers))
        self.send_response(403 if self.path.endswith(":23") else 200)
        self.end_headers()
        Echo.converse(self)


def test_connections_go_through_the_proxy_whose_password_stays_on_the_host(is_inside, new_daemon):
    if not is_inside:
        return
    with serving(Proxy) as proxy:
        url = f"http://me:p%40ss@127.0.0.1:{proxy.port}"
        daemon = new_daemon(http_proxy=url, https_proxy=url, no_proxy="", KEYVM_RUNTIME="qemu")
        workspace = daemon.open()
        assert workspace.sh(f"curl -sS -H 'Host: other.test' http://{FAR}/a") == f"http://{FAR}/a"
        assert workspace.sh("head -c 1 </dev/tcp/only-the-proxy-knows.test/22") == "<"
        assert "proxy answered 403" in workspace.run(f"cat </dev/tcp/{FAR}/23").excerpts["notices"][0]
        assert "belongs to the host" in workspace.run(f"cat </dev/tcp/{OWN}/22").excerpts["notices"][0]
    assert [path for path, _ in proxy.seen] == [
        f"http://{FAR}/a",
        "only-the-proxy-knows.test:22",
        f"{FAR}:23",
    ]
    assert proxy.seen[0][1]["Host"] == FAR
    logins = {headers["Proxy-Authorization"] for _, headers in proxy.seen}
    assert logins == {f"Basic {base64.b64encode(b'me:p@ss').decode()}"}
    assert "p%40ss" not in workspace.sh("env") + daemon.log
