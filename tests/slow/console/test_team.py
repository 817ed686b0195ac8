"""Running a team from the console."""

from features.teams.asking import ask, save_login, state_of
from playwright.sync_api import expect
from slow.console.browsing import click, enter, look, submit


def test_projects_organizations_and_people_are_renamed_and_deleted(page, server):
    owner = server.sign_up()
    project = owner.json("POST", f"{owner.path}/projects", json={"name": "spare"})["id"]
    key = owner.new_key(project=project)
    key.open()
    server.holders.remove(key)
    enter(page, owner, "Settings")
    click(page.get_by_role("row", name="spare"), "Rename")
    submit(page.get_by_role("dialog"), None, "Save", Name=" old ")
    look(page, "settings", "old")
    click(page.get_by_role("row", name="old"), "Delete")
    submit(page.get_by_role("dialog"), None, "Delete", **{"Type “old” to confirm": "other"})
    look(page, "delete-project", "That is not its name")
    expect(page.get_by_role("dialog")).to_contain_text("1 workspace, 1 API key")
    assert len(key.api.get("/v1/workspaces").json()["data"]) == 1
    submit(page.get_by_role("dialog"), None, "Delete", **{"Type “old” to confirm": "old"})
    expect(page.get_by_role("row")).to_have_count(2)
    assert key.api.get("/v1/me").status_code == 401

    click(page, "Audit log", "link")
    page.get_by_label("Search").fill("rename")
    page.get_by_label("Person").select_option(owner.user["email"])
    expect(page.get_by_role("row")).to_have_count(2)
    look(page, "audit-search", "spare to old")

    click(page, owner.user["email"], "link")
    submit(page, "Change your name", "Save", Name="Ada")
    expect(page.locator("main header")).to_contain_text("Ada, ")
    confirmation = {f"Type “{owner.user['email']}” to confirm": owner.user["email"]}
    submit(page, "Delete your account", "Delete", **confirmation)
    expect(page.get_by_role("alert")).to_contain_text("is the only owner")
    click(page, "Cancel")
    click(page, "Settings", "link")
    page.get_by_role("button", name="Rename").first.click()
    submit(page.get_by_role("dialog"), None, "Save", Name="Acme")
    expect(page.locator(".facts")).to_contain_text("Acme")
    submit(page, "Delete", "Delete", **{"Type “Acme” to confirm": "acme"})
    look(page, "no-organization", "You are in no organization")
    server.holders.remove(owner.key)
    submit(page, "Delete your account", "Delete", **confirmation)
    expect(page.get_by_role("heading", name="Sign in")).to_be_visible()
    assert owner.send("GET", "/v1/me").status_code == 401


def test_a_looser_policy_lists_what_it_would_approve(page, server):
    owner = server.sign_up()
    push = ask(owner.key, "push_main", "git push --force")
    enter(page, owner, "Policy")
    click(page.get_by_role("row", name="Unless set below"), "Change")
    page.get_by_role("dialog").get_by_label("Mode", exact=True).select_option("autonomous")
    click(page, "Save")
    look(page, "would-approve", "git push --force")
    click(page, "Cancel")
    assert state_of(owner.key, push) == "pending"
    assert owner.json("GET", "/v1/approval-policy")["default"] != "autonomous"
    submit(page, "Add a rule", "Add", Allows="  Deploy it  ")
    expect(page.locator("main")).to_contain_text("Exactly “Deploy it”")


def test_seats_keys_usage_and_logins_say_what_they_do(page, server):
    owner = server.sign_up()
    member = owner.colleague()
    server.bill(owner, plan="team", seats=2)
    owner.send("POST", f"{owner.path}/seats/assignments", json={"user_id": member.user["id"]})
    was_automatic = owner.json("GET", f"{owner.path}/seats")["auto_assign"]
    enter(page, owner, "Members")
    click(page, "Change")
    page.get_by_label("Give free seats").set_checked(not was_automatic)
    submit(page.get_by_role("dialog"), None, "Save", Seats="1000000000")
    expect(page.get_by_role("alert")).to_contain_text("It may be at most")
    assert owner.json("GET", f"{owner.path}/seats")["auto_assign"] == was_automatic
    click(page, "Cancel")
    click(page.get_by_role("row", name=member.user["email"]), "Take the seat back")
    look(page, "take-seat", "connectors end for good")
    click(page, "Cancel")
    submit(page, "Invite someone", "Create the link", Email=member.user["email"])
    expect(page.get_by_role("alert")).to_contain_text("already")
    click(page, "Cancel")

    key = member.new_key(name="ci")
    click(page, "API keys", "link")
    row = page.get_by_role("row", name=member.user["email"])
    expect(row).to_contain_text("Never")
    key.api.get("/v1/me")
    expect(row).not_to_contain_text("Never")

    owner.key.open().sh("true")
    click(page, "Usage", "link")
    expect(page.get_by_role("columnheader", name="Project")).to_be_visible()
    page.get_by_label("Month", exact=True).select_option(index=1)
    look(page, "usage-earlier", "Nothing was used in this month")

    save_login(owner, totp={"secret": "JBSWY3DPEHPK3PXP"})
    click(page, "Logins", "link")
    click(page.get_by_role("row", name="buyer"), "Change")
    page.get_by_label("Remove the authenticator key").check()
    click(page, "Save")
    expect(page.get_by_role("row", name="buyer")).not_to_contain_text("Codes")


def test_an_ended_session_and_a_silent_server_do_not_stand_in_the_way(page, server):
    person = server.sign_up()
    enter(page, person, person.user["email"])
    expect(page.get_by_role("button", name="Sign out")).to_be_visible()
    page.route("**/v1/**", lambda route: route.abort())
    click(page, "Sign out")
    expect(page.get_by_role("heading", name="Sign in")).to_be_visible()
    assert page.evaluate("() => localStorage.getItem('keyvm.session')") is None
    page.unroute_all()

    page.evaluate("token => localStorage.setItem('keyvm.session', token)", person.token)
    person.json("POST", "/v1/auth/logout-all")
    page.goto(server.sign_up().invite()["url"])
    look(page, "invitation-after-a-session", "Create account and join")
