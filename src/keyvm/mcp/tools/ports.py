"""Tools that give a workspace's ports a URL."""

from typing import Any

from keyvm.mcp.call import Call
from keyvm.mcp.schema import array, integer, string
from keyvm.mcp.tool import Fields, tool

_PORT = {"port": integer("The port that the server listens on in the workspace.", 1, 65535)}
LINK_OPTIONS = {
    "ttl_seconds": integer("How long it works. Default: a day.", 60, 604_800),
    "embed_origins": array(
        "Sites that may show it in an iframe.",
        string("Such as https://app.example.com.", longest=200),
        1,
        10,
    ),
}


@tool("workspace_expose_port", "changes", idempotent=True, required=_PORT)
async def workspace_expose_port(call: Call, *, port: int) -> Fields:
    """Give a web server in the workspace a private URL of its own. That URL opens only through a link, so
    call workspace_port_link next. A request wakes the workspace.
    """
    return (await (await call.look_up()).ports.expose(port)).model_dump(mode="json")


@tool("workspace_list_ports", "reads")
async def workspace_list_ports(call: Call) -> Fields:
    """List a workspace's exposed ports."""
    ports = await (await call.look_up()).ports.list()
    return {"ports": [port.model_dump(mode="json", exclude={"newly_exposed"}) for port in ports]}


@tool("workspace_close_port", "destroys", idempotent=True, required=_PORT)
async def workspace_close_port(call: Call, *, port: int) -> Fields:
    """Take a port's URL away. Its links stop working at once and for good. The server itself runs on."""
    await (await call.look_up()).ports.close(port)
    return {"port": port, "closed": True}


@tool(
    "workspace_port_link",
    "changes",
    required=_PORT,
    optional={
        "path": string("The page to open. Default: /.", longest=2048),
        **LINK_OPTIONS,
    },
)
async def workspace_port_link(call: Call, *, port: int, **options: Any) -> Fields:
    """Get a link that opens an exposed port in a browser, to give to the user. Whoever has it can use the
    port until it expires.
    """
    return (await (await call.look_up()).ports.link(port, **options)).model_dump(mode="json")
