"""Signing in, roles, invitations, keys and the audit log."""

import csv
import io
import json
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest
import shardflux
from features.teams.people import PASSWORD, succeeded
from harness import refusal, wait_until
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect


def log_in(server, email, password=PASSWORD, **options):
    return server.send("POST", "/v1/auth/login", json={"email": email, "password": password}, **options)


def test_sign_up_is_closed_unless_it_is_opened_or_one_is_invited(daemon):
    body = {"email": "someone@example.com", "password": PASSWORD}
    assert refusal(daemon.api.post("/v1/auth/signup", json=body)) == (403, "forbidden", "signup_closed")
    link = {"token": succeeded(daemon.api.post("/v1/admin/links"))["url"].partition("#token=")[2]}
    signed_in = succeeded(daemon.api.post("/v1/auth/links/redeem", json=link))
    operator = {"Authorization": f"Bearer {signed_in['session_token']}"}
    assert refusal(daemon.api.post("/v1/auth/links/redeem", json=link))[2] == "invalid_link"
    path = f"/v1/organizations/{daemon.api.get('/v1/me').json()['api_key']['organization_id']}/invitations"
    invited = daemon.api.post(
        path, json={"email": " Someone@Example.com", "role": "member"}, headers=operator
    ).json()
    joined = succeeded(
        daemon.api.post("/v1/auth/signup", json=body | {"invitation": invited["url"].partition("=")[2]})
    )
    member = {"Authorization": f"Bearer {joined['session_token']}"}
    assert (
        refusal(daemon.api.post("/v1/organizations", json={"name": "a"}, headers=member))[2]
        == "signup_closed"
    )


@pytest.mark.single_host
def test_no_secret_is_stored_or_logged(server, owner):
    invitation = owner.invite()["token"]
    stored = b"".join(path.read_bytes() for path in server.home.glob("keyvm.db*")) + server.log.encode()
    assert b"$argon2id$" in stored
    for secret in (PASSWORD, owner.token[4:], owner.key.secret.rpartition("_")[2], invitation[4:]):
        assert secret.encode() not in stored


def test_guessing_is_stopped_and_tells_nothing(server, owner):
    email = owner.user["email"]
    assert log_in(server, f" {email.upper()} ").is_success
    with ThreadPoolExecutor(12) as pool:
        answers = list(pool.map(lambda _: log_in(server, email, "guess"), range(12)))
    assert sorted(one.status_code for one in answers) == [401] * 5 + [429] * 7
    assert int(log_in(server, email).headers["Retry-After"]) > 60
    assert log_in(server, email, headers={"X-Forwarded-For": "192.0.2.1"}).is_success
    known, unknown = (
        next(one for one in answers if one.status_code == 401),
        log_in(server, "nobody@example.com"),
    )
    assert known.json()["error"]["message"] == unknown.json()["error"]["message"]


@pytest.mark.parametrize(
    "path", ["/console/", "/v1/auth/options", "/v1/me", "/mcp", "/.well-known/oauth-authorization-server"]
)
def test_a_rebound_name_is_refused(server, owner, path):
    for host in ("evil.example", "127.0.0.1.evil.example", "evil.localhost", "keyvm.test.evil.example"):
        assert (
            refusal(server.send("GET", path, owner.key.secret, headers={"Host": host}))[2] == "unknown_host"
        )
    assert server.send("GET", path, owner.key.secret, headers={"Host": "KEYVM.test"}).status_code != 403


def test_another_sites_page_can_do_nothing(server, owner):
    answer = log_in(server, owner.user["email"], headers={"Origin": server.url})
    assert answer.is_success
    assert "set-cookie" not in answer.headers
    for origin in ("https://evil.example", "null", "http://127.0.0.1:1", "http://8000-abc.localhost"):
        assert refusal(log_in(server, owner.user["email"], headers={"Origin": origin}))[2] == "cross_origin"
        assert refusal(owner.send("POST", "/v1/auth/logout", headers={"Origin": origin}))[2] == "cross_origin"
    assert (
        "frame-ancestors 'none'" in server.send("GET", "/console/connect").headers["content-security-policy"]
    )
    assert server.send("GET", "/console/files/%2e%2e/__init__.py").status_code == 404


