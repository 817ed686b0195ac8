"""The console's pages for requests, the policy, logins and agent accounts."""

from features.teams.asking import SECRET, SITE, ask, save_login, set_policy, state_of
from playwright.sync_api import expect
from slow.console.browsing import MARKUP, click, enter, look, submit


def test_a_person_answers_and_sets_the_policy(page, server):
    owner = server.sign_up()
    enter(page, owner, "Needs you")
    look(page, "nothing-needs-you", "Nothing needs you")
    deploy, hostile, payment = (
        ask(owner.key, summary="Deploy the shop to production"),
        ask(owner.key, "publish", MARKUP * 8),
        ask(owner.key, "spend", "Register example.dev for a year", amount_usd=12.5),
    )
    expect(page.get_by_role("link", name="Needs you 3")).to_be_visible()
    look(page, "needs-you", "$12.50")
    click(page.get_by_role("article").nth(1), "Deny")
    look(page, "deny", "A note for the agent")
    submit(page.get_by_role("dialog"), None, "Deny", **{"A note for the agent": "No"})
    expect(page.get_by_role("article")).to_have_count(2)
    click(page, "Always allow")
    look(page, "always-allow", "Exactly “Deploy the shop to production”")
    expect(page.get_by_label("Where")).to_contain_text("In the project default")
    click(page.get_by_role("dialog"), "Always allow")
    expect(page.get_by_role("link", name="Needs you 1")).to_be_visible()
    assert [state_of(owner.key, one) for one in (deploy, hostile, payment)] == [
        "allowed",
        "denied",
        "pending",
    ]

    click(page, "Policy", "link")
    click(page, "Change")
    page.get_by_role("dialog").get_by_label("Mode", exact=True).select_option("autonomous")
    click(page, "Save")
    expect(page.locator("main")).to_contain_text("The mode of default is autonomous")
    submit(page, "Set the budget", "Save", **{"US dollars in a calendar month": "20"})
    expect(page.get_by_role("dialog", name="Approve what is waiting?")).to_contain_text("$12.50")
    assert state_of(owner.key, payment) == "pending"
    click(page, "Save and approve")
    assert state_of(owner.key, payment, wait=20) == "allowed"
    ask(owner.key, "spend", "Rent a server", amount_usd=100)
    expect(page.get_by_role("row", name="Rent a server")).to_contain_text("Asked a person")
    submit(page, "Add a rule", "Add", Allows=MARKUP)
    look(page, "policy", f"Always allow deploy: Exactly “{MARKUP}”")
    submit(page, "Remove", "Remove")
    expect(page.locator("main")).to_contain_text("No longer always allow")
    policy = owner.json("GET", "/v1/approval-policy")
    assert ([one["pattern"] for one in policy["rules"]], policy["spent_usd"]) == ([deploy["summary"]], 12.5)
    assert page.locator("img[src=x]").count() == 0


def test_a_member_is_offered_only_what_they_may_do(page, server):
    owner = server.sign_up()
    set_policy(owner, default="ask")
    ask(owner.key)
    enter(page, owner.colleague(), "Needs you 1")
    expect(page.locator("main").get_by_role("button")).to_have_text(["Allow", "Deny"])
    click(page, "Policy", "link")
    look(page, "policy-of-a-member", "Default: Ask every time")
    expect(page.locator("main :is(button, select)")).to_have_count(0)


