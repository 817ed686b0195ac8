"""/mcp, its OAuth flow, and feedback."""

import base64
import hashlib
import json
import ssl

import httpx
import pytest
import trustme
from features.teams.people import hosted, succeeded
from harness import refusal
from resources.egress.servers import HOST, Pages, serving

VERIFIER = "v" * 43
CALLBACK = "http://127.0.0.1:1/back?own=1"
METADATA = "/.well-known/oauth-authorization-server"
HANDSHAKE = {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": {"name": "a", "version": "1"}}


def on_mcp(server, token, method="initialize", **headers):
    body = {"jsonrpc": "2.0", "id": 1, "method": method, "params": HANDSHAKE}
    return server.send(
        "POST", "/mcp", token, json=body, headers={"Accept": "application/json, text/event-stream"} | headers
    )


class Connector:
    def __init__(self, server, method="none"):
        body = {"client_name": "Editor\n", "redirect_uris": [CALLBACK], "token_endpoint_auth_method": method}
        registered = succeeded(server.send("POST", "/register", json=body))
        self.server, self.identity = (
            server,
            {name: registered[name] for name in registered.keys() & {"client_id", "client_secret"}},
        )

    def authorize(self, **more):
        challenge = base64.urlsafe_b64encode(hashlib.sha256(VERIFIER.encode()).digest()).decode().rstrip("=")
        query = {
            "client_id": self.identity["client_id"],
            "response_type": "code",
            "code_challenge": challenge,
            "state": "a&b",
        }
        return self.server.send("GET", "/authorize", params=query | more)

    def code(self, person, *tools):
        consent = {
            "token": self.authorize().headers["location"].partition("#token=")[2],
            "project_id": person.project,
            "tool_permissions": tools,
        }
        back = httpx.URL(person.json("POST", "/v1/connections/approve", json=consent)["redirect_url"]).params
        assert (back["own"], back["state"]) == ("1", "a&b")
        assert back["iss"] == self.server.send("GET", METADATA).json()["issuer"]
        assert person.send("POST", "/v1/connections/approve", json=consent).status_code == 404
        return back["code"]

    def exchange(self, code, verifier=VERIFIER):
        return self.server.send(
            "POST",
            "/token",
            data=self.identity
            | {"grant_type": "authorization_code", "code": code, "code_verifier": verifier},
        )

    def refresh(self, tokens):
        return self.server.send(
            "POST",
            "/token",
            data=self.identity | {"grant_type": "refresh_token", "refresh_token": tokens["refresh_token"]},
        )


@pytest.mark.parametrize("method", ["none", "client_secret_post"])
def test_a_connection_is_a_key_and_ends_with_it(server, owner, method):
    connector, other = Connector(server, method), Connector(server)
    code = connector.code(owner, "files")
    assert [one.json()["error"] for one in (connector.exchange(code, "w" * 43), other.exchange(code))] == [
        "invalid_grant"
    ] * 2
    first = succeeded(connector.exchange(code))
    assert [one.json()["error"] for one in (connector.exchange(code), other.refresh(first))] == [
        "invalid_grant"
    ] * 2
    tokens = succeeded(connector.refresh(first))
    assert connector.refresh(first).json()["error"] == "invalid_grant"
    with hosted(server, tokens["access_token"]) as client:
        assert {"read_file", "exec"} & set(client.tools()) == {"read_file"}
    assert server.send("GET", "/v1/me", tokens["access_token"]).status_code == 401

    key = owner.json("GET", keys := f"/v1/projects/{owner.project}/api-keys")["data"][0]
    assert key["name"] == "Editor (MCP connector)"
    owner.json("DELETE", f"{keys}/{key['id']}")
    assert "resource_metadata=" in on_mcp(server, tokens["access_token"]).headers["www-authenticate"]
    assert connector.refresh(tokens).json()["error"] == "invalid_grant"


def test_a_connection_ends_when_its_client_says_so_or_its_person_leaves(server, owner):
    connector, member = Connector(server), owner.colleague()
    given_up, kept = (succeeded(connector.exchange(connector.code(member))) for _ in "12")
    unused = connector.code(member)
    succeeded(server.send("POST", "/revoke", data=connector.identity | {"token": given_up["refresh_token"]}))
    assert [on_mcp(server, one["access_token"]).status_code for one in (given_up, kept)] == [401, 200]
    member.json("DELETE", f"{owner.path}/members/{member.user['id']}")
    assert on_mcp(server, kept["access_token"]).status_code == 401
    assert connector.exchange(unused).json()["error"] == "invalid_grant"


def test_what_oauth_refuses(server, owner):
    for uri in ("javascript:alert(1)", "http://example.com/a", "data:text/html,a", "https://a.test/#b"):
        assert server.send("POST", "/register", json={"redirect_uris": [uri]}).status_code == 400
    assert server.send("POST", "/register", json={"redirect_uris": ["cursor://a/b"]}).status_code == 201
    assert (
        server.send(
            "POST", "/register", json={"redirect_uris": [CALLBACK], "client_name": "a" * 20_000}
        ).status_code
        == 413
    )
    connector = Connector(server)
    assert connector.authorize(redirect_uri="https://evil.example/").status_code == 400
    assert (
        "error=invalid_target"
        in connector.authorize(resource="https://other.example/mcp").headers["location"]
    )
    request = {"token": connector.authorize().headers["location"].partition("#token=")[2]}
    foreign = request | {"project_id": server.sign_up().project, "tool_permissions": []}
    assert owner.send("POST", "/v1/connections/approve", json=foreign).status_code == 404
    assert "error=access_denied" in owner.json("POST", "/v1/connections/deny", json=request)["redirect_url"]
    session = {"Mcp-Session-Id": on_mcp(server, owner.key.secret).headers["mcp-session-id"]}
    assert on_mcp(server, owner.new_key().secret, "ping", **session).status_code == 404


def test_a_native_client_may_choose_its_port_and_ask_for_offline_access(server):
    connector = Connector(server)
    asked = connector.authorize(
        redirect_uri=CALLBACK.replace(":1/", ":54321/"), scope="workspaces offline_access"
    )
    assert "/console/connect#" in asked.headers["location"]
    for other in (
        "http://127.0.0.1:2/other?own=1",
        "http://localhost:2/back?own=1",
        "http://a@127.0.0.1/back?own=1",
    ):
        assert connector.authorize(redirect_uri=other).status_code == 400
    refused = httpx.URL(connector.authorize(scope="admin").headers["location"]).params
    assert (refused["error"], refused["iss"]) == (
        "invalid_scope",
        server.send("GET", METADATA).json()["issuer"],
    )
    assert 'scope="workspaces"' in on_mcp(server, "none").headers["www-authenticate"]


@pytest.mark.parametrize("is_permitted", [True, False])
def test_a_client_can_be_known_by_the_url_of_its_document(new_server, tmp_path, is_permitted):
    authority, tls = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert(HOST).configure_cert(tls)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    permit = {"KEYVM_EGRESS_PERMIT": "127.0.0.1"} if is_permitted else {}
    server = new_server(REQUESTS_CA_BUNDLE=tmp_path / "ca.pem", **permit).start()
    assert server.send("GET", METADATA).json()["client_id_metadata_document_supported"]
    connector = Connector(server)
    with serving(Pages, tls=tls) as site:
        url = f"https://{HOST}:{site.port}"
        good = {"client_name": "Editor", "redirect_uris": [CALLBACK]}
        documents = {
            "/good": good,
            "/anothers": good | {"client_id": f"{url}/good"},
            "/script": good | {"redirect_uris": ["javascript:alert(1)"]},
            "/secret": good | {"token_endpoint_auth_method": "client_secret_post"},
            "/large": good | {"more": "a" * 20_000},
        }
        site.pages = {
            path: json.dumps({"client_id": url + path} | one).encode() for path, one in documents.items()
        }
        statuses = [connector.authorize(client_id=url + path).status_code for path in (*documents, "/text")]
        assert statuses == [302 if is_permitted else 400, *[400] * len(documents)]
        assert bool(site.seen) == is_permitted
        if is_permitted:
            connector.identity = {"client_id": f"{url}/good"}
            person = server.sign_up()
            tokens = succeeded(connector.refresh(succeeded(connector.exchange(connector.code(person)))))
            assert on_mcp(server, tokens["access_token"]).status_code == 200
            key = person.json("GET", f"/v1/projects/{person.project}/api-keys")["data"][0]
            assert key["name"] == f"{HOST}: Editor (MCP connector)"


@pytest.mark.parametrize("mode", ["legacy", "auto"])
def test_a_key_works_there_and_reads_no_file_of_the_host(server, owner, mode):
    with hosted(server, owner.key.secret, mode) as client:
        client.call("workspace_open", workspace_key="a", template="minimal")
        assert client.call("exec", workspace_key="a", command="echo hi")["stdout"] == "hi\n"
        assert len(client.tools()) <= 40
    with hosted(server, server.api_key, mode) as client:
        assert client.call("workspace_list")["workspaces"] == []
        local = [{"from": str(server.home / "api-key"), "to": "/a"}]
        for given in (
            {"file": "etc/hostname"},
            {"recipe": {"base": "minimal", "build": {"files": local}}},
            {"recipe": {"base": "minimal", "Build": {"Files": [{"FROM": "etc/hostname", "to": "/a"}]}}},
            {"recipe": {"image": "oci:/etc"}},
        ):
            assert client.error("template_build", template="a", **given)["code"] in (
                "invalid_arguments",
                "validation_failed",
            )
        assert (
            client.error("workspace_open", workspace_key="b", image="docker-archive:/etc/passwd")["code"]
            == "invalid_arguments"
        )


def test_feedback_is_sent_only_once_it_is_approved(server, owner):
    def inbox():
        found = succeeded(server.api.get("/v1/admin/feedback"))["data"]
        return [one for one in found if one["organization_id"] == owner.organization]

    with hosted(server, owner.new_key().secret) as client:
        assert "feedback" not in client.failure("workspace_status", workspace_key="none")
        letter = {"message": f"It broke with {owner.key.secret}", "category": "bug", "error_code": "timeout"}
        preview = client.call("send_feedback", **letter)
        assert (preview["sent"], preview["authorization_required"], inbox()) == (False, True, [])
        assert not client.call("send_feedback", **letter, user_approved=True)["duplicate"]
        assert client.call(
            "send_feedback",
            **letter | {"message": f" {letter['message'].replace('It', 'IT ')}"},
            user_approved=True,
        )["duplicate"]
    (kept,) = inbox()
    assert {name: kept[name] for name in preview["preview"]} == preview["preview"]
    assert (kept["message"], "agent" in kept["context"]) == ("It broke with sfk_[redacted]", True)
    answers = [owner.key.api.post("/v1/feedback", json={"message": str(number)}) for number in range(11)]
    assert (answers[9].status_code, refusal(answers[10])[:2]) == (201, (429, "rate_limited"))
