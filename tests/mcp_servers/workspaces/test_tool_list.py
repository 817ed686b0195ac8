"""What the list of tools costs a model, and how it is chosen."""

import json

import pytest
from mcp_servers.workspaces.driver import OnKey


def test_the_default_list_is_small(server):
    tools = server.tools()
    listed = [tool.model_dump(by_alias=True, exclude_none=True) for tool in tools.values()]
    assert len(json.dumps(listed, separators=(",", ":"))) <= 28_000
    assert "purpose" not in tools["workspace_list"].input_schema["properties"]
    assert server.call("workspace_list", purpose="template_draft")["workspaces"] == []
    assert ("run_code" in tools, "computer" in tools, len(tools) <= 40) == (True, False, True)


def test_tools_and_groups_can_be_named_and_others_still_work(configured):
    server = configured(KEYVM_MCP_TOOLS="Exec, browser,")
    assert set(server.tools()) == {"exec", "browser_screenshot", "browser_content"}
    assert "workspaces" in server.call("workspace_list")
    assert {"exec", "computer", "computer_batch"} <= set(configured(KEYVM_MCP_TOOLS="used,computer").tools())


@pytest.mark.heavy
def test_the_desktops_tools_appear_once_it_is_on(configured, key):
    server = configured()
    workspace = OnKey(server, key)
    workspace.call("workspace_open", template="python-node-browser")
    assert "computer" not in server.tools()
    workspace.call("workspace_set_computer_use", state="on")
    assert "computer" in server.tools()


@pytest.mark.contract
def test_an_argument_is_listed_if_the_runtime_takes_it(configured, daemon):
    is_listed = "allocation_mode" in configured().tools()["workspace_resize"].input_schema["properties"]
    assert is_listed == (daemon.api.get("/v1/daemon").json()["runtime"] == "qemu")


def test_an_open_with_another_template_says_so_and_a_mistake_asks_for_no_report(workspace):
    assert "notice" not in workspace.call("workspace_open", template="minimal")
    assert "made from minimal" in workspace.call("workspace_open", template="python-node")["notice"]
    assert workspace.driver.last_size < 1000
    assert "feedback" not in json.dumps(workspace.failure("read_file", path="missing"))
