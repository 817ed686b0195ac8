"""The console, as a person uses it."""

import asyncio
import queue
import re
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from client.support import keyvm
from features.teams.people import PASSWORD, hosted
from harness import wait_until
from mcp.client.auth import AuthorizationCodeResult, OAuthClientProvider
from mcp.shared.auth import OAuthClientMetadata
from playwright.sync_api import expect
from resources.egress.servers import Pages, serving
from slow.console.browsing import MARKUP, click, look, sign_in_link, submit


def sign_in(page, person, password=PASSWORD):
    submit(page, None, "Sign in", Email=person.user["email"], Password=password)


def test_from_sign_up_to_a_terminal(page, server):
    page.goto("/")
    look(page, "sign-in", "New here?")
    click(page, "Create an account", "link")
    look(page, "sign-up", "At least 12")
    submit(page, None, "Create account", Name="Acme", Email="first@example.com", Password=PASSWORD)
    look(page, "setup", "Copy it now")
    assert server.send("GET", "/v1/workspaces", page.locator("pre").first.inner_text()).is_success

    click(page, "API keys", "link")
    submit(page, "Create a key", "Create", Name=MARKUP)
    look(page, "new-key", "Your new key")
    secret = page.get_by_role("dialog").locator("pre").inner_text()
    page.keyboard.press("Escape")
    assert server.send("GET", "/v1/me", secret).is_success
    submit(page.get_by_role("row", name=MARKUP), None, "Revoke")
    click(page.get_by_role("dialog"), "Revoke")
    look(page, "keys", "Revoked")
    assert server.send("GET", "/v1/me", secret).status_code == 401

    click(page, "Workspaces", "link")
    look(page, "no-workspaces", "No workspaces yet")
    submit(page, "Open a workspace", "Open", Key="sf:reserved")
    expect(page.get_by_role("alert")).to_contain_text("sf:")
    look(page, "refused-form", "sf:")
    page.get_by_role("dialog").get_by_label("Key").fill("customer-42/main")
    page.keyboard.press("Enter")
    expect(page.locator("main")).to_contain_text("Succeeded")
    click(page, "Terminal", "link")
    expect(page.locator(".xterm-rows")).to_contain_text("$")
    page.keyboard.type("answer=$((6 * 7)); echo is$answer >note; cat note; ls /\n")
    look(page, "terminal", "is42")
    click(page, "Suspend")
    look(page, "suspended", "It is not running")
    click(page, "Resume it")
    expect(page.locator(".xterm-rows")).to_contain_text("is42")
    page.keyboard.type("echo still$answer\n")
    expect(page.locator(".xterm-rows")).to_contain_text("still42")
    page.keyboard.press("Shift+Tab")
    expect(page.get_by_role("button", name="Close")).to_be_focused()
    click(page, "Overview", "link")
    look(page, "overview", "Memory restored")
    submit(page, "Delete", "Delete")
    expect(page.locator("main")).to_contain_text("No workspaces yet")


@pytest.mark.parametrize("how", ["sign-out", "sign-out in another tab", "ended session", "someone's link"])
def test_the_next_person_in_a_tab_sees_nothing_of_the_last(page, server, how):
    first = server.sign_up()
    second = first.colleague()
    page.goto(first.json("POST", "/v1/auth/links")["url"])
    click(page, "Create a key")
    expect(page.locator("main")).to_contain_text("Copy it now")
    secret = page.locator("pre").first.inner_text()

    if how == "someone's link":
        # As a pasted link does, this changes the address without loading the console again.
        link = second.json("POST", "/v1/auth/links")["url"]
        page.evaluate("url => (history.pushState(null, '', url), dispatchEvent(new Event('popstate')))", link)
        click(page, "Change")
    else:
        if how == "ended session":
            first.json("POST", "/v1/auth/logout-all")
        else:
            tab = page if how == "sign-out" else page.context.new_page()
            if tab is not page:
                tab.goto("/console/")
            click(tab, first.user["email"], "link")
            click(tab, "Sign out")
        page.bring_to_front()
        expect(page.get_by_role("heading", name="Sign in")).to_be_visible()
        assert secret not in page.content()
        sign_in(page, second)

    expect(page.get_by_role("link", name=second.user["email"])).to_be_visible()
    expect(page.get_by_role("button", name="Create a key")).to_be_visible()
    assert secret not in page.content()


