"""What a plan refuses, and the operator's settings."""

import ssl
import subprocess
from datetime import UTC, datetime, timedelta

import httpx
import pytest
import trustme
from client.support import KEYVM, examples
from features.teams.people import hosted, succeeded
from harness import refusal
from namespaces import in_namespaces

from keyvm import Client, KeyvmError
from keyvm.features.billing.plans import Plans, load_plans
from keyvm.features.billing.standing import Standing
from keyvm.models.usage import BillingState, Meters


def opening(person, key="a"):
    return person.key.api.post("/v1/workspaces/open", json={"key": key, "template": "minimal"})


def test_a_card_or_a_trial_is_the_operators_to_require(server, owner):
    workspace = owner.key.open()
    workspace.write("kept", b"a")
    server.bill(owner, card_required=True)
    builds = owner.key.api.post(
        f"{owner.path}/template-builds", json={"template_slug": "a", "recipe": {"base": "minimal"}}
    )
    workspace.suspend()
    starts = (workspace.request("POST", "/fork", json={"key": "b"}), workspace.request("POST", "/resume"))
    assert {refusal(one)[:2] for one in (opening(owner), builds, *starts)} == {(402, "card_required")}
    assert workspace.read("kept") == b"a"
    with hosted(server, owner.key.secret) as client:
        failure = client.failure("exec", workspace_key=workspace.key, command="true")
    assert failure["error"]["details"]["add_card_url"] == "https://billing.test/card"
    assert "feedback" not in failure

    def trial(days):
        return {"plan": "small", "ends_at": (datetime.now(UTC) + timedelta(days)).isoformat()}

    server.bill(owner, card_required=False, trial=trial(-1))
    assert refusal(opening(owner)) == (402, "entitlement_required", "trial_ended")
    assert server.bill(owner, trial=trial(7))["usage"]["plan_key"] == "small"
    assert workspace.resume()["memory_restored"]
    assert (
        refusal(
            server.api.patch(f"/v1/admin/organizations/{owner.organization}/billing", json={"plan": "a"})
        )[2]
        == "unknown_plan"
    )


@pytest.mark.single_host
def test_only_so_many_work_at_once_and_a_client_waits_its_turn(server, owner):
    server.bill(owner, plan="small")
    first = owner.key.open(idle_policy="never")
    assert refusal(busy := opening(owner))[:2] == (429, "quota_exceeded")
    assert busy.headers["Retry-After"] == "1"
    assert refusal(first.request("POST", "/fork-many", json={"keys": ["b", "c"]}))[:2] == (
        403,
        "quota_exceeded",
    )
    first.json("PUT", "/idle-policy", json={"idle_policy": "adaptive"})
    with Client(api_url=server.url, api_key=owner.key.secret) as client:
        client.open("second", template="minimal", idle_policy="never")
    assert refusal(first.request("POST", "/exec", json=first.command("true")))[:2] == (429, "quota_exceeded")


@pytest.mark.heavy
@pytest.mark.single_host
def test_an_allowance_and_then_a_spend_cap_stop_work_and_lose_nothing(server, owner):
    def spend(**policy):
        return owner.send("PUT", f"{owner.path}/spend-policy", json=policy)

    def why_not():
        response = workspace.request("POST", "/resume")
        assert refusal(response)[:2] == (402, "allowance_exhausted")
        return refusal(response)[2], response.json()["error"]["details"]["spend_cap"]["charges_minor"]

    workspace = owner.key.open()
    session = workspace.start("sleep 999")
    server.bill(owner, plan="metered")
    workspace.wait_for(observed_state="suspended")
    assert why_not() == ("allowance_used", 0)
    assert refusal(spend(overage_enabled=True))[2] == "spend_cap_required"
    assert refusal(spend(overage_enabled=True, spend_cap_minor=10**7))[2] == "spend_cap_out_of_range"
    charged = succeeded(spend(overage_enabled=True, spend_cap_minor=10**6))["charges_minor"]
    server.bill(owner, payment_past_due=True)
    assert why_not()[0] == "overage_paused"
    server.bill(owner, payment_past_due=False)
    succeeded(spend(spend_cap_minor=charged + 200))
    assert workspace.resume()["memory_restored"]
    assert workspace.json("GET", f"/exec/{session}")["state"] == "running"
    workspace.wait_for(observed_state="suspended")
    assert why_not() == ("spend_cap_reached", charged + 200)


def test_the_day_of_the_cap_follows_the_months_pace():
    plans = Plans(plans={"a": {"allowances": {"cpu_hours": 100}, "overage_usd": {"cpu_hours": 1}}})

    def day(cents):
        state = BillingState(overage_enabled=True, spend_cap_minor=cents)
        standing = Standing(plans, "a", state, Meters(cpu_hours=100), datetime(2027, 2, 11, tzinfo=UTC))
        return str(standing.spend_cap.projected_cap_date)

    assert [day(5000), day(18_000), day(18_001)] == ["2027-02-15", "2027-02-28", "None"]