def test_a_new_password_ends_other_sessions_and_links(server, owner):
    other, link = (
        log_in(server, owner.user["email"]).json()["session_token"],
        owner.json("POST", "/v1/auth/links"),
    )
    change = {"current_password": "wrong", "new_password": "caf\u00e9 with a long name"}
    assert refusal(owner.send("POST", "/v1/auth/password/change", json=change))[2] == "invalid_credentials"
    owner.json("POST", "/v1/auth/password/change", json=change | {"current_password": PASSWORD})
    assert server.send("GET", "/v1/me", other).status_code == 401
    assert (
        server.send(
            "POST", "/v1/auth/links/redeem", json={"token": link["url"].partition("=")[2]}
        ).status_code
        == 404
    )
    assert log_in(server, owner.user["email"], "cafe\u0301 with a long name").is_success

    reset = succeeded(server.api.post("/v1/admin/password-resets", json={"email": owner.user["email"]}))
    body = {"token": reset["url"].partition("=")[2], "new_password": PASSWORD}
    assert [server.send("POST", "/v1/auth/password/reset/confirm", json=body).status_code for _ in "12"] == [
        200,
        404,
    ]
    assert owner.send("GET", "/v1/me").status_code == 401
    assert log_in(server, owner.user["email"]).is_success


def test_each_role_does_only_its_part(server, owner):
    admin, member, billing = map(owner.colleague, ("admin", "member", "billing"))

    def statuses(method, path, **options):
        return [one.send(method, path, **options).status_code for one in (billing, member, admin)]

    assert statuses("GET", "/v1/workspaces", project=owner.project) == [403, 200, 200]
    assert statuses(
        "POST", f"/v1/projects/{owner.project}/api-keys", json={"name": "a", "tool_permissions": []}
    ) == [403, 201, 201]
    assert statuses("POST", f"{owner.path}/projects", json={"name": "a"}) == [403, 403, 201]
    assert statuses("GET", f"{owner.path}/audit-events") == [403, 403, 200]
    assert statuses("PUT", f"{owner.path}/spend-policy", json={}) == [200, 403, 403]
    assert (
        statuses("POST", f"{owner.path}/invitations", json={"email": "a@b.test", "role": "owner"})
        == [403] * 3
    )
    assert statuses("PATCH", f"{owner.path}/members/{admin.user['id']}", json={"role": "owner"}) == [403] * 3
    assert statuses("DELETE", own := f"{owner.path}/members/{owner.user['id']}") == [403] * 3
    assert refusal(owner.send("DELETE", own))[2] == "last_owner"
    assert [member.revoke(key).status_code for key in (owner.key, member.new_key())] == [403, 204]

    pending = admin.invite()
    owner.json("DELETE", f"{owner.path}/members/{admin.user['id']}")
    assert admin.send("GET", "/v1/workspaces", project=owner.project).status_code == 404
    assert server.send("POST", "/v1/auth/invitation", json={"token": pending["token"]}).status_code == 404


def test_an_invitation_works_once_and_for_its_address(server, owner):
    guest, other = server.sign_up(), server.sign_up()
    replaced, invitation = (owner.invite(role, guest.user["email"]) for role in ("admin", "member"))

    def accept(person, which):
        return person.send("POST", "/v1/invitations/accept", json={"token": which["token"]})

    assert refusal(accept(other, invitation))[2] == "other_email"
    assert refusal(accept(guest, replaced))[2] == "invalid_link"
    assert accept(guest, invitation).json()["role"] == "member"
    assert refusal(accept(guest, invitation))[2] == "invalid_link"
    revoked = owner.invite(email=other.user["email"])
    owner.json("DELETE", f"{owner.path}/invitations/{revoked['id']}")
    assert refusal(accept(other, revoked))[2] == "invalid_link"


