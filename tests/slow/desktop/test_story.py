"""Whole uses: an agent over MCP, the SDK, the manual, and emulation."""

import base64
import json
import shlex
import subprocess

import pytest
from client.support import KEYVM, eventually, examples, refused
from harness import wait_until
from mcp_servers.workspaces.driver import OnKey, connect
from resources.templates.recipes import build
from slow.desktop.using import SITE, do, notes, open_desktop, picture, show_page, show_terminal


def look(workspace, tool, **arguments):
    result = workspace.begin(tool, **arguments).result()
    assert not result.is_error, result.content[0].text
    return json.loads(result.content[0].text), [
        picture(base64.b64decode(one.data)) for one in result.content[1:]
    ]


def test_a_form_is_half_filled_then_forked_and_finished_in_two_ways(daemon, tmp_path):
    first = open_desktop(daemon)
    with connect(daemon.env) as server:
        agent = OnKey(server, first.key)
        agent.call("workspace_set_computer_use", state="off")
        assert "workspace_set_computer_use" in agent.error("computer", action="screenshot")["hint"]
        assert agent.run("echo $DISPLAY")["stdout"] == "\n"
        assert agent.call("workspace_set_computer_use", state="on")["computer_use"]["enabled"]
        assert not agent.call("workspace_computer_desktop", action="status")["running"]
        show_page(first, "/")
        _, (half,) = look(
            agent, "computer_batch", actions=[do("type", "Żółć 東京\ttwo "), do("screenshot")], settle_ms=3000
        )
        assert agent.call("workspace_suspend", wait=True)["operation"]["state"] == "succeeded"
        forked = agent.call("workspace_fork", new_key=f"{first.key}/fork", wait=True)
        assert forked["operation"]["memory_restored"]
        second = daemon.open(f"{first.key}/fork", template=None)
        for number, (copy, step) in enumerate(
            ((first, do("type", "apples")), (second, do("pasteText", "梨")))
        ):
            in_copy = OnKey(server, copy.key)
            said, (typed,) = look(in_copy, "computer", **step, settle_ms=3000)
            assert (said["ok"], said["screenshot"]["width"], typed != half) == (True, 1280, True)
            typed.save(tmp_path / f"copy{number}.png")
            assert look(in_copy, "computer", action="key", text="Return", screenshot=False)[1] == []
        eventually(lambda: notes(first) and notes(second))
        assert (notes(first), notes(second)) == (["Żółć 東京: two apples"], ["Żółć 東京: two 梨"])
        said, (page,) = look(agent, "browser_screenshot", url=SITE, width=640, height=480)
        assert (said["mime_type"], page.size) == ("image/png", (640, 480))
        assert agent.call("browser_content", url=f"{SITE}/scripted")["content"] == "東京 1280"
        link = agent.call("workspace_computer_stream")
        assert agent.call("workspace_computer_stream") == link
        eventually(lambda: agent.call("workspace_computer_stream", fresh=True) != link)
        agent.call("workspace_computer_stream", stop=True)
        assert agent.call("workspace_computer_stream")["url"] != link["url"]
        assert not agent.call("workspace_computer_desktop", action="stop")["running"]


def test_an_idle_desktop_parks_and_keeps_its_windows(drowsy):
    workspace = open_desktop(drowsy)
    show_page(workspace, "/")
    workspace.json("POST", "/computer/actions", json={"actions": [do("type", "be")]})
    workspace.wait_for(residency="hibernated")
    workspace.json("POST", "/computer/actions", json={"actions": [do("type", "fore\tafter\n")]})
    eventually(lambda: "before: after" in notes(workspace))


def test_the_sdk_unmodified(sdk, machine):
    import shardflux

    workspace = sdk.workspaces.get(machine.id)
    workspace.set_computer_use(None)
    with pytest.raises(shardflux.ShardfluxApiError, match="off"):
        workspace.computer.screenshot()
    assert workspace.set_computer_use(True).computer_use["enabled"]
    assert workspace.computer.start(width=1024, height=768)["running"]
    show_terminal(machine, "cat >/tmp/t")
    with workspace.computer.frames(format="png") as frames:
        assert (next(frames).seq, picture(workspace.computer.screenshot().data).size) == (1, (1024, 768))
        blocks = [
            {"type": "tool_use", "toolset_name": "computer", "id": action, "name": action, "input": given}
            for action, given in (("type", {"text": "Żółć ñ 東京"}), ("cursor_position", {}))
        ]
        results = shardflux.computer_toolset(workspace).run(blocks)
        assert [part["type"] for part in results[1]["content"]] == ["text", "image"]
        assert picture(next(frames).data).size == (1024, 768)
        assert workspace.computer.paste_text("!", paste_chord="shift+Insert")["results"][0]["ok"]
        workspace.set_computer_use(False)
        with pytest.raises(shardflux.ShardfluxApiError, match="off"):
            list(frames)
    assert machine.read("/tmp/t").decode() == "Żółć ñ 東京!"
    workspace.set_computer_use(True)
    assert workspace.computer.stream(interactive=True).port == 61003
    assert workspace.computer.status()["streams"] == {"view": False, "interactive": True}
    workspace.computer.stop_stream()
    workspace.computer.stop()
    assert not workspace.computer.status()["running"]


def test_a_template_switches_it_on_for_its_workspaces(client, sdk, name, key):
    build(client, name)
    workspace = client.open(key, template=name)
    sdk.templates.set_computer_use(name, True)
    assert workspace.refresh().computer_use.enabled
    with refused("computer_use_unavailable") as caught:
        workspace.computer.screenshot()
    assert "tigervnc-standalone-server" in caught.value.message
    assert not workspace.set_computer_use(False).enabled
    assert workspace.set_computer_use(None).enabled


def test_the_example_of_the_docs(daemon, tmp_path):
    script = "keyvm() { " + shlex.join(KEYVM) + ' "$@"; }\n' + examples("desktop.md", "sh")[0]
    output = subprocess.check_output(["bash", "-ec", script], env=daemon.env, cwd=tmp_path, text=True)
    assert output.splitlines()[-1].startswith("http://61003-")
    assert [picture(path.read_bytes()).size for path in tmp_path.glob("*.png")] == [(1280, 800)] * 2


@pytest.mark.timeout(1500)
def test_on_emulated_qemu(emulated):
    workspace = open_desktop(emulated)
    show_terminal(workspace, "cat >/tmp/t")
    workspace.json("POST", "/computer/actions", json={"actions": [do("type", "Żółć ")]})
    workspace.suspend()
    workspace.resume()
    reply = workspace.json(
        "POST", "/computer/actions", json={"actions": [do("type", "東京")], "screenshot": True}
    )
    assert picture(base64.b64decode(reply["screenshot"]["data"])).size == (1280, 800)
    wait_until(lambda: workspace.read("/tmp/t").decode() == "Żółć 東京", "the text")
    page = workspace.json("POST", "/browser/content", json={"url": SITE, "timeout_ms": 120_000})
    assert "New order" in page["content"]
    emulated.delete_workspaces()
