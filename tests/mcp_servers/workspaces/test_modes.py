from contextlib import AsyncExitStack

import anyio
import mcp
import pytest
from client.support import KEYVM
from mcp_servers.workspaces.driver import OnKey

FILE_FIRST = {"exec", "read_file", "write_file", "workspace_revisions", "workspace_diff", "workspace_restore"}
PROCESSFUL = {"exec_read", "terminal_open", "workspace_fork", "workspace_expose_port", "operation_wait"}


def test_a_file_first_workspace_through_its_tools(server, key):
    tree = OnKey(server, key)
    opened = tree.call("workspace_open", template="minimal", mode="file_first")["workspace"]
    assert (opened["mode"], opened["tree_revision"]) == ("file_first", 0)
    tree.call("write_file", path="a", content="1")
    done = tree.run("mv a b; touch {1..300}; echo out")
    assert (done["stdout"], done["state"], done["tree_revision"]) == ("out\n", "succeeded", 2)
    assert (len(done["changed"]), done["changed_truncated"]) == (200, True)
    assert tree.call("workspace_diff", from_revision=1, offset=300)["changed"][0]["change"] == "deleted"
    assert tree.call("workspace_restore", revision=1) == {"tree_revision": 3}
    assert len(tree.call("workspace_revisions")["revisions"]) == 3
    for tool, arguments, reason in (
        ("terminal_open", {}, "not_supported_for_mode"),
        ("workspace_suspend", {}, "not_supported_for_mode"),
        ("exec", {"command": "true", "background": True}, "not_supported_for_mode"),
        ("workspace_open", {"mode": "processful"}, "mode_mismatch"),
        ("write_file", {"path": "/etc/a", "content": ""}, "outside_tree_root"),
    ):
        error = tree.error(tool, **arguments)
        assert (error["reason"], bool(error["hint"])) == (reason, True)


def test_an_execution_outlasts_its_call_and_is_found_again(configured, key):
    tree = OnKey(
        configured(
            KEYVM_MCP_TOOL_TIMEOUT_MS="2000", KEYVM_TEMPLATE="minimal", KEYVM_WORKSPACE_MODE="file_first"
        ),
        key,
    )
    arguments = {"command": "sleep 2; echo once >>log; cat log"}
    arguments["execution_id"] = tree.error("exec", **arguments)["execution_id"]
    while (result := tree.begin("exec", **arguments).result()).is_error:
        assert result.structured_content["error"]["code"] == "timeout"
    assert result.structured_content["stdout"] == "once\n"


@pytest.mark.parametrize("mode", ["legacy", "auto"])
def test_a_pinned_server_lists_the_tools_of_its_mode_and_says_when_that_changes(daemon, key, mode):
    async def converse():
        changed, env = anyio.Event(), daemon.env | {"KEYVM_WORKSPACE_KEY": key}

        async def on_message(message):
            if getattr(message, "method", None) == "notifications/tools/list_changed":
                changed.set()

        async def names():
            return {tool.name for tool in (await client.list_tools()).tools}

        server = mcp.StdioServerParameters(command=KEYVM[0], args=[*KEYVM[1:], "mcp"], env=env)
        async with (
            mcp.Client(server, mode=mode, cache=None, message_handler=on_message) as client,
            AsyncExitStack() as stack,
        ):
            assert client.server_capabilities.tools.list_changed
            if mode == "auto":
                await stack.enter_async_context(client.listen(tools_list_changed=True))
            assert (await names()) & (PROCESSFUL | {"workspace_diff", "template_build"}) == PROCESSFUL
            await client.call_tool("workspace_open", {"template": "minimal", "mode": "file_first"})
            with anyio.fail_after(30):
                await changed.wait()
            assert (await names()) & (FILE_FIRST | PROCESSFUL) == FILE_FIRST

    anyio.run(converse)


def test_volumes_and_languages(server, client, key, name):
    assert server.call("volume_open", name=name, quota_gib=2)["volume"]["state"] == "available"
    volumes = {"/data": {"name": name, "mode": "ro"}}
    opened = server.call("workspace_open", workspace_key=key, template="minimal", volumes=volumes)[
        "workspace"
    ]
    assert opened["volumes"] == [{"volume_name": name, "mount_path": "/data", "mode": "ro"}]
    (listed,) = (one for one in server.call("volume_list")["volumes"] if one["name"] == name)
    assert (listed["kind"], listed["quota_gib"], "used_bytes" in listed["usage"]) == ("shared", 2, True)
    client.volumes.delete(name, force=True)
    offered = server.call("template_languages", base="default")["data"]
    assert {one["id"]: one["included"] for one in offered} == {"python": True, "node": True} | dict.fromkeys(
        ("go", "rust", "java"), False
    )
