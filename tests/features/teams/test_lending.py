"""Saved logins up to the browser, which tests/slow/console has, and agent accounts."""

import json

import pytest
from client.support import eventually
from features.teams.asking import SECRET, SITE, answer, ask, holders_of, save_login, state_of, stored, waiting
from features.teams.people import hosted, succeeded
from harness import refusal

KEY = "JBSWY3DPEHPK3PXP"


def entry_token(person, **more):
    link = succeeded(
        person.key.api.post("/v1/site-logins/links", json={"site": "Shop.Example.com/in", **more})
    )
    return link["url"].partition("#token=")[2]


def redeem(person, token, username="buyer"):
    body = {"token": token, "credential": {"username": username, "password": SECRET}}
    return person.send("POST", "/v1/site-logins/links/redeem", json=body)


@pytest.mark.single_host
def test_an_entry_link_works_once_in_time_and_for_its_organization(server, owner):
    brief, token, used = entry_token(owner, ttl_seconds=1), entry_token(owner), entry_token(owner)
    stranger, login = server.sign_up(), succeeded(redeem(owner, used))
    assert (login["site"], login["scope_id"]) == (SITE, owner.project)
    eventually(lambda: owner.send("POST", "/v1/site-logins/links/preview", json={"token": brief}).is_error)
    before = stored(server)

    refusals = {
        refusal(redeem(person, one, "other"))
        for person, one in ((owner, brief), (owner, used), (stranger, token), (owner, token + "x"))
    }
    assert len(refusals) == 1
    body = {"token": token, "credential": {"username": "other", "password": "a"}}
    assert refusal(owner.key.api.post("/v1/site-logins/links/redeem", json=body))[2] == "session_required"
    assert refusal(redeem(owner, token))[2] == "login_exists"

    assert stored(server) == before
    assert redeem(owner, token, "other").is_success
    assert holders_of(server, "Tr0ub4dor", token) == []


@pytest.mark.single_host
def test_values_are_shown_only_to_whoever_saved_them(owner):
    member = owner.colleague()
    login = save_login(member, totp={"secret": "jbsw y3dp ehpk 3pxp"})
    path = f"/v1/site-logins/{login['id']}"
    assert "Tr0ub4dor" not in json.dumps([login, succeeded(owner.key.api.get("/v1/site-logins"))])
    assert refusal(owner.key.api.post(f"{path}/reveal"))[2] == "session_required"
    assert refusal(owner.send("POST", f"{path}/reveal"))[2] == "not_yours"
    assert refusal(owner.send("PATCH", path, json={"related_origins": ["mine.test"]}))[2] == "not_yours"

    member.json("PATCH", path, json={"totp": {"secret": f"otpauth://totp/Shop?secret={KEY}&digits=8"}})
    for bad in (
        {"totp": {"secret": "123 456 0"}},
        {"password": SECRET * 100},
        {"passwort": SECRET},
        *({"site": site} for site in ("ftp://a.test", "https://shop.example.com@evil.test", "*.test")),
    ):
        response = member.send("PATCH", path, json=bad)
        assert (refusal(response)[0], "Tr0ub4dor" in response.text) == (422, False)
    shown = member.json("POST", f"{path}/reveal")
    assert (shown["password"], shown["totp"]["secret"], shown["totp"]["digits"]) == (SECRET, KEY, 8)
    assert holders_of(owner.server, "Tr0ub4dor", KEY) == []
    owner.json("DELETE", path)
    assert member.json("GET", "/v1/site-logins")["data"] == []


@pytest.mark.heavy
def test_a_fill_waits_for_the_right_login_and_for_leave(server, owner):
    workspace, member = owner.key.open(egress={"mode": "none"}), owner.colleague()

    def fill(**fields):
        return workspace.request("POST", "/browser/fill", json={"site": SITE, "url": f"{SITE}/in"} | fields)

    elsewhere = owner.json("POST", f"{owner.path}/projects", json={"name": "b"})["id"]
    save_login(owner, scope="project", project_id=elsewhere)
    wish = succeeded(fill())
    assert (wish["reason"], wish) == ("waiting", succeeded(fill()))
    assert [one["kind"] for one in waiting(owner)] == ["credential"]
    assert refusal(answer(owner, wish["request_id"], "allow_once"))[2] == "decision_not_offered"

    save_login(member)
    assert waiting(owner) == []
    for url in ("http://shop.example.com", f"{SITE}:8443", f"{SITE}.evil.test", f"{SITE}\\@evil.test"):
        assert refusal(fill(url=url))[2] == "origin_mismatch"
    assert refusal(fill(fields=["totp"]))[2] == "field_not_saved"
    assert waiting(owner) == []
    succeeded(answer(owner, succeeded(fill())["request_id"], "deny"))
    assert succeeded(fill())["reason"] == "denied"

    save_login(member, username="seller")
    assert refusal(fill())[2] == "account_required"
    succeeded(answer(owner, succeeded(fill(account="seller"))["request_id"], "allow_once"))
    assert refusal(fill(account="seller"))[2] == "browser_unavailable", "it has got as far as the guest"
    owner.json("DELETE", f"{owner.path}/members/{member.user['id']}")
    assert succeeded(fill(account="seller"))["reason"] == "waiting"


