"""Tools about the project's volumes."""

from keyvm.mcp import text
from keyvm.mcp.call import Call
from keyvm.mcp.schema import boolean, integer, string
from keyvm.mcp.tool import Fields, tool
from keyvm.models.volumes import Volume


def _describe(volume: Volume) -> Fields:
    return volume.model_dump(mode="json", include={"id", "name", "kind", "state", "quota_gib", "usage"})


@tool(
    "volume_open",
    "changes",
    idempotent=True,
    modes=(),
    required={"name": string("Letters, digits, dots, dashes and underscores.", longest=63)},
    optional={
        "quota_gib": integer("How much it may hold. Default for a new one: 1.", 1, 65_536),
        "wait": boolean(
            "A volume is available at once, so there is never anything to wait for.", default=True
        ),
    },
)
async def volume_open(call: Call, *, name: str, wait: bool, quota_gib: int | None = None) -> Fields:
    """Create a volume, or find it by its name and see how full it is. It is a folder that many workspaces can
    share, and that outlives them: give it to workspace_open in `volumes`.
    """
    return {"volume": _describe(await call.client.volumes.open(name, quota_gib=quota_gib))}


@tool(
    "volume_list",
    "reads",
    modes=(),
    optional={
        "include_org_shared": boolean("Also those that the organization's other projects share."),
        "offset": integer("How many to skip.", 0, default=0),
    },
)
async def volume_list(call: Call, *, include_org_shared: bool, offset: int) -> Fields:
    """List the project's volumes, oldest first, with their measured use."""
    found = (await call.client.volumes.list(include_org_shared=include_org_shared))[offset:]
    volumes = text.fit_items(list(map(_describe, found)))
    return {"volumes": volumes, "next_offset": offset + len(volumes) if len(volumes) < len(found) else None}