def test_logins_and_agent_accounts_are_kept(page, server):
    owner = server.sign_up()
    enter(page, owner, "Logins")
    look(page, "no-logins", "No logins yet")
    submit(page, "Save a login", "Save", Site="Shop.example.com/login", Username=MARKUP, Password="first")
    click(page, "Change")
    look(page, "change-login", "Change the login for https://shop.example.com")
    submit(
        page.get_by_role("dialog"), None, "Save", Password=SECRET, **{"Also on these sites": "id.example.com"}
    )
    expect(page.get_by_role("dialog")).to_have_count(0)
    (login,) = owner.json("GET", "/v1/site-logins")["data"]
    assert login["related_origins"] == ["https://id.example.com"]
    assert owner.json("POST", f"/v1/site-logins/{login['id']}/reveal")["password"] == SECRET
    submit(page, "Delete", "Delete")
    expect(page.locator("main")).to_contain_text("No logins yet")

    click(page, "Agent accounts", "link")
    submit(page, "Add an account", "Save", Label="work", Variables="MODEL_KEY=a\nhunter2")
    expect(page.get_by_role("alert")).to_contain_text("Line 2 is not NAME=value")
    submit(page.get_by_role("dialog"), None, "Save", Variables="MODEL_KEY=a")
    expect(page.get_by_role("dialog")).to_have_count(0)
    submit(page, "Add an account", "Save", Label=MARKUP, Variables='# Mine\r\n export MODEL_KEY = "b=c" \r\n')
    click(page, "Use")
    expect(page.get_by_role("row", name=MARKUP)).to_contain_text("Active")
    look(page, "agent-accounts", "Spare")
    assert owner.key.open().sh("echo $MODEL_KEY") == "b=c"


def test_a_removal_shows_what_ends_and_keeps_what_is_ticked(page, server):
    owner = server.sign_up()
    member = owner.colleague()
    kept, ended = member.new_key(name="ci"), member.new_key(name=MARKUP)
    save_login(member)
    enter(page, owner, "Members")
    row = page.get_by_role("row", name=member.user["email"])
    click(row, "Change role")
    expect(page.get_by_label("Key “ci” of default")).to_be_hidden()
    page.get_by_role("dialog").get_by_label("Role").select_option("billing")
    expect(page.get_by_label("Key “ci” of default")).to_be_visible()
    click(page, "Cancel")
    click(row, "Remove")
    for label in ("Key “ci” of default", f"Login buyer at {SITE}"):
        page.get_by_label(label).check()
    look(page, "remove-member", "unless you tick one")
    click(page.get_by_role("dialog"), "Remove")
    expect(row).to_have_count(0)
    assert [key.api.get("/v1/me").status_code for key in (kept, ended)] == [200, 401]
    click(page, "Logins", "link")
    look(page, "login-taken-over", "Taken over when they left")
    expect(page.get_by_role("row", name="buyer").get_by_role("button")).to_have_text(["Delete"])


def test_keys_and_the_project_are_given_limits(page, server):
    owner = server.sign_up()
    workspace = owner.key.open(mode="file_first")
    enter(page, owner, "API keys")
    click(page, "Create a key")
    dialog = page.get_by_role("dialog")
    expect(dialog.get_by_label("Hosts")).to_be_hidden()
    expect(dialog).not_to_contain_text("folders")
    dialog.get_by_label("At most, its workspaces may reach").select_option("allowlist")
    dialog.get_by_label("Limit it to some secrets").check()
    for label, value in {
        "Name": "agent",
        "Hosts": "Docs.example.com\r\n\r\n*.example.org",
        "Secrets": "A, B",
    }.items():
        dialog.get_by_label(label, exact=True).fill(value)
    look(page, "key-limits", "One on each line")
    click(dialog, "Create")
    secret = page.get_by_role("dialog", name="Your new key").locator("pre").inner_text()
    page.keyboard.press("Escape")
    made = server.send("GET", "/v1/me", secret).json()["api_key"]
    assert (made["egress_ceiling"]["allow"], made["secrets"]) == (
        ["docs.example.com", "*.example.org"],
        ["A", "B"],
    )

    click(page, "Change")
    dialog.get_by_label("At most, they may reach").select_option("allowlist")
    submit(dialog, None, "Save", Hosts="example.net")
    look(page, "ceiling", "example.net")
    page.goto(f"/console/{owner.project}/workspaces")
    click(page, workspace.key, "link")
    click(page, "Network", "link")
    click(page, "Change")
    dialog.get_by_label("It may reach").select_option("internet")
    click(dialog, "Save")
    look(page, "above-ceiling", "ceiling does not allow the mode internet")
