"""What becomes of a person's keys and saved logins when they leave."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from features.ports.visiting import serve_site, visitor
from features.teams.asking import SECRET, save_login
from features.teams.people import succeeded
from harness import refusal


def path_of(member):
    return f"{member.path}/members/{member.user['id']}"


def works(key):
    return key.api.get("/v1/me").is_success


WAYS_OUT = {
    "removed": lambda owner, member: owner.json("DELETE", path_of(member)),
    "left": lambda owner, member: member.json("DELETE", path_of(member)),
    "made billing": lambda owner, member: owner.json("PATCH", path_of(member), json={"role": "billing"}),
}


@pytest.mark.parametrize("way", WAYS_OUT)
def test_keys_and_logins_end_with_their_person(server, owner, way):
    member = owner.colleague()
    second = owner.json("POST", f"{owner.path}/projects", json={"name": "b"})["id"]
    keys = [member.new_key(), member.new_key(project=second)]
    save_login(member)
    elsewhere = member.json("POST", "/v1/organizations", json={"name": "Own"})["id"]
    project = member.json("GET", f"/v1/organizations/{elsewhere}/projects")["data"][0]["id"]
    own = member.new_key(project=project)

    WAYS_OUT[way](owner, member)

    assert [works(key) for key in (*keys, own, owner.key)] == [False, False, True, True]
    assert all(one["revoked_at"] for one in owner.json("GET", f"/v1/projects/{second}/api-keys")["data"])
    assert owner.json("GET", "/v1/site-logins")["data"] == []
    save_login(owner)


def test_an_admin_takes_over_only_what_they_name(owner):
    admin, member = owner.colleague("admin"), owner.colleague()
    kept, ended = member.new_key(name="ci"), member.new_key(name="laptop")
    login, _ = save_login(member), save_login(member, username="private")
    held = admin.json("GET", f"{path_of(member)}/credentials")
    assert (len(held["api_keys"]), len(held["logins"])) == (2, 2)
    assert member.send("GET", f"{path_of(admin)}/credentials").status_code == 403
    for person, wrong, status in ((admin, owner.key.record["id"], 422), (member, kept.record["id"], 403)):
        assert refusal(person.send("DELETE", path_of(member), params={"take_over": wrong}))[0] == status
    stays = {"role": "admin", "take_over": [login["id"]]}
    assert refusal(admin.send("PATCH", path_of(member), json=stays))[2] == "invalid_take_over"
    assert works(ended)

    admin.json("DELETE", path_of(member), params={"take_over": [kept.record["id"], login["id"]]})

    assert [works(kept), works(ended)] == [True, False]
    (left,) = owner.json("GET", "/v1/site-logins")["data"]
    assert (left["id"], left["owner_user_id"]) == (login["id"], admin.user["id"])
    path = f"/v1/site-logins/{login['id']}"
    for response in (
        admin.send("POST", f"{path}/reveal"),
        admin.send("PATCH", path, json={"site": "a.test"}),
    ):
        assert refusal(response)[2] == "not_yours"
        assert SECRET[:9] not in response.text
    logged = owner.json("GET", f"{owner.path}/audit-events", params={"action": "remove_member"})["data"]
    assert kept.record["id"] in logged[0]["target_name"]
    owner.json("DELETE", path_of(admin))
    assert (works(kept), owner.json("GET", "/v1/site-logins")["data"]) == (False, [])


def test_nothing_that_is_made_during_a_removal_outlives_it(owner):
    member = owner.colleague()

    def act(number):
        if number == 10:
            return succeeded(owner.send("DELETE", path_of(member)))
        if number % 2:
            body = {"name": "a", "tool_permissions": []}
            return member.send("POST", f"/v1/projects/{owner.project}/api-keys", json=body)
        return member.send(
            "POST", "/v1/site-logins", json={"site": "a.test", "username": str(number), "password": "a"}
        )

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(act, range(30)))
    keys = owner.json("GET", f"/v1/projects/{owner.project}/api-keys")["data"]
    assert len(keys) > 1
    assert [one["name"] for one in keys if not one["revoked_at"]] == ["First key"]
    assert owner.json("GET", "/v1/site-logins")["data"] == []


def test_ways_into_a_port_end_with_whoever_made_them(owner):
    workspace, member, key = owner.key.open(), owner.colleague(), owner.new_key()
    url = serve_site(workspace)["url"]

    def ways_in(token, **more):
        """Returns a function that tries a token, a link, the link's cookie and the callback."""
        port_token, link, callback = (
            succeeded(owner.server.send("POST", f"{workspace.path}/ports/8000/{way}", token, json={}, **more))
            for way in ("tokens", "links", "callback")
        )
        with visitor() as browser:
            cookie = browser.get(link["url"]).headers["set-cookie"].partition(";")[0]
        tries = [
            (url, {"X-Shardflux-Token": port_token["token"]}),
            (link["url"], {}),
            (url, {"Cookie": cookie}),
        ]

        def admitted():
            with visitor() as browser:
                answers = (
                    browser.get(to, headers=headers) for to, headers in (*tries, (callback["url"], {}))
                )
                return [answer.status_code != 401 for answer in answers]

        assert admitted() == [True] * 4
        return admitted

    of_owner = ways_in(owner.key.secret)
    of_key = ways_in(key.secret)
    succeeded(owner.revoke(key))
    assert of_key() == [False] * 4
    of_member = ways_in(member.token, project=owner.project)
    owner.json("DELETE", path_of(member))
    assert (of_member(), of_owner()[:3]) == ([False] * 4, [True] * 3)
    assert workspace.json("GET", "/ports")["ports"][0]["callback"] is None