def test_always_allow_covers_one_login_and_one_new_account(owner):
    workspace, member = owner.key.open(egress={"mode": "none"}), owner.colleague()

    def outcome(account, **more):
        """The guest has no browser, so that refusal shows that the sign-in was allowed."""
        body = {"site": SITE, "url": f"{SITE}/in", "account": account, **more}
        response = workspace.request("POST", "/browser/fill", json=body)
        return response.json()["request_id"] if response.is_success else refusal(response)[2]

    def rules():
        return [one["description"] for one in owner.json("GET", "/v1/approval-policy")["rules"]]

    own, _ = save_login(owner), save_login(member, username="boss")
    succeeded(answer(owner, outcome("buyer"), "allow_always"))
    succeeded(answer(owner, outcome("new", create_account=True), "allow_always"))
    assert rules() == [f"buyer at {SITE}", f"new at {SITE}"]
    assert outcome("buyer") == "browser_unavailable"
    unallowed = [outcome("boss"), outcome("another", create_account=True)]
    namesake = save_login(member, scope="project", project_id=owner.project)
    unallowed.append(outcome("buyer"))
    owner.json("PATCH", f"/v1/site-logins/{own['id']}", json={"username": "admin"})
    unallowed.append(outcome("admin"))
    assert [one["id"] for one in waiting(owner)] == unallowed

    for login in (own, namesake):
        owner.json("DELETE", f"/v1/site-logins/{login['id']}")
    assert rules() == [f"new at {SITE}"]
    assert [one["id"] for one in waiting(owner)] == unallowed[:2]


@pytest.mark.heavy
def test_a_running_workspace_gets_the_active_account_at_its_next_command(server, owner):
    workspace, show = owner.key.open(), "echo $MODEL_KEY/$GIT_TOKEN"

    def add(label, provider="model", **variables):
        body = {"label": label, "provider": provider, "variables": variables}
        return owner.send("POST", "/v1/agent-accounts", json=body)

    assert workspace.sh(show) == "/"
    first, second = (succeeded(add(name, MODEL_KEY=f"{name}-value"))["id"] for name in ("work", "spare"))
    succeeded(add("work", "git", GIT_TOKEN="git-value"))
    assert refusal(add("Work", MODEL_KEY="a"))[2] == "name_taken"
    assert refusal(add("other", "git", MODEL_KEY="a"))[2] == "env_collision"
    assert refusal(owner.send("DELETE", f"/v1/agent-accounts/{first}"))[2] == "account_active"
    switch = f"/v1/agent-accounts/{second}/activate"
    assert (owner.key.api.post(switch).status_code, owner.colleague().send("POST", switch).status_code) == (
        403,
        403,
    )
    assert workspace.sh(show) == "work-value/git-value"

    owner.json("POST", switch)
    assert workspace.sh(show) == "spare-value/git-value"
    assert workspace.sh(show, env={"MODEL_KEY": "own"}) == "own/git-value"
    with hosted(server, owner.key.secret) as agent:
        assert [name for name in agent.tools() if "account" in name] == ["agent_accounts_list"]
        listed = agent.call("agent_accounts_list")
    assert [(one["label"], one["active"]) for one in listed["accounts"][1:]] == [
        ("spare", True),
        ("work", False),
    ]
    assert "-value" not in json.dumps(listed)
    assert holders_of(server, "spare-value") == []


@pytest.mark.heavy
def test_an_account_reaches_terminals_and_executions_but_no_build_or_stranger(server, owner):
    owner.json("POST", "/v1/agent-accounts", json={"label": "a", "variables": {"MODEL_KEY": "lent"}})
    show = "echo is-$MODEL_KEY-here"
    with hosted(server, owner.key.secret) as agent:
        agent.call("workspace_open", workspace_key="a", template="minimal")
        agent.call("workspace_open", workspace_key="files", template="minimal", mode="file_first")
        for where in ({"workspace_key": "files"}, {"workspace_key": "a", "burst": "always"}):
            assert agent.call("exec", command=show, **where)["stdout"] == "is-lent-here\n"
        terminal = {"session_id": agent.call("terminal_open", workspace_key="a", command=show)["session_id"]}
        eventually(
            lambda: "is-lent" in str(agent.call("terminal_read", workspace_key="a", offset=0, **terminal))
        )
        recipe = {"base": "minimal", "build": {"steps": [{"name": "show", "run": f"{show}; false"}]}}
        error = agent.error("template_build", template="shown", recipe=recipe, wait=True)
        assert "is--here" in error["details"]["output_tail"]
    assert server.sign_up().key.open().sh(show) == "is--here"


@pytest.mark.heavy
def test_the_shardflux_sdk_answers_and_lends(server, owner):
    import shardflux

    asked = ask(owner.key)
    account = owner.json("POST", "/v1/agent-accounts", json={"label": "a", "variables": {"A": "a"}})
    with shardflux.ShardfluxAccount(owner.token, base_url=server.url, version_check=False) as person:
        (item,) = person.needs_you.list()
        rule_id = person.needs_you.answer(item["id"], decision="allow_always", scope="everywhere")["rule_id"]
        assert state_of(owner.key, asked) == "allowed"
        added = person.approvals.add_rule("egress", "Example.com")
        assert person.approvals.remove_rule(rule_id)["rules"] == [added]
        assert (
            person.approvals.set_policy(default="trusted", spend_limit_usd=5) == person.approvals.get_policy()
        )
        assert person.approvals.activity(limit=1)["data"][0]["summary"] == "The monthly budget is $5.00"

        login = person.site_logins.add(SITE, username="buyer", password="first")
        assert [person.site_logins.update(login["id"], password=SECRET)] == person.site_logins.list(site=SITE)
        assert person.site_logins.reveal(login["id"])["password"] == SECRET
        person.site_logins.remove(login["id"])
    with shardflux.Shardflux(owner.key.secret, base_url=server.url, version_check=False) as agent:
        assert agent.site_logins.list() == []
        assert agent.agent_accounts.list()["accounts"] == [account]
