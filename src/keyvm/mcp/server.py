"""The MCP server: which tools it offers, and how a call reaches one."""

from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import replace
from typing import Any, TypeVar

import anyio
from mcp import MCPError, types
from mcp.server import NotificationOptions, Server, ServerRequestContext
from mcp.server.models import InitializationOptions
from mcp.server.subscriptions import InMemorySubscriptionBus, ListenHandler

from keyvm.client import AsyncClient, KeyvmError, Trace
from keyvm.common.version import VERSION
from keyvm.mcp.call import Call, Connection
from keyvm.mcp.config import Config
from keyvm.mcp.invocation import answer, deadline
from keyvm.mcp.schema import Arguments, Schema, for_listing, integer, string
from keyvm.mcp.tool import Fields, Tool
from keyvm.mcp.tool_list import announce_change, callable_tools, listed_tools, rare_arguments
from keyvm.mcp.updates import check_for_update
from keyvm.models.workspaces import MAX_KEY_LENGTH

T = TypeVar("T")
_INSTRUCTIONS = """\
Each workspace_key, such as customer-42/main, names a Linux computer of its own that keeps its files, \
memory and running processes between calls and conversations. Use exec and the file tools with any key: a \
new one gets a machine with Python and Node, and workspace_open offers other choices. You are `user`, at \
home in /home/user, with sudo. An idle workspace is parked and the next call wakes it, so there is no need \
to resume it first. Any call's timeout_ms shortens its time limit. Run servers and long jobs with exec's \
`background`, and show the user a web server with workspace_expose_port and workspace_port_link. Before a \
risky change, take a workspace_checkpoint or try it in a workspace_fork. If a result has `memory_restored: \
false`, the workspace booted from its disk: its files are there, but its processes must be started again. \
A `timeout` error with an operation_id means that the work goes on: follow it with operation_wait. A start \
that waits for the host's memory fails after 15 minutes with nothing started, and can be tried again. \
Accounts, keys and billing need a person: point the user to `keyvm console`, or to `keyvm --help`. If your \
own permissions refuse such a command, give it to the user to run, and do not get around the refusal. \
Never ask for a password or key in the conversation."""


class _Server(Server[T]):
    def create_initialization_options(
        self, notification_options: NotificationOptions | None = None, *more: Any, **named: Any
    ) -> InitializationOptions:
        """Say that the list of tools can change. Transports pass no options, which would say the opposite."""
        options = notification_options or NotificationOptions(tools_changed=True)
        return super().create_initialization_options(options, *more, **named)


def create_server(config: Config) -> Server[Connection]:
    """Return an MCP SDK server for any transport, on asyncio. It reaches the daemon only once it runs."""

    @asynccontextmanager
    async def lifespan(_: Server[Connection]) -> AsyncIterator[Connection]:
        as_agent = replace(
            config.client, is_agent=True, given_template=config.template, given_key=config.pinned_key
        )
        async with AsyncClient(as_agent) as client, anyio.create_task_group() as tasks:
            if config.check_for_updates:
                tasks.start_soon(check_for_update, client)
            yield Connection(config, client)
            tasks.cancel_scope.cancel()

    return assemble(config, lifespan, lambda context: context.lifespan_context)


def assemble(
    config: Config,
    lifespan: Callable[[Server[T]], AbstractAsyncContextManager[T]],
    connection_of: Callable[[ServerRequestContext[T]], Connection],
) -> Server[T]:
    tools = {tool.name: (tool, Arguments(_schema(tool, config))) for tool in callable_tools(config)}
    bus = InMemorySubscriptionBus()

    async def list_tools(
        context: ServerRequestContext[T], _: types.PaginatedRequestParams | None
    ) -> types.ListToolsResult:
        shown, refused = await listed_tools(connection_of(context))
        listed = [
            tool.listing(for_listing(tools[tool.name][1].schema, refused | rare_arguments(tool, config)))
            for tool in shown
        ]
        return types.ListToolsResult(tools=listed)

    async def call_tool(
        context: ServerRequestContext[T], params: types.CallToolRequestParams
    ) -> types.CallToolResult:
        if params.name not in tools:
            raise MCPError(code=types.INVALID_PARAMS, message=f"Unknown tool: {params.name[:100]!r}")
        tool, arguments = tools[params.name]
        connection = connection_of(context)

        async def work(waited: Trace) -> Fields:
            given = arguments.check(params.arguments or {})
            key = _choose_key(given.pop("workspace_key", None), config)
            handshake = context.session.client_params
            call = Call(connection, key, waited, tool, handshake.client_info if handshake else None)
            with deadline(_take_seconds(tool, given, config)):
                return await tool.handler(call, **given)

        result = await answer(context, tool.name, work, config.patience)
        await announce_change(connection, context, bus)
        return result

    pinned = (
        f" This server works only on the key {config.pinned_key!r}, so leave workspace_key out."
        if config.pinned_key
        else ""
    )
    return _Server(
        "keyvm",
        version=VERSION,
        instructions=_INSTRUCTIONS + pinned,
        lifespan=lifespan,
        get_tool_input_schema=lambda name: tools[name][1].schema if name in tools else None,
        on_list_tools=list_tools,
        on_call_tool=call_tool,
        on_subscriptions_listen=ListenHandler(bus),
    )


def _schema(tool: Tool[Fields], config: Config) -> Schema:
    # Every tool has these two, so the server's instructions explain them once.
    about_key = "" if tool.needs_workspace or config.pinned_key else "Only this one."
    key = {"workspace_key": string(about_key, longest=MAX_KEY_LENGTH)}
    timeout = {"timeout_ms": integer("", 1000, 3_600_000)}
    if not tool.modes:
        return tool.schema({}, timeout)
    if tool.needs_workspace and not config.pinned_key:
        return tool.schema(key, timeout)
    return tool.schema({}, key | timeout)


def _choose_key(named: str | None, config: Config) -> str | None:
    if config.pinned_key and named not in (None, config.pinned_key):
        raise KeyvmError(
            "workspace_pinned",
            f"This server works only on the workspace {config.pinned_key!r}.",
            hint="Leave out workspace_key.",
        )
    return named or config.pinned_key


def _take_seconds(tool: Tool[Fields], given: Fields, config: Config) -> float:
    """Return the call's time limit. A tool that declares `timeout_ms` itself gives it another meaning."""
    if "timeout_ms" in tool.optional or "timeout_ms" not in given:
        return config.tool_timeout
    return min(int(given.pop("timeout_ms")) / 1000, config.tool_timeout)
