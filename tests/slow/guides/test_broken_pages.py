import pytest
from client.support import refused, sh
from harness import refusal

BROKEN = """<img src="gone.png"><p>shown</p><script>
console.log("fine"); console.error("cannot load", 7);
onload = () => { fetch("http://localhost:81/api"); };
undefinedName();
</script>"""


@pytest.fixture
def site(default):
    default.files.write("site/index.html", BROKEN)
    default.files.write("site/fine.html", "<p>fine</p>")
    default.commands.start("python3 -m http.server 8123", cwd="site", session_id="site")
    sh(default, "until curl -s localhost:8123; do sleep .1; done")
    return "http://localhost:8123"


def test_a_broken_page_says_what_is_wrong_and_the_next_inherits_nothing(default, site):
    page = default.browser.content(site, format="text")
    assert (page.status, page.content, page.console_errors) == (200, "shown", ["cannot load 7"])
    assert page.exceptions[0].startswith("ReferenceError: undefinedName is not defined\n")
    assert "Failed to fetch" in page.exceptions[1]
    assert {one.url: one.status or one.error for one in page.failed_requests} == {
        f"{site}/gone.png": 404,
        "http://localhost:81/api": "net::ERR_CONNECTION_REFUSED",
    }
    fine = default.browser.content(f"{site}/fine.html")
    assert (fine.status, fine.console_errors, fine.exceptions, fine.failed_requests) == (200, [], [], [])
    assert default.browser.content(f"{site}/missing").status == 404
    with refused("page_timeout") as caught:
        default.browser.content(site, readiness={"dom": [{"selector": "h1", "equals": ""}]}, timeout=2)
    assert "undefinedName" in caught.value.message


def test_a_file_opens_only_for_a_caller_who_may_read_files(default, shared_default, site):
    url = "file:///home/user/site/fine.html"
    page = default.browser.content(url, format="text")
    assert (page.content, page.status) == ("fine", None)
    token = shared_default.json("POST", "/tool-tokens", json={"tools": ["browser"]})["token"]
    headers = {"Authorization": f"Bearer {token}"}
    assert (
        refusal(shared_default.request("POST", "/browser/content", json={"url": url}, headers=headers))[0]
        == 403
    )


def test_chromium_runs_no_errands(client, key):
    workspace = client.open(key, computer_use=True, egress={"mode": "none"})
    workspace.files.write(
        "form.html", '<form><input name="email"><input type="password"></form>Bonjour à tous'
    )
    workspace.commands.start("python3 -m http.server 8123")
    sh(workspace, "until curl -s localhost:8123; do sleep .1; done")
    workspace.browser.content("http://localhost:8123/form.html")
    workspace.commands.start("chromium http://localhost:8123/form.html")
    # Chromium begins some errands only a while after its start, and nothing announces that there was none.
    done = workspace.commands.run("sleep 70")
    assert ([one.host for one in workspace.egress().denials], done.notices) == ([], [])
