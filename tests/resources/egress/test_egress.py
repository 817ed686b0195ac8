"""Real guests against servers on loopback. No name here reaches the host's resolver."""

import json
import ssl
import subprocess
from urllib.parse import urlsplit

import pytest
from client.support import KEYVM, examples
from harness import Daemon, refusal
from resources.egress.servers import HOST, Echo, Pages, serving

pytestmark = pytest.mark.contract

ECHO = """python3 - <<'END'
import os, socket, threading
link, sent = socket.create_connection(("%s", %d)), os.urandom(3 << 20)
assert link.recv(1) == b"<"
threading.Thread(target=lambda: (link.sendall(sent), link.shutdown(socket.SHUT_WR))).start()
assert link.makefile("rb").read() == sent + b">"
END"""


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    """With its key in the same file, as some bundles have."""
    path = tmp_path_factory.mktemp("tls") / "both.pem"
    make = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=test -keyout -"
    make += f" -addext subjectAltName=DNS:*.{HOST}"
    path.write_bytes(subprocess.run(make.split(), capture_output=True, check=True).stdout)
    return path


@pytest.fixture(scope="module")
def permitting(tmp_path_factory, certificate):
    """A daemon whose operator lets workspaces reach the host's loopback."""
    daemon = Daemon(
        tmp_path_factory.mktemp("home"), KEYVM_EGRESS_PERMIT="127.0.0.1", REQUESTS_CA_BUNDLE=certificate
    )
    try:
        yield daemon.start()
    finally:
        daemon.tear_down()


def fetch(workspace, host, port, **fields):
    return workspace.run(f"curl -sS http://{host}:{port}/page", **fields)


def test_the_default_keeps_the_host_out_and_says_so(daemon):
    workspace = daemon.open()
    assert workspace.view()["egress"] == {"mode": "internet", "allow": []}
    with serving(Pages) as server:
        result = fetch(workspace, HOST, server.port, user="root")
        assert fetch(workspace, "localhost", server.port).exit_code == 7
    assert (result.exit_code, server.seen) == (6, [])
    (notice,) = result.excerpts["notices"]
    assert HOST in notice
    assert "KEYVM_EGRESS_PERMIT" in notice


def test_plain_tcp_tls_and_names_work_after_suspend_and_in_a_fork(permitting, certificate):
    workspace, tls = permitting.open(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate)
    with serving(Echo) as echo, serving(Pages, tls=tls) as secure:
        workspace.sh(ECHO % (HOST, echo.port))
        workspace.suspend()
        workspace.resume()
        for copy in (workspace, workspace.fork()):
            assert copy.sh(f"curl -sS https://www.{HOST}:{secure.port}/page") == "/page"
    assert (
        workspace.run("grep -r PRIVATE /etc/ssl/certs/*.crt /usr/local/share/ca-certificates").exit_code == 1
    )
    assert "connection refused" in fetch(workspace, HOST, echo.port).excerpts["notices"][0]
    to_daemon = fetch(workspace, HOST, urlsplit(permitting.url).port)
    assert (to_daemon.stdout, "daemon's own" in to_daemon.excerpts["notices"][0]) == ("", True)


@pytest.mark.slow_when_emulated
def test_a_policy_applies_at_once_and_a_refusal_names_the_command_that_lifts_it(permitting):
    workspace = permitting.open("it's mine", egress={"mode": "none"})
    with serving(Pages) as pages, serving(Echo) as echo:
        (notice,) = fetch(workspace, f"a.{HOST}", pages.port).excerpts["notices"]
        command = notice.split("`")[1].replace("keyvm", " ".join(KEYVM), 1)
        subprocess.run(command, shell=True, env=permitting.env, check=True)
        assert fetch(workspace, f"a.{HOST}", pages.port).stdout == "/page"

        # The address that an allowed name got is no way to another, and neither is the guest's own DNS.
        assert fetch(workspace, f"b.{HOST}", pages.port).exit_code == 6
        assert workspace.run(f"getent hosts b.{HOST}").stdout == ""
        assert len(pages.seen) == 1

        workspace.sh("mkfifo connected")
        held = workspace.start(f"exec </dev/tcp/a.{HOST}/{echo.port}; head -c 1 >connected; cat")
        assert workspace.sh("cat connected") == "<"
        workspace.json("PUT", "/egress", json={"mode": "none"})
        assert b"reset" in workspace.read_output(held, wait_ms=20_000)["stderr"]["data"]
    shown = subprocess.check_output([*KEYVM, "egress", "show", workspace.key, "--json"], env=permitting.env)
    assert {denial["host"] for denial in json.loads(shown)["denials"]} == {f"a.{HOST}", f"b.{HOST}"}
    assert workspace.fork().view()["egress"]["mode"] == "none"


def test_a_tool_token_cannot_widen_the_policy_and_bad_policies_change_nothing(daemon):
    workspace = daemon.open(egress={"mode": "none"})
    # An open that outlasts its wait has no token.
    token = {"Authorization": f"Bearer {daemon.open(workspace.key).reply['tool_token']['token']}"}
    assert refusal(workspace.request("PUT", "/egress", json={"mode": "internet"}, headers=token))[0] == 401
    for body in (
        {"mode": "all"},
        {"mode": "none", "allow": ["a.test"]},
        {"mode": "allowlist", "allow": ["*"]},
    ):
        assert refusal(workspace.request("PUT", "/egress", json=body))[0] == 422
    assert workspace.json("GET", "/egress")["mode"] == "none"


@pytest.mark.slow_when_emulated
@pytest.mark.heavy
def test_registries_are_those_of_the_hosts_package_managers(new_daemon):
    with serving(Pages) as index, serving(Pages) as other:
        index.pages = {"/simple/pip/": f'<a href="http://127.0.0.1:{other.port}/pip.whl">'.encode()}
        index.pages["/npm/npm/latest"] = b"{}"
        url = f"http://user:secret@127.0.0.1:{index.port}"
        daemon = new_daemon(
            PIP_CONFIG_FILE="/dev/null",
            PIP_INDEX_URL=f"{url}/simple",
            PIP_EXTRA_INDEX_URL="",
            NPM_CONFIG_REGISTRY=f"http://127.0.0.1:{index.port}/npm",
        )
        workspace = daemon.open(egress={"mode": "registries"})
        assert workspace.sh("curl -sS $PIP_INDEX_URL/x") == "/simple/x"
        assert "secret" not in workspace.sh("env") + daemon.log
        registries = workspace.json("GET", "/egress")["registries"]
        sources = workspace.sh("cat /etc/apt/sources.list").split()
        assert {HOST, *(urlsplit(word).hostname for word in sources if "://" in word)} <= set(registries)
        # A mirror on the host opens its own port alone, whatever its pages link to.
        other.seen.clear()
        assert fetch(workspace, HOST, other.port).exit_code
        assert other.seen == []
    assert "egress policy (registries)" in fetch(workspace, f"b.{HOST}", 80).excerpts["notices"][0]


@pytest.mark.slow_when_emulated
def test_the_manuals_example(daemon):
    (script,) = examples("network.md", "sh")
    script = f'keyvm() {{ {" ".join(KEYVM)} "$@"; }}\n{script}'
    output = subprocess.check_output(
        ["bash", "-ec", script], env=daemon.env, text=True, stdin=subprocess.DEVNULL
    )
    assert "allow: example.com *.example.org\ndenied: example.net (not_allowed" in output
