"""Requests to a person, and the policy that answers some of them."""

import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from client.support import eventually
from features.teams.asking import answer, ask, set_policy, state_of, stored, waiting
from features.teams.people import hosted, succeeded
from harness import refusal
from mcp_servers.workspaces.driver import connect
from resources.egress.servers import HOST, Pages, serving

KINDS = ("routine", "project_work", "deploy", "publish", "push_main", "infrastructure", "credential")
GONE = (404, "not_found", "needs_you_not_found")


def test_each_mode_allows_its_kinds_in_its_project(owner):
    other = owner.new_key(project=owner.json("POST", f"{owner.path}/projects", json={"name": "b"})["id"])
    for mode, count in (("ask", 0), ("routine", 1), ("trusted", 2), ("autonomous", 7)):
        set_policy(owner, projects={owner.project: mode})
        assert [kind for kind in KINDS if ask(owner.key, kind)["state"] == "allowed"] == list(KINDS[:count])
    assert waiting(owner) == [], "the last mode has answered what waited"
    assert [ask(other, kind)["state"] for kind in KINDS[:2]] == ["allowed", "pending"]
    assert ask(owner.key, "routine", amount_usd=0.01)["state"] == "pending", "there is no budget"
    assert [one["ask"] for one in succeeded(other.api.get("/v1/needs-you"))["data"]] == ["Deploy the site"]


