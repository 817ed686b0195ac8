"""Members of the operator's own organization are kept from the folders that the operator has mounted."""

import re
import uuid

import pytest
from client.support import client_of, refused
from features.teams.people import Person, hosted, succeeded
from features.teams.walking import Walk, requests_in
from harness import refusal
from resources.templates.recipes import build

from keyvm import Client
from keyvm.models.accounts import PERMISSIONS

pytestmark = pytest.mark.single_host


@pytest.fixture
def operator(server):
    link = succeeded(server.api.post("/v1/admin/links"))["url"]
    redeemed = server.send("POST", "/v1/auth/links/redeem", json={"token": link.partition("#token=")[2]})
    return Person(server, succeeded(redeemed))


@pytest.fixture
def mounts(tmp_path):
    (tmp_path / "diary").write_text("private")
    return [{"host_path": str(tmp_path), "guest_path": "/w"}]


class Mounted(Walk):
    """The operator's workspace, for the walk over every route."""

    def __init__(self, server, operator, workspace):
        self.server = server
        self.own = {"workspace_id": workspace.id, "operation_id": workspace.reply["operation"]["id"]}
        self.requests = list(requests_in(succeeded(server.api.get("/v1/openapi.json"))))
        names = {name for _, path, _ in self.requests for name in re.findall(r"{(\w+_id|slug)}", path)}
        self.ids = {name: str(uuid.uuid4()) for name in names} | self.own | {"project_id": operator.project}


def test_no_route_leads_a_member_into_the_operators_folders(server, operator, mounts):
    workspace, admin = server.open("mounted", mounts=mounts), operator.colleague("admin")
    workspace.json("PUT", "/ports/8000")
    key, mounted = admin.new_key(*PERMISSIONS), Mounted(server, operator, workspace)
    server.holders.remove(key)

    mounted.require_shut_out(key.secret, mounted.own)
    mounted.require_shut_out(admin.token, mounted.own, project=operator.project)
    for body, reason in (
        ({"key": "mounted"}, "host_folders"),
        ({"key": "b", "like": "mounted"}, "workspace_not_found"),
        ({"key": "b", "like": workspace.id}, "workspace_not_found"),
        ({"key": "b", "mounts": mounts}, None),
    ):
        assert refusal(key.api.post("/v1/workspaces/open", json=body))[2] == reason
    with hosted(server, key.secret) as agent:
        assert agent.error("read_file", workspace_key="mounted", path="/w/diary")["code"] == "not_found"
    wish = {"name": "a", "tool_permissions": [], "host_folders": True}
    assert (
        refusal(admin.send("POST", f"/v1/projects/{operator.project}/api-keys", json=wish))[2]
        == "host_folders"
    )

    read = f"{workspace.path}/files?path=/w/diary"
    assert operator.send("GET", read, project=operator.project).text == "private"
    for host_folders, status in ((False, 404), (True, 200)):
        own = operator.new_key("files", host_folders=host_folders)
        server.holders.remove(own)
        assert own.api.get(read).status_code == status


def test_nothing_that_a_member_sets_runs_beside_the_operators_folders(server, operator, mounts, name):
    admin = operator.colleague("admin")
    key = admin.new_key(*PERMISSIONS)
    server.holders.remove(key)
    secret = name.upper()

    def publish(client, who):
        build(client, name, f"mkdir -p /opt/tools; echo {who} >/opt/tools/who", immutable=["/opt/tools"])

    with client_of(server) as own, Client(api_url=server.url, api_key=key.secret) as theirs:
        publish(own, "operator")
        own.secrets.set(secret, "operator")
        workspace = server.open(template=name, mounts=mounts, secrets=[secret])
        publish(theirs, "member")
        build(own, f"{name}-derived", base=name)
        for template in (name, f"{name}-derived"):
            with refused("host_folders"):
                own.open("a", template=template, mounts=mounts)
        with refused("host_folders"):
            theirs.secrets.set(secret, "member")

    accounts = [
        person.json(
            "POST",
            "/v1/agent-accounts",
            json={"label": name, "provider": who, "variables": {who.upper(): who}},
        )
        for person, who in ((operator, "ours"), (admin, "theirs"))
    ]
    workspace.suspend()
    workspace.resume()
    show = f"echo $(cat /opt/tools/who) ${secret} $OURS $THEIRS"
    assert workspace.sh(show) == "operator operator ours"
    assert server.open(template=f"{name}@2", mounts=mounts).sh("cat /opt/tools/who") == "member"
    assert server.open(template=name).sh(show) == "member ours theirs"
    for account in accounts:
        operator.json("DELETE", f"/v1/agent-accounts/{account['id']}")