def test_a_terminal_is_cut_when_its_key_is_revoked_or_its_person_removed(server, owner):
    workspace, key, member = owner.key.open(), owner.new_key("pty"), owner.colleague()
    workspace.json("POST", "/pty", json={"session_id": "a"})
    url = f"{server.url.replace('http', 'ws')}{workspace.path}/pty/a/attach"
    token = key.api.post(f"{workspace.path}/tool-tokens").json()["token"]
    with (
        connect(url, additional_headers={"Authorization": f"Bearer {token}"}, proxy=None) as by_key,
        connect(url, subprotocols=["keyvm", member.token, owner.project], proxy=None) as by_person,
    ):
        owner.revoke(key)
        owner.json("DELETE", f"{owner.path}/members/{member.user['id']}")
        for socket in (by_key, by_person):
            with pytest.raises(ConnectionClosed):
                [socket.recv(10) for _ in range(100)]


def test_a_key_expires(owner):
    key = owner.new_key(expires_at=(datetime.now(UTC) + timedelta(seconds=1.5)).isoformat())
    assert key.api.get("/v1/me").is_success
    wait_until(lambda: key.api.get("/v1/me").status_code == 401, "its end", 10)


@pytest.mark.single_host
def test_the_audit_log_has_each_change_and_its_export_no_formula(owner):
    name = '=HYPERLINK("http://a.test";"b"),<b>'
    key = owner.new_key(name=name)
    workspace = key.open(" @SUM(1)", mode="file_first", labels={"customer": "-2+3"})
    workspace.request("POST", "/tool-tokens", json={"tools": ["exec"]})
    events = owner.json("GET", f"{owner.path}/audit-events")["data"]
    assert [(one["action"], one["actor_name"], one["target_name"], one["outcome"]) for one in events] == [
        ("issue_tool_token", name, " @SUM(1)", "denied"),
        ("open_workspace", name, " @SUM(1)", "success"),
        ("create_key", owner.user["email"], name, "success"),
        ("sign_up", owner.user["email"], None, "success"),
    ]
    export = f"{owner.path}/audit-events/export"
    assert [json.loads(line) for line in owner.send("GET", export).text.splitlines()] == events
    text = owner.send("GET", export, params={"format": "csv", "action": "open_"}).content.decode("utf-8-sig")
    assert [(row["actor_name"], row["target_name"]) for row in csv.DictReader(io.StringIO(text))] == [
        (f"'{name}", "' @SUM(1)")
    ]


@pytest.mark.single_host
def test_an_answered_request_is_in_the_audit_log_of_a_killed_daemon(new_server):
    server = new_server()
    server.start()
    owner = server.sign_up()
    owner.new_key().open("last", mode="file_first")
    server.kill()
    server.start()
    (newest, *_) = owner.json("GET", f"{owner.path}/audit-events")["data"]
    assert (newest["action"], newest["target_name"]) == ("open_workspace", "last")


def test_the_shardflux_sdk_manages_an_account(server, owner):
    account, _ = shardflux.ShardfluxAccount.login(
        email=owner.user["email"], password=PASSWORD, base_url=server.url, version_check=False
    )
    with account:
        project = account.projects.create(owner.organization, "second")
        made, again = (
            account.api_keys.create(project["id"], "a", tool_permissions=["exec"], idempotency_key="k")
            for _ in "12"
        )
        assert made == again
        with shardflux.Shardflux(api_key=made["secret"], base_url=server.url, version_check=False) as client:
            assert not client.send_feedback("Good").duplicate
        account.api_keys.revoke(project["id"], made["api_key"]["id"])
        assert account.audit.list(owner.organization).data[0]["action"] == "revoke_key"
        assert account.members.list(owner.organization).data[0]["role"] == "owner"
        account.auth.logout()


def test_a_files_link_ends_with_its_key(server, owner):
    workspace, key = owner.key.open(), owner.new_key("files")
    workspace.write("a", b"a")
    url = succeeded(key.api.post(f"{workspace.path}/files/links", json={"path": "a"}))["url"]
    assert server.http.get(url).content == b"a"
    succeeded(owner.revoke(key))
    assert server.http.get(url).status_code in (401, 403)
