"""Renaming and deleting projects, organizations and people, and changes that say what they do."""

from client.support import keyvm
from features.teams.asking import answer, ask, set_policy, state_of
from features.teams.people import PASSWORD, succeeded
from harness import refusal


def delete(person, path, name):
    return person.send("DELETE", path, params={"confirm_name": name})


def test_a_project_goes_only_when_it_is_named_and_empty(server, owner):
    path = "/v1/projects/" + owner.json("POST", f"{owner.path}/projects", json={"name": "spare"})["id"]
    key, member = owner.new_key(project=path.rpartition("/")[2]), owner.colleague()
    workspace = key.open(mode="file_first")
    succeeded(key.api.post(f"{path}/secrets", json={"name": "A", "value": "a"}))
    assert owner.json("PATCH", path, json={"name": "old"})["name"] == "old"
    contents = owner.json("GET", f"{path}/contents")
    assert (contents["workspaces"], contents["api_keys"], contents["secrets"]) == (1, 1, 1)
    assert refusal(delete(member, path, "old"))[0] == 403
    assert refusal(delete(owner, path, "spare"))[2] == "confirm_name_mismatch"
    assert refusal(delete(owner, path, "old"))[2] == "not_empty"

    succeeded(workspace.request("DELETE", "", headers={"Prefer": "wait=20"}))
    succeeded(delete(owner, path, " OLD "))
    server.holders.remove(key)
    assert (key.api.get("/v1/me").status_code, owner.send("GET", path).status_code) == (401, 404)
    assert refusal(delete(owner, f"/v1/projects/{owner.project}", "default"))[2] == "last_project"
    owner.json("POST", f"{owner.path}/projects", json={"name": "old"})


def test_a_person_goes_once_no_organization_needs_them(server, owner):
    admin, email = owner.colleague("admin"), owner.user["email"]
    name = owner.json("PATCH", owner.path, json={"name": "Acme"})["name"]
    assert refusal(delete(owner, "/v1/account", email))[2] == "last_owner"
    assert refusal(delete(admin, owner.path, name))[0] == 403
    succeeded(delete(owner, owner.path, name))
    server.holders.remove(owner.key)
    assert (admin.json("GET", "/v1/me")["memberships"], owner.key.api.get("/v1/me").status_code) == ([], 401)

    succeeded(delete(owner, "/v1/account", email))
    assert (
        server.send("POST", "/v1/auth/login", json={"email": email, "password": PASSWORD}).status_code == 401
    )
    assert server.sign_up(email=email).user["id"] != owner.user["id"]
    succeeded(server.api.delete("/v1/admin/people", params={"email": admin.user["email"]}))
    assert admin.send("GET", "/v1/me").status_code == 401


def test_the_command_says_what_goes_and_takes_the_workspaces(server, owner):
    project = owner.json("POST", f"{owner.path}/projects", json={"name": "spare"})["id"]
    key = owner.new_key(project=project)
    key.open()
    succeeded(key.api.post(f"/v1/projects/{project}/volumes/open", json={"name": "a"}))
    as_owner = {"env": {"KEYVM_SESSION_TOKEN": owner.token}}
    keyvm(server, "projects", "rename", "spare", "old", **as_owner)
    assert (
        b"1 workspace, 1 volume, 1 API key"
        in keyvm(server, "projects", "rm", "old", code=1, **as_owner).stderr
    )
    assert key.api.get("/v1/me").is_success
    keyvm(server, "projects", "rm", "old", "--yes", **as_owner)
    server.holders.remove(key)
    assert key.api.get("/v1/me").status_code == 401
    keyvm(server, "account", "rename", "Ada", **as_owner)
    keyvm(server, "organizations", "rename", owner.organization, "Acme", **as_owner)
    assert b"Acme" in keyvm(server, "organizations", "ls", **as_owner).stdout
    keyvm(server, "organizations", "rm", "acme", "--yes", **as_owner)
    server.holders.remove(owner.key)
    keyvm(server, "account", "rm", "--yes", **as_owner)
    assert owner.send("GET", "/v1/me").status_code == 401


def test_a_change_of_the_policy_approves_only_what_was_seen(owner):
    request = ask(owner.key)
    refused = owner.send("PUT", "/v1/approval-policy", json={"default": "autonomous", "may_approve": []})
    assert [one["id"] for one in refused.json()["error"]["details"]["requests"]] == [request["id"]]
    assert owner.json("GET", "/v1/approval-policy")["default"] != "autonomous"
    assert state_of(owner.key, request) == "pending"
    set_policy(owner, default="autonomous", may_approve=[request["id"]])
    assert state_of(owner.key, request) == "allowed"


def test_a_member_without_a_seat_approves_nothing(server, owner):
    member, payment = owner.colleague(), ask(owner.key, "spend", amount_usd=5)
    server.bill(owner, plan="team", seats=2)
    owner.json("PUT", f"{owner.path}/seats/auto-assign", json={"enabled": False})
    owner.send("POST", f"{owner.path}/seats/assignments", json={"user_id": owner.user["id"]})
    owner.send("DELETE", f"{owner.path}/seats/assignments/{member.user['id']}")
    assert "seat" in refusal(answer(member, payment["id"], "allow_once"))[2]
    assert state_of(owner.key, payment) == "pending"
