"""A person in the console, an agent on MCP, and a site that the workspace's Chromium signs in to."""

import json

import pytest
from client.support import eventually, examples
from features.teams.asking import SECRET, answer, holders_of, save_login, set_policy, waiting
from features.teams.people import PASSWORD, running, succeeded
from mcp_servers.workspaces.driver import OnKey, connect
from playwright.sync_api import expect
from resources.egress.servers import HOST
from slow.console.browsing import click, look, submit
from slow.console.shop import TOTP_KEY, shops

BUYER = "buyer@example.com"
# The part of SECRET that no encoding of text changes.
NEEDLE = "Tr0ub4dor"
# A passkey needs a secure origin, which localhost is.
RELAY = f"""import socket, sys, threading
def copy(source, target):
    while data := source.recv(65536):
        target.sendall(data)
    target.shutdown(socket.SHUT_WR)
server = socket.create_server(("127.0.0.1", 8000))
print(flush=True)
while True:
    pair = server.accept()[0], socket.create_connection(("{HOST}", int(sys.argv[1])))
    for ends in pair, pair[::-1]:
        threading.Thread(target=copy, args=ends).start()
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    env = {"KEYVM_EGRESS_PERMIT": "127.0.0.1", "KEYVM_LOG_LEVEL": "debug"}
    with running(tmp_path_factory.mktemp("home"), **env) as started:
        yield started


@pytest.fixture
def sites():
    with shops() as pair:
        pair[0].passwords[BUYER] = SECRET
        yield pair


@pytest.fixture
def person(server):
    yield server.sign_up()
    server.delete_workspaces()


class Agent(OnKey):
    """It keeps every result."""

    def __init__(self, driver, workspace):
        super().__init__(driver, workspace.key)
        self.workspace, self.results = workspace, []

    def use(self, name, **arguments):
        self.results.append(result := self.begin(name, **arguments).result(200).structured_content)
        return result

    def fill(self, shop, path, **more):
        url = {"url": shop.origin + path} if path else {}
        return self.use("credential_fill", **{"site": shop.origin, "wait_ms": 0} | url | more)

    def orders(self, shop):
        return self.use("browser_content", url=f"{shop.origin}/orders", format="text")["content"]

    def require_ignorant(self, *values):
        heard = json.dumps([self.results, self.driver.log()])
        assert [value for value in values if value in heard] == []
        assert holders_of(self.workspace.daemon, *values) == []
        assert holders_of(self.workspace.daemon, BUYER), "the search finds what is stored in the clear"


@pytest.fixture
def agent(person):
    egress = {"mode": "allowlist", "allow": [HOST]}
    workspace = person.key.open("acme/buyer", template="default", egress=egress, computer_use=True)
    with connect(person.key.env | {"KEYVM_MCP_LOG_LEVEL": "debug"}) as driver:
        yield Agent(driver, workspace)


def test_a_person_saves_a_login_and_allows_its_use(page, person, agent, sites):
    shop, twin = sites
    shop.wants_code.add(BUYER)
    assert "credential_fill" not in agent.driver.tools()
    link = agent.driver.call("site_login_add", site=shop.origin, username=BUYER)
    assert link["state"] == "waiting"
    page.goto(link["url"])
    submit(page, None, "Sign in", Email=person.user["email"], Password=PASSWORD)
    look(page, "save-login", f"only on {shop.origin}")
    submit(page, None, "Save", Password=SECRET, **{"Authenticator key": "123 456 0"})
    expect(page.get_by_role("alert")).to_contain_text("no key of an authenticator")
    submit(page, None, "Save", **{"Authenticator key": TOTP_KEY.lower()})
    look(page, "login-saved", "Saved.")
    page.reload()
    expect(page.locator("main")).to_contain_text("used already")
    agent.results.append(listed := agent.driver.call("site_logins_list"))
    assert [(one["username"], one["has_totp"]) for one in listed["data"]] == [(BUYER, True)]
    assert "credential_fill" in agent.driver.tools()

    manual = (
        examples("logins.md", "jsonl")[0].replace("https://", "").replace("shop.example.com", shop.origin)
    )
    fill, read = (json.loads(line) for line in manual.splitlines())
    assert agent.use(fill["name"], **fill["arguments"], wait_ms=0)["reason"] == "waiting"
    assert (shop.seen, agent.orders(shop)) == ([], "Orders of nobody")
    held = agent.begin(fill["name"], **fill["arguments"])
    page.goto(f"/console/{person.project}/needs-you")
    look(page, "sign-in-waits", f"Sign in to {shop.origin} as {BUYER}")
    assert (held.done(), shop.seen) == (False, [])
    submit(page, "Allow", "Allow")
    agent.results.append(outcome := held.result(200).structured_content)
    assert (outcome["filled"], outcome["url"]) == (True, f"{shop.origin}/orders")
    assert f"Orders of {BUYER}" in agent.use(read["name"], **read["arguments"])["content"]

    for elsewhere in (f"{twin.origin}/login", f"{shop.origin}/away", f"{shop.origin}/leaky"):
        assert agent.fill(shop, None, url=elsewhere)["error"]["reason"] == "origin_mismatch"
    assert agent.fill(twin, "/login")["reason"] == "waiting", "it has no login"
    exposed = agent.fill(shop, "/login", selectors={"password": "[name=q]"})
    assert exposed["error"]["reason"] == "invalid_selector"
    assert (twin.seen, len(shop.seen)) == ([], 2)

    click(page, "Logins", "link")
    look(page, "logins", BUYER)
    assert NEEDLE not in page.content()
    click(page, "Reveal")
    expect(page.get_by_role("dialog").locator("pre").first).to_have_text(SECRET)
    agent.results.append(person.json("GET", f"{person.path}/audit-events"))
    assert {"fill_login", "reveal_login"} <= {one["action"] for one in agent.results[-1]["data"]}
    agent.require_ignorant(NEEDLE, TOTP_KEY, TOTP_KEY.lower())


def test_a_missing_login_is_saved_or_made(page, person, agent, sites):
    shop, twin = sites
    assert agent.fill(shop, "/steps")["reason"] == "waiting"
    page.goto(person.json("POST", "/v1/auth/links")["url"])
    click(page, "Needs you 1", "link")
    submit(page, "Save a login", "Save a login", Username=BUYER, Password=SECRET)
    expect(page.locator("main")).to_contain_text("Nothing needs you")
    assert agent.fill(shop, "/steps")["filled"]
    assert agent.orders(shop) == f"Orders of {BUYER}"

    assert agent.fill(twin, "/login")["reason"] == "waiting"
    submit(page, "Let it create an account", "Let it create an account")
    expect(page.locator("main")).to_contain_text("Nothing needs you")
    assert agent.fill(twin, "/login")["reason"] == "create_account"
    made = agent.fill(twin, "/signup", create_account=True, account="new@example.com")
    generated = person.json("POST", f"/v1/site-logins/{made['login_id']}/reveal")["password"]
    assert twin.passwords == {"new@example.com": generated}
    twin.sessions.clear()
    assert agent.fill(twin, "/login")["filled"]
    assert agent.orders(twin) == "Orders of new@example.com"
    assert agent.fill(twin, "/signup", create_account=True, account="b@example.com")["reason"] == "waiting"
    agent.require_ignorant(NEEDLE, generated)


def test_a_passkey_is_made_and_then_signs_in(person, agent, sites):
    shop, _ = sites
    agent.workspace.write("relay.py", RELAY.encode())
    agent.workspace.sh(f"mkfifo ready; python3 relay.py {shop.port} >ready 2>/dev/null & read <ready")
    shop.origin = "http://localhost:8000"
    set_policy(person, default="autonomous")
    made = agent.fill(shop, "/enrol", fields=["passkey"], create_account=True, account=BUYER)
    for _ in range(2):
        shop.sessions.clear()
        assert agent.fill(shop, "/passkey", fields=["passkey"])["filled"]
        assert agent.orders(shop) == "Orders of the holder of the passkey"
    done = [one["kind"] for one in agent.driver.call("approval_activity")["data"]]
    assert done == ["account", "mode"]

    set_policy(person, default="ask")
    assert agent.fill(shop, "/passkey", fields=["passkey"])["reason"] == "waiting"
    (passkey,) = person.json("POST", f"/v1/site-logins/{made['login_id']}/reveal")["passkeys"]
    agent.require_ignorant(passkey["private_key"])


def test_the_desktops_page_is_filled_in(person, agent, sites):
    shop, twin = sites
    save_login(person, site=shop.origin, username=BUYER)
    assert agent.fill(shop, None)["reason"] == "waiting"
    succeeded(answer(person, waiting(person)[0]["id"], "allow_once"))
    assert agent.fill(shop, None)["error"]["reason"] == "no_browser_page"

    agent.run(f"chromium {twin.origin}/login >/dev/null 2>&1 &")
    eventually(lambda: twin.origin in agent.fill(shop, None)["error"]["message"], 180)
    agent.run(f"chromium {shop.origin}/login >/dev/null 2>&1 &")
    eventually(lambda: agent.fill(shop, None, submit=False).get("filled"), 180)
    assert shop.seen == []
    assert agent.fill(shop, None)["url"] == f"{shop.origin}/orders"
    assert (list(shop.sessions.values()), twin.seen) == ([BUYER], [])
    agent.require_ignorant(NEEDLE)