def test_every_page_of_a_project_shows_hostile_text_as_text(page, server):
    person = server.sign_up(display_name=MARKUP)
    workspace = person.key.open(
        MARKUP, labels={"customer": MARKUP}, egress={"mode": "none"}, agent_label=MARKUP
    )
    workspace.json("POST", "/tool-tokens", json={"agent_label": MARKUP})
    workspace.write(MARKUP, MARKUP.encode())
    workspace.sh("mkdir -p src; curl -s denied.example; true")
    page.goto("/console/")
    sign_in(page, person, "wrong")
    expect(page.get_by_role("alert")).to_contain_text("is wrong")
    sign_in(page, person)
    click(page, MARKUP, "link")

    click(page, "Files", "link")
    page.locator("input[multiple]").set_input_files(
        {"name": "up.txt", "mimeType": "text/plain", "buffer": b"up"}
    )
    look(page, "files", "up.txt")
    assert workspace.read("up.txt") == b"up"
    click(page, MARKUP)
    expect(page.get_by_role("dialog").locator("pre")).to_have_text(MARKUP)
    page.keyboard.press("Escape")
    with page.expect_download() as download:
        click(page.get_by_role("row", name="up.txt"), "Download")
    assert download.value.suggested_filename == "up.txt"
    click(page, "Ports", "link")
    submit(page, "Expose a port", "Expose", Port="3000")
    look(page, "ports", "Whoever has a link")
    click(page, "Get a link")
    expect(page.get_by_role("dialog")).to_contain_text("3000-")
    page.keyboard.press("Escape")
    click(page, "Checkpoints", "link")
    submit(page, "Take a checkpoint", "Take it", Name=MARKUP)
    submit(page, "Roll back", "Roll back")
    look(page, "checkpoints", "Rolled back")
    for tab, text in (
        ("Network", "denied.example"),
        ("Agent sessions", "First seen"),
        ("Desktop", "has no desktop"),
    ):
        click(page, tab, "link")
        look(page, tab.lower(), text)

    click(page, "Templates", "link")
    submit(page, "Build a template", "Build", Name="tools")
    expect(page.get_by_label("Log")).to_contain_text("greet")
    look(page, "build", "Published")
    click(page.get_by_role("navigation"), "Templates", "link")
    look(page, "templates", "Your organization")
    click(page, "Volumes", "link")
    submit(page, "Create a volume", "Create", Name="datasets")
    look(page, "volumes", "of 1 GiB")
    click(page, "Secrets", "link")
    submit(page, "Add a secret", "Save", Name="API_TOKEN", Value="hunter2")
    look(page, "secrets", "Replace")
    assert "hunter2" not in page.content()
    click(page, "Audit log", "link")
    look(page, "audit", "Create secret")

    server.bill(person, plan="metered")
    click(page, "Usage", "link")
    page.get_by_label("Group by").select_option("label")
    expect(page.get_by_role("cell", name="Without this label")).to_be_visible()
    expect(page.get_by_role("cell", name=MARKUP)).to_be_visible()
    look(page, "usage", "An allowance is used up")
    click(page, "Workspaces", "link")
    submit(page, "Open a workspace", "Open", Key="more")
    expect(page.get_by_role("alert")).to_contain_text("can turn on overage")
    click(page, "Cancel")
    click(page, "Usage", "link")
    submit(page, "Set overage", "Save", **{"Spend cap for a month, in US dollars": "25"})
    expect(page.locator("main")).to_contain_text("of $25.00")
    click(page, person.user["email"], "link")
    look(page, "account", "This one")
    click(page, "Sign out")
    expect(page.get_by_role("heading", name="Sign in")).to_be_visible()
    assert page.locator("img[src=x]").count() == 0


def test_the_operator_gets_in_by_a_command_and_invites_someone(page, server, provider):
    server.api.post(
        "/v1/feedback", json={"message": MARKUP, "category": "bug", "context": {"error_code": "timeout"}}
    )
    for key, labels in (
        ("acme/research", "acme"),
        ("acme/support", "acme"),
        ("globex/main", "globex"),
        ("initech/ci", "initech"),
    ):
        last = server.open(key, labels={"customer": labels})
    server.open("globex/notes", mode="file_first", labels={"customer": "globex"})
    last.fork(key="initech/ci-retry").suspend()
    page.goto(link := keyvm(server, "console", "--no-browser").stdout.decode().strip())
    row = page.get_by_role("row", name="acme/support")
    expect(row).to_contain_text(re.compile("Frozen|Hibernated"))
    server.open("acme/support").start("sleep 20")
    expect(row).to_contain_text("Awake")
    look(page, "workspaces", "Suspended")
    page.get_by_role("searchbox").fill("glob")
    expect(page.get_by_role("row")).to_have_count(3)
    click(page, "Inbox", "link")
    look(page, "inbox", MARKUP)
    click(page, "Organizations", "link")
    look(page, "organizations", "unlimited")
    click(page, "Members", "link")
    submit(page, "Invite someone", "Create the link", Email="second@example.com")
    invitation = page.get_by_role("dialog").locator("pre").inner_text()
    page.keyboard.press("Escape")
    look(page, "members", "second@example.com")
    page.goto("/console/nothing/here")
    look(page, "not-found", "no such page")
    page.goto(link)
    look(page, "used-link", "used already")

    page.goto(invitation)
    look(page, "invitation", "Join local")
    provider.claims = {"sub": "2", "email": "second@example.com"}
    click(page, "Continue with single sign-on")
    expect(page.get_by_role("link", name="second@example.com")).to_be_visible()
    expect(page.get_by_role("link", name="acme/support")).to_be_visible()
    expect(page.get_by_role("link", name="Inbox")).to_have_count(0)


