"""Chooses the tools to list, and tells the client when a workspace's mode or desktop changes them."""

import logging
from typing import Any

from mcp.server import ServerRequestContext
from mcp.server.subscriptions import InMemorySubscriptionBus, ToolsListChanged

from keyvm.client import KeyvmError
from keyvm.mcp.call import Connection
from keyvm.mcp.config import Config
from keyvm.mcp.invocation import deadline
from keyvm.mcp.tool import Fields, Tool
from keyvm.mcp.tools import (
    FEATURE_TOOLS,
    FILE_FIRST_TOOLS,
    HOSTED_BUILD,
    TEMPLATE_BUILD,
    TOOLS,
    UNLISTED_TOOLS,
    WORKSPACE_HINT,
)
from keyvm.models.accounts import PERMISSIONS

log = logging.getLogger(__name__)

_ASKING_SECONDS = 10
# These tools and arguments work only on a runtime that has the ability.
_NEEDS = {
    **dict.fromkeys(("allocation_mode", "memory_mib_held", "resource_hint"), "hotplug"),
    **dict.fromkeys(("burst", "burst_vcpus", "burst_memory_mib", "template_build"), "layers"),
    **dict.fromkeys(("volumes", "volume_open", "execution_id"), "volumes"),
}
# A model seldom needs these arguments, so they are listed only with KEYVM_MCP_TOOLS=all. They always work.
_RARE = {
    "workspace_list": ("purpose", "include_deleted", "workspace_key"),
    "workspace_open": ("memory_mib_held", "like", "retention", "computer_use"),
    "workspace_suspend": ("durable",),
    "workspace_fork": ("cpu_millis", "disk_gib", "allocation_mode", "memory_mib_held", "lifetime"),
    "workspace_resize": ("memory_mib_held",),
    "workspace_port_link": ("embed_origins",),
    "operation_wait": ("workspace_key",),
    "exec": ("resource_hint", "burst_vcpus", "burst_memory_mib", "execution_id"),
    "git_clone": ("parallelism", "filter"),
    "volume_open": ("wait",),
    "send_feedback": ("request_id", "error_code", "command", "workspace"),
    **dict.fromkeys(("browser_screenshot", "browser_content"), ("images", "fonts", "focus")),
}


def rare_arguments(tool: Tool[Fields], config: Config) -> set[str]:
    if "all" in config.tools:
        return set()
    # The server's instructions describe the timeout_ms that every tool takes.
    return {*_RARE.get(tool.name, ()), *({"timeout_ms"} - tool.optional.keys())}


def callable_tools(config: Config) -> list[Tool[Fields]]:
    tools = [HOSTED_BUILD if config.is_hosted and tool is TEMPLATE_BUILD else tool for tool in TOOLS]
    tools += [WORKSPACE_HINT] if config.offer_hint else []
    return [*tools, *UNLISTED_TOOLS, *FILE_FIRST_TOOLS, *FEATURE_TOOLS]


def _known_mode(connection: Connection) -> str:
    config = connection.config
    kept = connection.handles.get(config.pinned_key or "")
    return kept.view.mode if kept else config.mode or "processful"


def _has_desktop(connection: Connection) -> bool:
    return any(kept.view.computer_use.enabled for kept in connection.handles.values())


async def listed_tools(connection: Connection) -> tuple[list[Tool[Fields]], set[str]]:
    """Return the tools to list, and the arguments that the runtime would refuse.

    If the daemon is silent, no tool is hidden for lack of a permission. A call can then
    explain what is wrong.
    """
    config = connection.config
    allowed = list[str | None](PERMISSIONS)
    # Whoever gives a server their session means to answer requests and to save logins.
    features = [None, *(["person", "approvals", "logins"] if config.session_token else [])]
    features += ["desktop"] * _has_desktop(connection)
    lacking = []
    try:
        with deadline(_ASKING_SECONDS):
            allowed = list((await connection.client.me()).api_key.tool_permissions)
            if (
                config.pinned_key
                and (await connection.client.list_workspaces(key=config.pinned_key, lifetime="any")).data
            ):
                connection.keep(await connection.client.get(config.pinned_key))
            offered = await connection.client._features()
            features += offered.in_use
            lacking = offered.lacking
    except KeyvmError as error:
        log.warning("listing the usual tools, as the daemon could not be asked: %s", error.message)
    tools = [tool for tool in callable_tools(config) if tool.permission in (None, *allowed)]
    hidden = UNLISTED_TOOLS if _known_mode(connection) == "file_first" else UNLISTED_TOOLS + FILE_FIRST_TOOLS

    def is_wanted(tool: Tool[Fields]) -> bool:
        is_usual = tool not in hidden and tool.feature in features and _NEEDS.get(tool.name) not in lacking
        return bool(config.tools & {"all", tool.name, tool.group}) or ("used" in config.tools and is_usual)

    tools = list(filter(is_wanted, tools))
    connection.lacks_desktop_tools = "used" in config.tools and "desktop" not in features
    if config.pinned_key:
        mode = connection.listed_mode = _known_mode(connection)
        tools = [
            tool for tool in tools if (mode in tool.modes or not tool.modes) and tool is not TEMPLATE_BUILD
        ]
    return tools, {name for name, ability in _NEEDS.items() if ability in lacking}


async def announce_change(
    connection: Connection, context: ServerRequestContext[Any, Any], bus: InMemorySubscriptionBus
) -> None:
    is_desktop_new = connection.lacks_desktop_tools and _has_desktop(connection)
    if is_desktop_new or connection.listed_mode not in (None, _known_mode(connection)):
        connection.listed_mode = None
        connection.lacks_desktop_tools = False
        # Newer clients subscribe to the change, and older ones are told on their session.
        await bus.publish(ToolsListChanged())
        await context.session.send_tool_list_changed()
