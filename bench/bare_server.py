"""The least that an MCP server on the SDK can be: one tool that does nothing."""

import asyncio

from mcp import types
from mcp.server import Server
from mcp.server.stdio import stdio_server


async def list_tools(*_):
    return types.ListToolsResult(tools=[types.Tool(name="nothing", input_schema={"type": "object"})])


async def call_tool(*_):
    return types.CallToolResult(content=[types.TextContent(type="text", text="{}")])


async def serve():
    server = Server("bare", on_list_tools=list_tools, on_call_tool=call_tool)
    async with stdio_server() as streams:
        await server.run(*streams, server.create_initialization_options())


asyncio.run(serve())
