"""Every route and every tool, with each credential that must not open it. Nothing here lists them."""

import uuid

import pytest
from features.teams.people import hosted, succeeded
from features.teams.walking import Walk, requests_in, simplest

from keyvm.mcp import load_config
from keyvm.mcp.tool_list import callable_tools
from keyvm.models.accounts import PERMISSIONS

PUBLIC = {
    *("/v1/health", "/v1/proof", "/v1/client-versions", "/v1/template-recipe.schema.json"),
    *(f"/v1/auth/{name}" for name in ("options", "signup", "login", "invitation", "links/redeem")),
    *(f"/v1/auth/{name}" for name in ("password/reset/confirm", "oidc/start", "oidc/finish")),
}
# They reach into no guest, so any token of the workspace will do.
NEED_NO_PERMISSION = ("/wake-hint", "/idle", "/keepalive")


class Victim(Walk):
    """An organization with one of everything."""

    def __init__(self, server):
        self.server, self.owner = server, server.sign_up()
        owner, api, project = self.owner, self.owner.key.api, f"/v1/projects/{self.owner.project}"
        self.workspace = workspace = owner.key.open("victims-key", idle_policy="never")
        workspace.json("PUT", "/ports/8000")
        recipe = {"template_slug": "victims-template", "recipe": {"base": "minimal"}}
        build = succeeded(api.post(f"{owner.path}/template-builds", json=recipe))
        while not build["completed_at"]:
            build = succeeded(
                api.get(f"{owner.path}/template-builds/{build['id']}", headers={"Prefer": "wait=20"})
            )
        asked, login = (
            {"kind": "deploy", "summary": "a"},
            {"site": "a.test", "username": "a", "password": "a"},
        )
        account = {"label": "a", "variables": {"B": "b"}}
        self.of_project = {
            "project_id": owner.project,
            "workspace_id": workspace.id,
            "operation_id": workspace.reply["operation"]["id"],
            "secret_id": succeeded(api.post(f"{project}/secrets", json={"name": "A", "value": "a"}))["id"],
            "volume_id": succeeded(api.post(f"{project}/volumes/open", json={"name": "a"}))["volume"]["id"],
            "api_key_id": owner.key.record["id"],
            "request_id": succeeded(api.post("/v1/approval-requests", json=asked))["id"],
        }
        self.ids = self.of_project | {
            "organization_id": owner.organization,
            "slug": "victims-template",
            "build_id": build["id"],
            "user_id": owner.user["id"],
            "invitation_id": owner.invite()["id"],
            "session_id": owner.json("GET", "/v1/auth/session")["session"]["id"],
            "feedback_id": succeeded(api.post("/v1/feedback", json={"message": "a"}))["id"],
            "rule_id": owner.json("POST", "/v1/approval-rules", json={"tool": "publish", "pattern": ""})[
                "id"
            ],
            "login_id": owner.json("POST", "/v1/site-logins", json=login)["id"],
            "agent_account_id": owner.json("POST", "/v1/agent-accounts", json=account)["id"],
        }
        workspace.start("sleep 999", session_id=self.ids["session_id"])
        self.requests = list(requests_in(succeeded(api.get("/v1/openapi.json"))))

    def is_unharmed(self):
        session = self.workspace.json("GET", f"/exec/{self.ids['session_id']}")
        return session["state"] == "running" and self.owner.send("GET", "/v1/me").is_success


@pytest.fixture(scope="module")
def victim(shared_server):
    made = Victim(shared_server)
    assert len(made.requests) > 150
    yield made
    assert made.is_unharmed()
    shared_server.delete_workspaces()


@pytest.fixture(scope="module")
def stranger(victim):
    return victim.server.sign_up()


def revoked_key_and_its_token(victim):
    key = victim.owner.new_key(*PERMISSIONS)
    token = succeeded(key.api.post(f"{victim.workspace.path}/tool-tokens"))["token"]
    succeeded(victim.owner.revoke(key))
    return key.secret, token


def token_of_a_neighbour(victim):
    return victim.owner.key.open("neighbour", mode="file_first").json("POST", "/tool-tokens")["token"]


def sibling_key(victim):
    project = victim.owner.json("POST", f"{victim.owner.path}/projects", json={"name": uuid.uuid4().hex})
    return victim.owner.new_key(*PERMISSIONS, project=project["id"]).secret


def test_without_a_living_credential_only_the_public_routes_answer(victim):
    key, token = victim.owner.key.secret, victim.workspace.json("POST", "/tool-tokens")["token"]
    for credential in (
        None,
        *revoked_key_and_its_token(victim),
        f"{key[:-1]}x",
        f"{token[:-1]}x",
        f"{victim.owner.token}x",
    ):
        private = (one for one in victim.requests if one[1] not in PUBLIC)
        assert [one[:2] for one in private if victim.answer(one, credential, victim.ids)[0] != 401] == []
        assert not credential or credential not in victim.server.log
    paths = succeeded(victim.server.api.get("/v1/openapi.json"))["paths"]
    assert {
        path for path in paths if any(one.get("security") == [] for one in paths[path].values())
    } == PUBLIC


