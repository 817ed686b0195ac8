"""Running a workspace from the console."""

import json

import pytest
from harness import Workspace
from playwright.sync_api import expect
from slow.console.browsing import click, enter, look, sign_in_link, submit

# The browser runs in a jail, where it sees none of the test's folders.
CHOOSE_FOLDER = """(input, value) => {
    const chosen = new DataTransfer();
    chosen.items.add(Object.defineProperty(new File(["a"], "a.css"), "webkitRelativePath", {value}));
    input.files = chosen.files;
    input.dispatchEvent(new Event("change"));
}"""


@pytest.fixture
def person(server):
    return server.sign_up()


def visit(page, person, workspace, tab):
    enter(page, person, workspace.key)
    click(page.get_by_label("Of this workspace"), tab, "link")


def dialog(page):
    return page.get_by_role("dialog")


def closed(page):
    expect(dialog(page)).to_have_count(0)


def only_workspace(person, key):
    assert [one["workspace_key"] for one in person.key.api.get("/v1/workspaces").json()["data"]] == [key]
    return Workspace(person.key, person.key.api.post("/v1/workspaces/open", json={"key": key}).json())


def test_a_failed_build_is_corrected_and_opened_with_all_that_it_needs(page, person):
    project = f"/v1/projects/{person.project}"
    person.key.api.post(f"{project}/secrets", json={"name": "TOKEN", "value": "hidden"})
    person.key.api.post(f"{project}/volumes", json={"name": "data", "quota_gib": 1})
    recipe = {
        "base": "minimal",
        "build": {"steps": [{"name": "fail", "run": "exit 3"}]},
        "settings": {
            "inputs": {"CITY": {"required": True}},
            "start": [{"name": "seed", "when": "create", "run": "echo no seed; exit 4"}],
        },
    }
    enter(page, person, "Templates")
    submit(page, "Build a template", "Build", Name="Bad Name", Recipe=json.dumps(recipe))
    expect(page.get_by_label("Name")).to_have_accessible_description("Use small letters, digits and dashes.")
    page.keyboard.press("Escape")
    look(page, "recipe-kept", "Press Cancel to discard")
    submit(dialog(page), None, "Build", Name="city")
    look(page, "build-failed", "Failed")
    click(page, "Edit and build again")
    typed = dialog(page).get_by_label("Recipe")
    submit(dialog(page), None, "Build", Recipe=typed.input_value().replace("exit 3", "true"))
    expect(page.locator("header .badge")).to_have_text("Published")
    click(page.get_by_role("navigation"), "Templates", "link")
    click(page, "Versions")
    click(page, "Recipe")
    click(page, "Edit and build again")
    click(dialog(page), "Build")
    expect(page.locator("header .badge")).to_have_text("Published")

    click(page, "Workspaces", "link")
    click(page, "Open a workspace")
    page.get_by_label("Template").select_option("city")
    page.get_by_text("Size, network, volumes and secrets").click()
    page.get_by_label("It may reach").select_option("none")
    for label in ("TOKEN", "data, at /mnt/data"):
        page.get_by_label(label).check()
    submit(dialog(page), None, "Open", Key=" spaced ", CITY="Oslo", CPUs="100", **{"Memory in MiB": "512"})
    look(page, "open-dialog", "It may be at most 64.")
    submit(dialog(page), None, "Open", CPUs="1")
    expect(page.get_by_role("row", name="Open")).to_contain_text("Start failed")
    look(page, "start-failed", "no seed")
    workspace = only_workspace(person, "spaced")
    assert workspace.sh("echo $CITY $TOKEN; touch /mnt/data/a") == "Oslo hidden"
    view = workspace.json("GET", "")
    assert (view["caps"]["memory_mib"], view["egress"]["mode"]) == (512, "none")

    click(page.get_by_label("Of this workspace"), "Settings", "link")
    look(page, "workspace-settings", "Oslo")
    submit(page, "Change the inputs", "Save", CITY="Lima")
    closed(page)
    click(page, "Choose secrets")
    page.get_by_label("TOKEN").uncheck()
    click(page, "Save")
    closed(page)
    submit(page, "Resize", "Save", **{"Memory in MiB": "1024"})
    expect(page.locator("main")).to_contain_text("1 GiB")
    assert workspace.sh("echo $CITY $TOKEN") == "Lima"
    click(page, "Volumes", "link")
    submit(page, "Delete", "Delete")
    look(page, "volume-in-use", "have the volume: spaced. Detach it in the Settings")
    click(page, "Cancel")

    click(page.get_by_label("Pages"), "Workspaces", "link")
    submit(page, "Open a workspace", "Open", Key="spaced")
    expect(page.locator("#toasts")).to_contain_text("made from city")


