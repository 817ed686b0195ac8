"""A change to people, credentials or resources that the database refuses has changed nothing."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from client.support import eventually
from features.teams.asking import ask, save_login
from features.teams.people import PASSWORD, succeeded
from features.teams.test_hosted import Connector
from harness import refusal
from resources.templates.recipes import build
from workspaces.test_locked_database import locked

from keyvm import Client
from keyvm.models.accounts import PERMISSIONS

pytestmark = pytest.mark.single_host
UNAVAILABLE = (503, "dependency_unavailable", "store_unavailable")


def token_of(link):
    return link["url"].partition("#token=")[2]


def test_refused_changes_leave_everything_as_it_was(server, owner):
    project, member, key = f"/v1/projects/{owner.project}", owner.colleague(), owner.new_key(*PERMISSIONS)
    workspace, api = owner.key.open(idle_policy="never"), owner.key.api
    workspace.json("PUT", "/ports/8000")
    workspace.json("POST", "/ports/8000/callback")
    secret = succeeded(api.post(f"{project}/secrets", json={"name": "A", "value": "first"}))
    workspace.json("PUT", "/secrets", json={"names": ["A"]})
    volume = succeeded(api.post(f"{project}/volumes/open", json={"name": "a"}))["volume"]
    with Client(api_url=server.url, api_key=owner.key.secret) as client:
        build(client, "tools", publish=False)
        running = client.templates.build(
            "slow", {"base": "minimal", "build": {"steps": [{"name": "a", "run": "sleep 600"}]}}
        )
        eventually(lambda: "running" in str(client.templates.builds("slow")[0].steps), 120)
    asked, login = ask(owner.key), save_login(owner)
    rule = owner.json("POST", "/v1/approval-rules", json={"tool": "publish", "pattern": "a"})
    accounts = [
        owner.json("POST", "/v1/agent-accounts", json={"label": label, "variables": {"B": label}})["id"]
        for label in ("one", "two")
    ]
    member_key, invitation = member.new_key(), owner.invite()
    link = token_of(owner.json("POST", "/v1/auth/links"))
    reset = token_of(
        succeeded(server.api.post("/v1/admin/password-resets", json={"email": member.user["email"]}))
    )
    connector = Connector(server)
    connected, code = succeeded(connector.exchange(connector.code(owner))), connector.code(owner)
    builds, person = f"{owner.path}/template-builds", f"{owner.path}/members/{member.user['id']}"
    requests = [
        ("DELETE", f"{project}/api-keys/{key.record['id']}", None),
        ("POST", f"{project}/api-keys", {"name": "b", "tool_permissions": []}),
        ("PUT", f"{project}/egress-ceiling", {"mode": "none"}),
        ("PUT", f"{project}/retention", {"delete_after_idle_days": 1}),
        ("POST", f"{owner.path}/projects", {"name": "b"}),
        ("PATCH", person, {"role": "admin"}),
        ("DELETE", person, None),
        ("DELETE", f"{owner.path}/invitations/{invitation['id']}", None),
        ("PUT", f"{owner.path}/seats/auto-assign", {"enabled": False}),
        ("POST", "/v1/auth/password/change", {"current_password": PASSWORD, "new_password": "b" * 12}),
        ("POST", "/v1/auth/password/reset/confirm", {"token": reset, "new_password": "b" * 12}),
        ("POST", "/v1/auth/links/redeem", {"token": link}),
        ("POST", "/v1/auth/logout", None),
        ("POST", f"/v1/needs-you/{asked['id']}/answer", {"decision": "allow_always"}),
        ("PUT", "/v1/approval-policy", {"default": "autonomous"}),
        ("DELETE", f"/v1/approval-rules/{rule['id']}", None),
        ("PATCH", f"/v1/site-logins/{login['id']}", {"username": "b"}),
        ("DELETE", f"/v1/site-logins/{login['id']}", None),
        ("POST", f"/v1/agent-accounts/{accounts[1]}/activate", None),
        ("POST", f"/v1/secrets/{secret['id']}/versions", {"value": "second"}),
        ("PATCH", f"/v1/secrets/{secret['id']}", {"allowed_tools": []}),
        ("POST", f"{project}/volumes/open", {"name": "a", "quota_gib": 2}),
        ("POST", f"{project}/volumes/open", {"name": "b"}),
        ("DELETE", f"{project}/volumes/{volume['id']}", None),
        ("POST", "/v1/templates/tools/versions/1/publish", None),
        ("PUT", "/v1/templates/tools/computer-use", {"enabled": True}),
        ("DELETE", "/v1/templates/tools", None),
        ("POST", builds, {"template_slug": "b", "recipe": {"base": "minimal"}}),
        ("POST", f"{builds}/{running.id}/cancel", None),
        ("PUT", f"{workspace.path}/ports/8001", None),
        ("DELETE", f"{workspace.path}/ports/8000", None),
        ("POST", f"{workspace.path}/ports/8000/callback", None),
        ("DELETE", f"{workspace.path}/ports/8000/callback", None),
    ]
    lists = [
        *(f"{project}{end}" for end in ("", "/api-keys", "/retention", "/secrets", "/volumes")),
        *(
            f"{owner.path}/{end}"
            for end in ("projects", "members", "invitations", "seats", "template-builds")
        ),
        *(
            f"/v1/{end}"
            for end in ("needs-you", "approval-policy", "site-logins", "agent-accounts", "templates")
        ),
        *(f"{workspace.path}/{end}" for end in ("ports", "egress")),
        "/v1/auth/sessions",
    ]

    def everything():
        shown = {path: owner.json("GET", path, project=owner.project) for path in lists}
        for listed in shown[f"{project}/api-keys"]["data"]:
            del listed["last_used_at"]
        keys = [one.api.get("/v1/me").status_code for one in (key, member_key)]
        return shown, keys, workspace.sh("echo $A $B"), sorted(server.home.glob("volumes/v1/*"))

    def send(method, path, body):
        return refusal(owner.send(method, path, json=body, project=owner.project))

    before = everything()
    with locked(server), ThreadPoolExecutor(len(requests) + 2) as pool:
        oauth = [pool.submit(connector.refresh, connected), pool.submit(connector.exchange, code)]
        answers = {(*request[:2], str(request[2])): pool.submit(send, *request) for request in requests}
        assert {request: answer.result() for request, answer in answers.items()} == dict.fromkeys(
            answers, UNAVAILABLE
        )
        assert [answer.result().status_code for answer in oauth] == [503, 503]
        assert everything() == before
    assert everything() == before

    # What works only once has not been used up.
    succeeded(connector.refresh(connected))
    succeeded(connector.exchange(code))
    for path, body in (
        ("login", {"email": owner.user["email"], "password": PASSWORD}),
        ("links/redeem", {"token": link}),
        ("password/reset/confirm", {"token": reset, "new_password": "b" * 12}),
    ):
        succeeded(server.send("POST", f"/v1/auth/{path}", json=body))
    succeeded(api.post(f"{builds}/{running.id}/cancel"))
    eventually(lambda: succeeded(api.get(f"{builds}/{running.id}"))["state"] == "canceled")


def test_changes_at_once_to_one_record_are_all_kept(owner):
    project, api = f"/v1/projects/{owner.project}", owner.key.api
    secret = (
        f"/v1/secrets/{succeeded(api.post(f'{project}/secrets', json={'name': 'A', 'value': 'a'}))['id']}"
    )
    volume = succeeded(api.post(f"{project}/volumes/open", json={"name": "a"}))["volume"]["id"]
    for number in range(2, 8):
        ceiling = {"mode": "allowlist", "allow": [f"{number}.example.test"]}
        requests = [
            ("PUT", f"{project}/egress-ceiling", ceiling),
            ("PUT", f"{project}/retention", {"delete_after_idle_days": number}),
            ("POST", f"{secret}/versions", {"value": "b"}),
            ("PATCH", secret, {"description": str(number)}),
            ("GET", f"{project}/volumes/{volume}", None),
            ("POST", f"{project}/volumes/open", {"name": "a", "quota_gib": number}),
        ]
        with ThreadPoolExecutor(len(requests)) as pool:
            list(pool.map(lambda one: owner.json(*one[:2], json=one[2], project=owner.project), requests))
        stored = succeeded(api.get(secret))
        assert (stored["version"], stored["description"]) == (number, str(number))
        assert owner.json("GET", project)["egress_ceiling"] == ceiling
        assert succeeded(api.get(f"{project}/retention"))["delete_after_idle_days"] == number
        assert succeeded(api.get(f"{project}/volumes/{volume}"))["quota_gib"] == number
