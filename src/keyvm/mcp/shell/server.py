"""The MCP server that offers the four shell tools."""

import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from dataclasses import replace

import anyio
from mcp import MCPError, types
from mcp.server import Server, ServerRequestContext

from keyvm.client import AsyncClient, KeyvmError, Trace, trace
from keyvm.common.version import VERSION
from keyvm.mcp.config import Config
from keyvm.mcp.invocation import attempt, deadline
from keyvm.mcp.results import text_result
from keyvm.mcp.schema import Arguments
from keyvm.mcp.shell import results
from keyvm.mcp.shell.consent import Settings
from keyvm.mcp.shell.description import describe_folders, describe_software
from keyvm.mcp.shell.differences import placed_as_in
from keyvm.mcp.shell.flags import Wanted
from keyvm.mcp.shell.sandbox import DEFAULT_TEMPLATE, Sandbox
from keyvm.mcp.shell.summary import summarize
from keyvm.mcp.shell.tools import TOOLS, Shell, shell

log = logging.getLogger(__name__)

_LOOKUP_SECONDS = 5
# A client may begin its first turn without a server that is slow to list its tools.
_BRIEF_LOOKUP_SECONDS = 0.7
_INSTRUCTIONS = """\
Run every command with the shell tool, which works in a Linux sandbox that shares the project's folder with \
the host. Keep using your own file tools, with host paths. What you install in the sandbox stays there \
between conversations."""


def create_server(config: Config, settings: Settings, wanted: Wanted) -> Server[Shell]:
    tools = {tool.name: (tool, Arguments(tool.schema({}, {}))) for tool in TOOLS}

    @asynccontextmanager
    async def lifespan(_: Server[Shell]) -> AsyncIterator[Shell]:
        async with AsyncClient(config.client) as client, anyio.create_task_group() as tasks:
            with closing(Sandbox(client, settings, wanted)) as sandbox:
                state = Shell(sandbox)
                tasks.start_soon(_prepare, state)
                yield state
            tasks.cancel_scope.cancel()

    async def list_tools(
        context: ServerRequestContext[Shell], _: types.PaginatedRequestParams | None
    ) -> types.ListToolsResult:
        facts = await _describe(context.lifespan_context.sandbox)
        described = replace(shell, description=f"{shell.description} {facts}".strip())
        listed = [
            (described if tool is shell else tool).listing(args.schema) for tool, args in tools.values()
        ]
        return types.ListToolsResult(tools=listed)

    async def call_tool(
        context: ServerRequestContext[Shell], params: types.CallToolRequestParams
    ) -> types.CallToolResult:
        if params.name not in tools:
            raise MCPError(code=types.INVALID_PARAMS, message=f"Unknown tool: {params.name[:100]!r}")
        tool, arguments = tools[params.name]
        state = context.lifespan_context
        sent = params.arguments or {}

        async def work(_: Trace) -> str:
            # Leave out the schema's defaults, since the default timeout does not apply to background jobs.
            given = {name: value for name, value in arguments.check(sent).items() if name in sent}
            return await tool.handler(state, **given)

        outcome, waited = await attempt(context, tool.name, work, config.patience)
        state.sandbox.notify(waited.notice)
        notices = state.sandbox.take_notices()
        body = results.describe_error(outcome) if isinstance(outcome, KeyvmError) else outcome
        return text_result(
            results.compose(body, notices) if notices else body, is_error=isinstance(outcome, KeyvmError)
        )

    return Server(
        "keyvm-shell",
        version=VERSION,
        instructions=_INSTRUCTIONS,
        lifespan=lifespan,
        get_tool_input_schema=lambda name: tools[name][1].schema if name in tools else None,
        on_list_tools=list_tools,
        on_call_tool=call_tool,
    )


async def _prepare(state: Shell) -> None:
    """Open the sandbox ahead of the first call. If that fails, the call opens it and reports the error."""
    try:
        with trace() as waited:
            attached = await state.sandbox.attach()
    except KeyvmError as error:
        log.error(
            "the sandbox is not ready: %s", error, extra={"fields": {"error": error.reason or error.code}}
        )
        return
    state.sandbox.notify(waited.notice)
    log.info("the sandbox is ready", extra={"fields": summarize(attached.workspace.view)})


async def _describe(sandbox: Sandbox) -> str:
    view = None
    try:
        with deadline(_BRIEF_LOOKUP_SECONDS if sandbox.wanted.mounts else _LOOKUP_SECONDS):
            view = await sandbox.find()
    except KeyvmError as error:
        log.warning("describing the tools from the flags alone: %s", error.message)
    wanted = sandbox.wanted
    if not view:
        software = describe_software(wanted.template or DEFAULT_TEMPLATE, wanted.image)
        return f"{software} {describe_folders(wanted.mounts)}"
    mounts = placed_as_in(wanted, view).mounts or view.mounts
    return f"{describe_software(view.template.slug, view.image)} {describe_folders(mounts)}"