def test_another_organization_gets_nothing(victim, stranger):
    victim.require_shut_out(stranger.key.secret, victim.ids)
    victim.require_shut_out(stranger.token, victim.ids)
    victim.require_shut_out(stranger.token, victim.ids, project=stranger.project)
    assert stranger.send("GET", "/v1/workspaces", project=victim.owner.project).status_code == 404


def test_another_project_of_the_organization_gets_nothing(victim):
    victim.require_shut_out(sibling_key(victim), victim.of_project)


def test_another_workspaces_token_gets_nothing(victim):
    victim.require_shut_out(token_of_a_neighbour(victim), victim.ids)


def test_a_key_without_permissions_reaches_into_no_guest(victim):
    """The routes of a guest are those that take tool tokens."""
    token, bare = token_of_a_neighbour(victim), victim.owner.new_key().secret
    inside = [
        one
        for one in victim.requests
        if "{workspace_id}" in one[1] and victim.answer(one, token, victim.ids)[0] != 401
    ]
    inside = [one for one in inside if not one[1].endswith(NEED_NO_PERMISSION)]
    inside += [
        one for one in victim.requests if one[0] == "POST" and one[1].endswith(("-builds", "-as-template"))
    ]
    assert len(inside) > 40
    assert [one[:2] for one in inside if victim.answer(one, bare, victim.ids)[0] != 403] == []


def test_a_key_opens_no_route_for_people_and_a_session_alone_no_project(victim):
    paths = succeeded(victim.server.api.get("/v1/openapi.json"))["paths"]
    expected = {"auth": 401, "teams": 403, "audit": 403}
    for request in (one for one in victim.requests if one[0] != "SOCKET" and one[1] not in PUBLIC):
        tag = paths[request[1]][request[0].lower()]["tags"][0]
        if tag in expected or "/admin/" in request[1]:
            assert victim.answer(request, victim.owner.key.secret, victim.ids)[0] == expected.get(tag, 403), (
                request
            )
        if "/workspaces" in request[1] or "/admin/" in request[1]:
            assert victim.answer(request, victim.owner.token, victim.ids)[0] == 403, request


def test_no_tool_gets_in(victim, stranger):
    tools = callable_tools(load_config({}))
    dead = (None, *revoked_key_and_its_token(victim), token_of_a_neighbour(victim), victim.owner.token)
    for tool, credential in ((tool, credential) for tool in tools for credential in dead):
        call = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": tool.name}}
        assert victim.server.send("POST", "/mcp", credential, json=call).status_code == 401

    def refusal(client, tool, key, operation_id):
        arguments = simplest(tool.schema({}, {}), None) | {"workspace_key": key}
        arguments |= {"operation_id": operation_id} if "operation_id" in arguments else {}
        error = client.error(tool.name, **arguments)
        return error["code"], error["message"].replace(key, "KEY")

    on_workspaces = [
        tool for tool in tools if tool.modes and tool.name not in ("workspace_open", "workspace_list")
    ]
    # These open a key that their project lacks. `in_workspace` wraps all of them but two.
    opening = [
        tool
        for tool in on_workspaces
        if tool.effect != "reads"
        and (hasattr(tool.handler, "__wrapped__") or tool.name in ("exec", "workspace_exec_input"))
    ]
    with hosted(victim.server, victim.owner.key.secret) as client:
        client.call("write_file", workspace_key="victims-key", path="a", content="the victim's")
    for key in (stranger.key.secret, sibling_key(victim)):
        with hosted(victim.server, key) as client:
            assert client.call("workspace_list")["workspaces"] == []
            for tool in (tool for tool in on_workspaces if tool not in opening):
                real = refusal(client, tool, "victims-key", victim.ids["operation_id"])
                assert (tool.name, real[0]) == (tool.name, "not_found")
                assert real == refusal(client, tool, "nobodys-key", str(uuid.uuid4()))
            # They must land in a workspace of their own. A file-first one spares each of them a machine.
            client.call("workspace_open", workspace_key="victims-key", mode="file_first")
            assert client.error("read_file", workspace_key="victims-key", path="a")["code"] == "not_found"
            for tool in opening:
                arguments = simplest(tool.schema({}, {}), None) | {"workspace_key": "victims-key"}
                result = client.begin(tool.name, **arguments).result()
                assert result.is_error or "file_first" in tool.modes, tool.name
                assert victim.workspace.id not in result.model_dump_json(), tool.name
    with hosted(victim.server, victim.owner.key.secret) as client:
        assert client.call("read_file", workspace_key="victims-key", path="a")["content"] == "the victim's"
    with hosted(victim.server, victim.owner.new_key().secret) as client:
        guarded = [tool for tool in on_workspaces if tool.permission and "processful" in tool.modes]
        assert len(guarded) > 20
        assert not {tool.name for tool in guarded} & set(client.tools())
        assert {tool.name: refusal(client, tool, "victims-key", "")[0] for tool in guarded} == {
            tool.name: "forbidden" for tool in guarded
        }


@pytest.mark.parametrize("port", [61003, 61004], ids=["viewer", "chromium"])
def test_a_port_that_drives_the_desktop_takes_its_permission(victim, port):
    api, path = victim.owner.new_key("browser").api, f"{victim.workspace.path}/ports/{port}"
    succeeded(api.put(path))
    assert {api.post(f"{path}/{way}", json={}).status_code for way in ("tokens", "links", "callback")} == {
        403
    }
