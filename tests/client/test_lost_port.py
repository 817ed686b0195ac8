"""A program that takes a dead daemon's port gets no credential that works."""

import contextlib
import sys
from types import SimpleNamespace
from urllib.parse import urlsplit

import psutil
import pytest
from client.relay import Relay
from client.support import as_json, eventually, keyvm, refused
from resources.egress.servers import Pages, serving

from keyvm import Client
from keyvm.client import ClientConfig

# This runs the daemon as Windows has it, in place of the command that follows it.
WITHOUT_UNIX_SOCKETS = """
import sys, keyvm.cli, keyvm.server.listeners
keyvm.server.listeners.HAS_UNIX_SOCKETS = False
sys.argv = ["keyvm", "serve"]
keyvm.cli.main()
"""


class Recorder(Pages):
    def do_POST(self):
        self.do_GET()


def sign_in(daemon, **headers):
    token = daemon.api.post("/v1/admin/links").json()["url"].partition("#token=")[2]
    signed_in = daemon.api.post("/v1/auth/links/redeem", json={"token": token}, headers=headers)
    return signed_in.json()["session_token"]


def echoes(client, key):
    """Uses a request and a WebSocket."""
    workspace = client.open(key, template="minimal")
    output = bytearray()
    workspace.terminals.follow(workspace.terminals.open("echo ping").session_id, output.extend)
    return b"ping" in output


def test_the_next_listener_on_the_port_learns_nothing(new_daemon, tmp_path):
    daemon = new_daemon(home=tmp_path / ("deep" * 30) / "home")
    url, port = daemon.url, urlsplit(daemon.url).port
    of_script, of_console = sign_in(daemon), sign_in(daemon, Origin=url)
    exported = {"KEYVM_API_URL": url, "KEYVM_API_KEY": daemon.api_key}
    elsewhere = {"KEYVM_HOME": str(tmp_path / "another")}
    with contextlib.ExitStack() as held:
        local, *by_url = (
            held.enter_context(Client(ClientConfig.from_env(daemon.env | more)))
            for more in ({}, exported, exported | elsewhere)
        )
        assert len({client.daemon_status().pid for client in (local, *by_url)}) == 1
        daemon.kill()
        taker = held.enter_context(serving(Recorder, port=port))

        for client in by_url:
            with refused("server_unverified"):
                client.me()
        shell = SimpleNamespace(env=daemon.env | exported)
        keyvm(shell, "auth", "login", "--email", "a@example.com", input=b"my password", code=1)
        keyvm(shell, "auth", "reset", "a@example.com", code=1)
        shell.env["KEYVM_SESSION_TOKEN"] = of_script
        keyvm(shell, "keys", "ls", code=1)
        assert local.daemon_status().url == daemon.url != url

    assert {path.partition("?")[0] for path, _ in taker.seen} == {"/v1/proof"}
    assert [headers for _, headers in taker.seen if "authorization" in headers] == []
    assert daemon.api_key.rpartition("_")[2] not in str(taker.seen)
    statuses = [
        daemon.api.get("/v1/me", headers={"Authorization": f"Bearer {token}"}).status_code
        for token in (of_script, of_console)
    ]
    assert statuses == [200, 401], "an open console would have sent its session there"

    # The user's own tunnel to the daemon works, and one on the lost port does not.
    for relay_port, outcome in ((0, contextlib.nullcontext()), (port, refused("server_unverified"))):
        with Relay(daemon, relay_port) as relay, Client(api_url=relay.url, api_key=daemon.api_key) as client:
            with outcome:
                client.me()
            assert relay.requests == ([] if relay_port else ["GET /v1/me"])


@pytest.mark.heavy
@pytest.mark.parametrize("channel", ["socket", "tls"])
def test_local_clients_use_the_channel_of_a_deep_home(new_daemon, tmp_path, channel):
    daemon = new_daemon(start=False, home=tmp_path / ("deep" * 30) / "home")
    daemon.launcher = [sys.executable, "-c", WITHOUT_UNIX_SOCKETS] if channel == "tls" else []
    daemon.start()
    assert (daemon.home / "daemon.sock").is_socket() == (channel == "socket")
    with Client(ClientConfig.from_env(daemon.env)) as client:
        assert echoes(client, "a")
        ours = psutil.Process().net_connections("tcp")
        to_port = [one for one in ours if one.raddr and one.raddr.port == urlsplit(daemon.url).port]
        assert len(to_port) == 1, "that is the harness's own"
    assert keyvm(daemon, "console", "--no-browser").stdout.decode().startswith(f"{daemon.url}/console/link")
    assert as_json(daemon, "status")["pid"] == daemon.pid
    keyvm(daemon, "stop")
    eventually(lambda: not daemon.is_alive())
    assert not (daemon.home / "daemon.sock").exists()