@pytest.mark.single_host
def test_parallel_requests_cannot_overspend(owner):
    set_policy(owner, default="autonomous", spend_limit_usd=1)
    api, body = owner.key.api, {"kind": "spend", "summary": "Buy", "amount_usd": 0.1}

    def spend(number):
        # Each is sent twice, as after a lost answer.
        headers = {"Idempotency-Key": str(number // 2)}
        return succeeded(api.post("/v1/approval-requests", json=body, headers=headers))

    with ThreadPoolExecutor(8) as threads:
        states = {one["id"]: one["state"] for one in threads.map(spend, range(28))}
    assert sorted(states.values()) == ["allowed"] * 10 + ["pending"] * 4
    assert set_policy(owner, spend_limit_usd=1.25)["spent_usd"] == 1.2
    first, _ = waiting(owner)
    assert refusal(answer(owner, first["id"], "allow_always"))[2] == "decision_not_offered"
    succeeded(answer(owner, first["id"], "allow_once"))
    assert succeeded(api.get("/v1/approval-policy"))["spent_usd"] == 1.2

    events, query = [], {"limit": 7}
    while not events or query["cursor"]:
        page = succeeded(api.get("/v1/approval-policy/activity", params=query))
        events, query["cursor"] = events + page["data"], page["next_cursor"]
    told = [(one["kind"], one["outcome"]) for one in events]
    done, refused, mode = ("spend", "done"), ("spend", "refused"), ("mode", "done")
    assert told == [done] * 2 + [mode] + [refused] * 4 + [done] * 10 + [mode] * 2

    with closing(sqlite3.connect(owner.server.home / "keyvm.db")) as database, database:
        database.execute("UPDATE approval_policies SET month = '1999-12' WHERE id = ?", [owner.organization])
    assert ask(owner.key, "spend", amount_usd=1.25)["state"] == "allowed", "a new month has begun"


@pytest.mark.single_host
def test_only_a_persons_first_answer_in_time_counts(server, owner):
    stranger, member, billing = server.sign_up(), owner.colleague(), owner.colleague("billing")
    brief, asked, answered = ask(owner.key, ttl_seconds=1), ask(owner.key), ask(owner.key)
    succeeded(answer(member, answered["id"], "deny", text="Not on a Friday"))
    assert state_of(owner.key, brief, wait=20) == "expired"
    before = stored(server)

    for method, path, body in (
        ("POST", f"/v1/needs-you/{asked['id']}/answer", {"decision": "allow_once"}),
        ("PUT", "/v1/approval-policy", {"default": "autonomous"}),
        ("POST", "/v1/approval-rules", {"tool": "deploy", "pattern": ""}),
    ):
        for api in (owner.key.api, server.api):
            assert refusal(api.request(method, path, json=body)) == (403, "forbidden", "session_required")
        assert billing.send(method, path, json=body).status_code == 403
    for person, request in ((owner, brief), (owner, answered), (stranger, asked)):
        assert refusal(answer(person, request["id"], "allow_always")) == GONE
    foreign = {"projects": {owner.project: "autonomous"}}
    assert stranger.send("PUT", "/v1/approval-policy", json=foreign).status_code == 404
    assert answer(member, asked["id"], "allow_always").status_code == 403
    assert member.send("PUT", "/v1/approval-policy", json={"default": "autonomous"}).status_code == 403

    assert stored(server) == before
    assert [state_of(owner.key, one) for one in (brief, asked, answered)] == ["expired", "pending", "denied"]
    with ThreadPoolExecutor(2) as threads:
        race = threads.map(lambda word: answer(owner, asked["id"], word).status_code, ("allow_once", "deny"))
    assert sorted(race) == [200, 404]


def test_always_allow_covers_exactly_that_request_until_it_is_removed(owner):
    summary = "Delete server db-1"
    first, twin, longer = (ask(owner.key, summary=one) for one in (summary, summary, f"{summary}2"))
    assert waiting(owner)[0]["permission"]["rule"]["description"] == "Exactly “Delete server db-1”"
    rule_id = succeeded(answer(owner, first["id"], "allow_always"))["rule_id"]
    assert [state_of(owner.key, one) for one in (twin, longer)] == ["allowed", "pending"]
    for unlike in ({"summary": f"{summary} and its backups"}, {"kind": "publish"}, {"amount_usd": 5}):
        assert ask(owner.key, **{"summary": summary} | unlike)["state"] == "pending"
    assert owner.json("DELETE", f"/v1/approval-rules/{rule_id}")["rules"] == []
    assert ask(owner.key, summary=summary)["state"] == "pending"


def test_an_admin_writes_a_prefix_on_purpose(owner):
    def write(tool, pattern, **more):
        return owner.send("POST", "/v1/approval-rules", json={"tool": tool, "pattern": pattern, **more})

    assert succeeded(write("deploy", "Deploy staging"))["match"] == "prefix"
    succeeded(write("publish", " Publish 1 ", match="exact"))
    asked = (("deploy", "Deploy staging again"), ("publish", "Publish 1"), ("publish", "Publish 12"))
    assert [ask(owner.key, *one)["state"] for one in asked] == ["allowed", "allowed", "pending"]
    assert refusal(write("egress", "example.com", match="prefix"))[0] == 422
    assert refusal(write("deploy", "", match="exact"))[0] == 422


def test_a_bad_request_is_refused_and_a_key_in_one_is_hidden(owner):
    for bad in (
        {"kind": "sign_in"},
        {"kind": "spend"},
        {"summary": " "},
        *({"summary": f"Harmless{trick}Delete everything"} for trick in ("\r", "\u202e")),
        *({"amount_usd": amount} for amount in (-1, 0.001, "NaN", 1e9)),
    ):
        response = owner.key.api.post("/v1/approval-requests", json={"kind": "deploy", "summary": "a"} | bad)
        assert refusal(response)[:2] == (422, "validation_failed"), bad
    assert ask(owner.key, summary=f"Use {owner.key.secret}")["summary"] == "Use sfk_[redacted]"


@pytest.mark.heavy
@pytest.mark.single_host
def test_a_denied_host_opens_once_a_person_allows_it(server, owner):
    workspace = owner.key.open(egress={"mode": "none"})
    call = {"workspace_key": workspace.key, "host": HOST.upper(), "reason": "The docs"}
    with serving(Pages) as site, hosted(server, owner.key.secret) as agent:
        fetch = f"curl -sS {HOST}:{site.port}/docs"
        assert "egress_request" not in agent.tools()
        assert (
            "egress_request" in agent.call("exec", workspace_key=workspace.key, command=fetch)["notices"][0]
        )
        asked = agent.call("egress_request", **call, wait_ms=0)
        assert (asked["allowed"], asked["state"], site.seen) == (False, "pending", [])
        assert "egress_request" in agent.tools()
        assert workspace.run(fetch).exit_code != 0

        again = agent.begin("egress_request", **call)
        assert [one["workspace_key"] for one in waiting(owner)] == [workspace.key]
        succeeded(answer(owner, asked["request_id"], "allow_once"))
        assert again.result(60).structured_content["allowed"]
        assert workspace.sh(fetch) == "/docs"

        workspace.json("PUT", "/egress", json={"mode": "none"})
        asked = agent.call("egress_request", **call, wait_ms=0)
        succeeded(answer(owner, asked["request_id"], "deny", text="Use the copy"))
        assert agent.call("egress_request", **call)["text"] == "Use the copy"
        assert agent.error("egress_request", **call | {"host": "*.com"})["code"] == "validation_failed"
        assert workspace.json("GET", "/egress")["mode"] == "none"


@pytest.mark.heavy
def test_an_agent_asks_and_a_persons_assistant_answers(owner):
    with (
        connect(owner.key.env) as agent,
        connect(owner.key.env | {"KEYVM_SESSION_TOKEN": owner.token}) as own,
    ):
        assert len(agent.tools()) <= 40
        asked = agent.call("approval_request", kind="publish", summary="Publish 1.2", wait_ms=0)
        for_people = {"needs_you_list", "needs_you_answer", "approval_policy_set"}
        assert (for_people & set(agent.tools()), for_people <= set(own.tools())) == (set(), True)
        yes = {"request_id": asked["request_id"], "decision": "allow_once"}
        assert agent.error("needs_you_answer", **yes)["reason"] == "session_required"
        assert agent.error("approval_policy_set", default="autonomous")["reason"] == "session_required"

        wait = agent.begin("approval_wait", request_id=asked["request_id"])
        assert own.call("needs_you_list")["data"][0]["ask"] == "Publish 1.2"
        own.call("needs_you_answer", **yes, text="Go")
        assert {"state": "allowed", "text": "Go"}.items() <= wait.result(60).structured_content.items()

        spending = agent.begin("approval_request", kind="spend", summary="A domain", amount_usd=12.5)
        eventually(lambda: waiting(owner))
        own.call("approval_policy_set", projects={owner.project: "autonomous"}, spend_limit_usd=20)
        assert spending.result(60).structured_content["decided_by"] == "policy"
        policy = agent.call("approval_policy_get")
        assert (policy["mode"], policy["spend_limit_usd"], policy["spent_usd"]) == ("autonomous", 20, 12.5)
        page = agent.call("approval_activity", limit=1)
        assert (page["data"][0]["summary"], bool(page["next_cursor"])) == ("A domain", True)
        policy = own.call("approval_policy_set", projects={owner.project: "default"}, remove_spend_limit=True)
        assert (policy["projects"], policy["spend_limit_usd"]) == ({}, None)
        assert owner.token not in str(own.log())


@pytest.mark.heavy
def test_requests_and_the_budget_outlive_the_daemon(new_server):
    server = new_server().start()
    owner = server.sign_up()
    set_policy(owner, default="autonomous", spend_limit_usd=10)
    _, second = (ask(owner.key, "spend", amount_usd=6) for _ in range(2))
    server.kill()
    server.start()
    assert ask(owner.key, "spend", amount_usd=6)["state"] == "pending"
    succeeded(answer(owner, second["id"], "allow_once"))
    assert state_of(owner.key, second) == "allowed"