def test_nothing_is_charged_while_overage_is_off():
    plans = Plans(plans={"a": {"allowances": {"egress_gib": 1}, "overage_usd": {"egress_gib": 1}}})

    def charges(**state):
        state = BillingState(spend_cap_minor=500, **state)
        return Standing(
            plans, "a", state, Meters(egress_gib=9), datetime(2027, 2, 1, tzinfo=UTC)
        ).spend_cap.charges_minor

    assert (charges(overage_enabled=True), charges()) == (500, 0)
    assert [charges(charged_minor={month: 70}) for month in ("2027-01", "2027-02")] == [0, 70]


def test_api_budgets(server, owner):
    workspace = owner.key.open(mode="file_first")
    server.bill(owner, plan="budget")
    answers = [workspace.request("POST", "/tool-tokens") for _ in range(3)]
    assert [one.status_code for one in answers] == [201, 201, 429]
    details = answers[2].json()["error"]["details"]
    assert (details["reason"], details["rate_limit"]["scope"], "request_started" in details) == (
        "tool_token_budget",
        "api_key",
        False,
    )
    other = owner.new_key()
    refused = next(one for one in (other.api.get("/v1/me") for _ in range(200)) if not one.is_success)
    details = refused.json()["error"]["details"]
    assert (details["reason"], details["rate_limit"]["scope"], details["request_started"]) == (
        "api_request_budget",
        "organization",
        False,
    )
    with Client(api_url=server.url, api_key=owner.key.secret) as client:
        assert client.me()
    server.bill(owner, plan=None)


def test_only_a_member_with_a_seat_works(server, owner):
    server.bill(owner, plan="team")
    member, seats = owner.colleague(), f"{owner.path}/seats"
    assert refusal(member.send("GET", "/v1/workspaces", project=owner.project)) == (
        402,
        "entitlement_required",
        "seat_required",
    )
    assert (
        refusal(owner.send("POST", f"{seats}/assignments", json={"user_id": member.user["id"]}))[2]
        == "no_seats_available"
    )
    assert owner.json("PUT", seats, json={"quantity": 2})["assigned"] == 2
    assert member.send("GET", "/v1/workspaces", project=owner.project).is_success
    assert refusal(owner.send("PUT", seats, json={"quantity": 1}))[2] == "seats_in_use"
    owner.json("DELETE", f"{seats}/assignments/{member.user['id']}")
    with hosted(server, owner.key.secret) as client:
        assert [
            client.call("seats_get")[name] for name in ("purchased", "available", "price_usd_per_seat")
        ] == [2, 1, 20]
        assert client.call("usage_summary")["allowances"][0]["included"] == 20


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('default = "a"', "there is no plan 'a'"),
        ("[plans.a]\nConcurrent_Workspaces = 1", "plans.a.Concurrent_Workspaces"),
        ("[plans.a]\nallowances = { cpu = 1 }", "cpu_hours"),
        ("[plans.a]\noverage_usd = { cpu_hours = 1 }", "no allowance"),
        ("[plans.a", "TOML"),
    ],
)
def test_a_bad_plans_file_names_its_fault(tmp_path, text, cause):
    (path := tmp_path / "plans.toml").write_text(text)
    with pytest.raises(KeyvmError, match=cause):
        load_plans(path)


def test_the_manuals_plans_load(tmp_path):
    (path := tmp_path / "plans.toml").write_text(examples("usage.md", "toml")[0].replace('"free"', '"Free"'))
    assert (load_plans(path).default, load_plans(path).plans["team"].seats.price_usd) == ("free", 20)


@pytest.mark.heavy
@in_namespaces
def test_a_public_address_takes_tls_or_a_flag(request, new_server, tmp_path):
    server = new_server()
    for setting in ("KEYVM_LISTEN", "KEYVM_PORTS_LISTEN"):
        refused = subprocess.run(
            [*KEYVM, "serve"],
            env=server.env | {setting: "0.0.0.0:8443"},
            capture_output=True,
            text=True,
            timeout=60,
        )
        assert (refused.returncode, "--allow-plain-http" in refused.stderr) == (1, True)
    server.env |= {"KEYVM_LISTEN": "0.0.0.0:8443"}
    server.arguments = ["--allow-plain-http"]
    server.start()
    assert httpx.get("http://127.0.0.2:8443/v1/health", trust_env=False).is_success
    server.kill()

    authority, trusting = trustme.CA(), ssl.create_default_context()
    authority.issue_cert("localhost").private_key_and_cert_chain_pem.write_to_path(tmp_path / "both.pem")
    authority.configure_trust(trusting)
    server.env |= {
        "KEYVM_CERTIFICATE": str(tmp_path / "both.pem"),
        "KEYVM_PUBLIC_URL": "HTTPS://localhost:8443/",
    }
    server.arguments = []
    server.start()
    with httpx.Client(base_url="https://localhost:8443", verify=trusting, trust_env=False) as http:
        assert (
            http.get("/.well-known/oauth-authorization-server").json()["issuer"] == "https://localhost:8443"
        )
        opened = http.post(
            "/v1/workspaces/open", json={"key": "a", "mode": "file_first"}, headers=server.api.headers
        )
        assert opened.json()["workspace"]["cell_endpoint"] == "https://localhost:8443"