def test_terminals(page, person):
    workspace = person.key.open()
    person.key.api.post(f"/v1/projects/{person.project}/volumes", json={"name": "data", "quota_gib": 1})
    visit(page, person, workspace, "Terminal")
    screen = page.locator(".xterm-rows")
    expect(screen).to_contain_text("$")
    page.keyboard.type("printf '\\e[c'; read -rsd c; echo asked$((1+1))\n")
    expect(screen).to_contain_text("asked2")
    click(page, "Overview", "link")
    click(page, "Terminal", "link")
    expect(screen).to_contain_text("asked2")
    page.keyboard.type("echo clean$((1+2))\n")
    expect(screen).to_contain_text("clean3")
    expect(screen).not_to_contain_text("1;2c")

    workspace.operate("/snapshot", label="early")
    page.keyboard.type("seq 3000; echo late$((2+2))\n")
    expect(screen).to_contain_text("late4")
    workspace.operate("/rollback", checkpoint="early")
    expect(screen).to_contain_text("clean3")
    page.keyboard.type("echo back$((2+3))\n")
    expect(screen).to_contain_text("back5")

    click(page, "New terminal")
    expect(page.get_by_role("combobox", name="Terminal").get_by_role("option")).to_have_count(2)
    expect(screen).to_contain_text("$")
    page.keyboard.type("exit\n")
    look(page, "terminal-ended", "The shell has ended.")
    expect(page.get_by_role("alert")).to_have_count(0)

    click(page.get_by_label("Of this workspace"), "Settings", "link")
    submit(page, "Attach a volume", "Attach")
    expect(page.get_by_role("row", name="/mnt/data")).to_be_visible()
    closed(page)
    workspace.sh("touch /mnt/data/a")
    click(page, "Files", "link")
    click(page, "/", "link")
    click(page, "mnt/", "link")
    expect(page.get_by_role("row", name="data/")).to_contain_text("Volume")
    click(page, "data/", "link")
    look(page, "files-in-a-volume", "This is in the volume data")
    click(page.get_by_label("Of this workspace"), "Settings", "link")
    submit(page, "Detach", "Detach")
    expect(page.get_by_role("row", name="/mnt/data")).to_have_count(0)


def test_files(page, person):
    workspace = person.key.open()
    workspace.sh("echo old >target; ln -s target link; mkdir real; ln -s real way")
    visit(page, person, workspace, "Files")
    click(page, "link")
    expect(dialog(page)).to_contain_text("old")
    click(page, "Close")
    new = {"name": "link", "mimeType": "text/plain", "buffer": b"new"}
    page.locator("input[multiple]").set_input_files(new)
    look(page, "replace", "what it points to is replaced: /home/user/target")
    assert workspace.read("target") == b"old\n"
    click(page, "Replace")
    expect(page.locator("#toasts")).to_contain_text("Uploaded link")
    assert workspace.read("link") == b"new"

    page.route("**/files?*a.css*", lambda route: None)
    page.locator("input[webkitdirectory]").evaluate(CHOOSE_FOLDER, "site/css/a.css")
    expect(page.get_by_role("progressbar", name="Uploading site/css/a.css")).to_be_visible()
    page.unroute_all()
    with page.expect_download() as download:
        click(page.get_by_role("row", name="site/"), "Download")
    assert (download.value.suggested_filename, workspace.read("site/css/a.css")) == ("site.tar", b"a")

    click(page, "way/", "link")
    expect(page.locator("main")).to_contain_text("This folder is empty")
    workspace.sh("rm -r real way")
    click(page, "Refresh")
    look(page, "folder-gone", "There is no such folder")
    click(page, "Go home", "link")
    expect(page.get_by_role("row", name="site/")).to_be_visible()


def test_what_happens_is_shown_as_it_happens(page, person):
    workspace = person.key.open(egress={"mode": "none"}, labels={"a" * 60: "b" * 200})
    visit(page, person, workspace, "Commands")
    workspace.start("echo begun; until [ -e go ]; do sleep 0.1; done; echo ended >&2; exit 7")
    click(page.get_by_role("row", name="echo begun"), "Output")
    expect(page.get_by_role("log", name="Output")).to_contain_text("begun")
    workspace.sh("touch go; curl -s denied.example; true")
    expect(page.get_by_role("log", name="Errors")).to_contain_text("ended")
    click(page, "Close")
    look(page, "commands", "Exit code 7")
    workspace.start("sleep 999")
    click(page, "Overview", "link")
    expect(page.get_by_role("progressbar", name="Memory")).to_be_visible()
    look(page, "overview-live", "In use now")

    click(page, "Network", "link")
    submit(page, "Allow", "Allow")
    expect(page.get_by_role("row", name="denied.example").first).to_contain_text("Its policy has it now")
    assert workspace.json("GET", "/egress")["allow"] == ["denied.example"]
    workspace.json("PUT", "/egress", json={"mode": "allowlist", "allow": ["other.example"]})
    expect(page.locator(".facts")).to_contain_text("other.example")

    workspace.request("DELETE", "")
    look(page, "deleted", "It was deleted")
    expect(page.locator("main").get_by_role("button")).to_have_count(0)
    expect(page.get_by_label("Of this workspace")).to_be_hidden()


def test_a_rollback_that_has_begun_does_not_offer_to_cancel(page, person):
    workspace = person.key.open()
    workspace.operate("/snapshot", label="early")
    visit(page, person, workspace, "Checkpoints")
    page.route("**/rollback?*", lambda route: None)
    submit(page, "Roll back", "Roll back")
    expect(dialog(page)).to_contain_text("goes on if you close")
    expect(dialog(page).get_by_role("button")).to_have_text(["Close", "Roll back"])
    page.unroute_all()
    closed(page)


def test_the_operator_mounts_a_folder(page, server, tmp_path):
    for name in ("first", "second"):
        (tmp_path / name).mkdir()
    (tmp_path / "second/note").write_text("host")
    workspace = server.open(mounts=[{"host_path": str(tmp_path / "first"), "guest_path": "/first"}])
    page.goto(sign_in_link(server))
    click(page, workspace.key, "link")
    click(page.get_by_label("Of this workspace"), "Settings", "link")
    submit(page, "Mount a folder", "Mount", Where="/w", **{"Folder on the host": str(tmp_path / "second")})
    closed(page)
    look(page, "host-folders", "Read and write")
    assert workspace.sh("cat /w/note") == "host"
    submit(page, "Unmount", "Unmount")
    closed(page)
    assert workspace.run("cat /w/note").exit_code == 1
