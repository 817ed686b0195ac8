import base64
import ssl

import pytest
import shardflux
import trustme
from client.support import client_of, keyvm, refused, sh
from harness import refusal, wait_until
from resources.egress.servers import HOST, Pages, serving

VALUE = "a b'c$d\u00e9-not-for-logs"


@pytest.fixture
def secret(name):
    return name.upper()


def stored_bytes(daemon):
    return b"".join(path.read_bytes() for path in daemon.home.iterdir() if path.is_file())


def test_the_sdk_binds_rotates_restricts_and_deletes(sdk, daemon, key, secret):
    project, extra = sdk.me()["api_key"]["project_id"], f"{secret}_2"
    made = sdk.secrets.create(project, secret, VALUE, idempotency_key=key)
    assert sdk.secrets.create(project, secret, VALUE, idempotency_key=key) == made
    sdk.secrets.create(project, extra, "two\nlines", allowed_tools=["exec"])
    workspace = sdk.open(key, "minimal", secrets=[secret])
    assert workspace.exec(f'printf %s "${secret}|${extra}"').stdout == f"{VALUE}|"
    assert workspace.exec(f'printf %s "${extra}"', secret_refs=[extra]).stdout == "two\nlines"

    raw = daemon.open(key)
    raw.json("POST", "/pty", json={"session_id": "t", "argv": ["printenv", secret]})
    wait_until(
        lambda: VALUE.encode() in base64.b64decode(raw.json("GET", "/pty/t/read")["data"]), "the terminal"
    )
    for path, fields, expected in (
        ("/pty", {"secret_refs": [extra]}, (403, "forbidden", "secret_not_allowed")),
        ("/exec", {"secret_refs": ["UNKNOWN"]}, (422, "validation_failed", "secret_not_available")),
        ("/exec", {"env": {secret: "x"}}, (422, "validation_failed", "env_collision")),
    ):
        assert refusal(raw.request("POST", path, json=raw.command("true", **fields))) == expected
    with pytest.raises(shardflux.ShardfluxApiError) as unbound:
        workspace.secrets.set([secret, extra, "UNKNOWN"])
    assert (unbound.value.details["names"], workspace.secrets.get()["names"]) == (
        [extra, "UNKNOWN"],
        [secret],
    )

    assert sdk.secrets.rotate(made["id"], "second")["version"]["version"] == 2
    sdk.secrets.update(made["id"], allowed_workspace_ids=[workspace.id])
    copy = workspace.fork(f"{key}/copy", wait=True)
    assert workspace.exec(f"echo ${secret}").stdout == "second\n"
    assert copy.secrets.get()["secrets"][0]["status"] == "not_allowed"
    with pytest.raises(shardflux.ShardfluxApiError) as forbidden:
        copy.exec("true")
    assert forbidden.value.status == 403

    shown = repr(
        (made, sdk.secrets.list(project), sdk.secrets.versions(made["id"]), workspace.refresh().data)
    )
    assert "not-for-logs" not in shown
    assert b"not-for-logs" not in stored_bytes(daemon)
    sdk.secrets.delete(made["id"])
    sdk.secrets.delete(made["id"])
    assert (workspace.secrets.get()["names"], copy.exec(f"echo ${secret}").stdout) == ([], "\n")


def test_bad_secrets_are_refused_without_being_quoted(client, daemon, secret):
    path = f"/v1/projects/{client.me().api_key.project_id}/secrets"
    for fields in (
        {"name": "lower"},
        {"value": VALUE + "\0"},
        {"value": VALUE * 4000},
        {"allowed_hosts": ["a/b"]},
    ):
        response = daemon.api.post(path, json={"name": secret, "value": VALUE} | fields)
        assert (response.status_code, "not-for-logs" in response.text) == (422, False)
    with refused("invalid_value"):
        client.secrets.set(secret, "x\r\nHost: other", hosts=["example.test"])
    with refused("secret_not_available"):
        client.open(secret, template="minimal", secrets=[secret])
    assert not client.list_workspaces(key=secret).data


def test_a_secret_for_a_host_reaches_its_https_headers_and_nothing_else(new_daemon, tmp_path):
    authority, tls, untrusted = trustme.CA(), *(ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER) for _ in range(2))
    authority.issue_cert(f"*.{HOST}").configure_cert(tls)
    trustme.CA().issue_cert(f"*.{HOST}").configure_cert(untrusted)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    daemon = new_daemon(KEYVM_EGRESS_PERMIT="127.0.0.1", REQUESTS_CA_BUNDLE=tmp_path / "ca.pem")
    with serving(Pages, tls=tls) as server, serving(Pages, tls=untrusted) as fake, serving(Pages) as plain:
        hosts = [option for one in (server, fake, plain) for option in ("--host", f"api.{HOST}:{one.port}")]
        keyvm(daemon, "secret", "set", "TOKEN", *hosts, input=b"\xef\xbb\xbfreal-token\r\n")
        with client_of(daemon) as client:
            workspace = client.open("a", template="minimal", secrets=["TOKEN"])
            placeholder, url = sh(workspace, "echo $TOKEN"), f"https://api.{HOST}:{server.port}"
            server.pages = {"/large": bytes(3 << 20)}
            script = f"""set -e; U={url}
                curl -fsS -H "X-Key: $TOKEN" -H 'Host: other.test' "$U/$TOKEN" $U/large | wc -c
                curl -fsSu "me:$TOKEN" {url} >/dev/null
                python3 -c "from urllib.request import *; urlopen(Request('$U', None, {{'X-Key': '$TOKEN'}}))"
                curl -fsSH "X-Key: $TOKEN" https://other.{HOST}:{server.port} >/dev/null
                curl -sX TRACE -H "X-Key: $TOKEN" {url} || true
                ! curl -skH "X-Key: $TOKEN" https://api.{HOST}:{fake.port} http://api.{HOST}:{plain.port}"""
            done = workspace.commands.run(script)
            assert (done.exit_code, done.stdout.strip()) == (0, str(len(placeholder) + 1 + (3 << 20))), done
            assert "did not prove its name" in " ".join(done.notices)
            keys = [headers["X-Key"] for _, headers in server.seen]
            assert keys == ["real-token", "real-token", None, "real-token", placeholder]
            assert (server.seen[0][0], server.seen[0][1]["Host"]) == (
                f"/{placeholder}",
                url.removeprefix("https://"),
            )
            assert base64.b64decode(server.seen[2][1]["Authorization"].split()[1]) == b"me:real-token"
            assert (fake.seen, plain.seen) == ([], [])

            workspace.set_secrets([])
            sh(workspace, f"curl -fsSH 'X-Key: {placeholder}' {url}")
            assert server.seen[-1][1]["X-Key"] == placeholder != "real-token"