def test_the_desktop_is_shown_live(page, server):
    workspace = server.open(template="default")
    page.goto(sign_in_link(server))
    click(page, workspace.key, "link")
    click(page, "Desktop", "link")
    click(page, "Start the desktop")
    if workspace.run("which xterm").exit_code:
        look(page, "desktop-installing", "installing packages")
    expect(page.get_by_alt_text("The workspace's screen")).to_have_js_property(
        "naturalWidth", 1280, timeout=480_000
    )
    look(page, "desktop-live", "Live view")
    click(page, "Take control")
    expect(page.get_by_role("dialog")).to_contain_text("61003-")

    def agent_types():
        typing = {"actions": [{"action": "type", "text": "a"}], "screenshot": False}
        reply = workspace.request("POST", "/computer/actions", json=typing, timeout=120)
        return reply.is_success and reply.json()["results"][0]["ok"]

    with page.context.expect_page() as opened:
        click(page, "Open it in a new tab", "link")
    expect(opened.value.locator("canvas")).to_have_js_property("width", 1280)
    assert not agent_types()
    page.bring_to_front()
    page.keyboard.press("Escape")
    click(page, "Give control back")
    wait_until(agent_types, "the agent to type again")
    submit(page, "Stop", "Stop")
    expect(page.locator("main")).to_contain_text("The desktop is not running")
    assert not workspace.json("GET", "/computer")["running"]


class Memory:
    tokens = client = None

    async def get_tokens(self):
        return self.tokens

    async def set_tokens(self, tokens):
        self.tokens = tokens

    async def get_client_info(self):
        return self.client

    async def set_client_info(self, client):
        self.client = client


def test_the_official_client_connects_with_oauth(page, server):
    person, to_visit, came_back, memory = server.sign_up(), queue.Queue(), queue.Queue(), Memory()
    project = person.json("POST", f"{person.path}/projects", json={"name": "chosen"})["id"]

    async def visit(url):
        to_visit.put(url)

    async def await_code():
        return AuthorizationCodeResult(
            **httpx.URL(await asyncio.to_thread(came_back.get, timeout=120)).params
        )

    def work(auth):
        with hosted(server, auth=auth) as client:
            client.call("workspace_open", workspace_key="by-oauth", template="minimal")
            first, auth.context.token_expiry_time = memory.tokens, 1
            output = client.call("exec", workspace_key="by-oauth", command="echo hi")["stdout"]
            return output, memory.tokens.refresh_token != first.refresh_token

    with serving(Pages) as callback, ThreadPoolExecutor(1) as thread:
        metadata = OAuthClientMetadata(
            client_name="Test editor",
            redirect_uris=[f"http://127.0.0.1:{callback.port}/back"],
            token_endpoint_auth_method="none",
        )
        working = thread.submit(
            work, OAuthClientProvider(f"{server.url}/mcp", metadata, memory, visit, await_code)
        )
        page.goto(to_visit.get(timeout=60))
        sign_in(page, person)
        page.get_by_label("Project").select_option(project)
        look(page, "consent", "Connect Test editor?")
        click(page, "Connect")
        page.wait_for_url("**/back?*")
        came_back.put(page.url)
        assert working.result(120) == ("hi\n", True)

    assert (
        person.new_key(project=project).api.get("/v1/workspaces").json()["data"][0]["workspace_key"]
        == "by-oauth"
    )
    page.goto(f"/console/{project}/keys")
    click(page.get_by_role("row", name="Test editor (MCP connector)"), "Revoke")
    click(page.get_by_role("dialog"), "Revoke")
    expect(page.locator("main")).to_contain_text("Revoked")
    assert server.send("POST", "/mcp", memory.tokens.access_token).status_code == 401
