"""Tools for labels, and for when a workspace parks or is deleted."""

from keyvm.mcp.call import Call
from keyvm.mcp.schema import integer, string
from keyvm.mcp.tool import ANY_MODE, Fields, tool
from keyvm.mcp.tools.shared import LABELS, RETENTION, describe

_POLICY = string(
    "adaptive, never, fixed:SECONDS or default.",
    longest=16,
    pattern="^(adaptive|never|default|fixed:[1-9][0-9]*)$",
)


@tool("workspace_set_labels", "changes", modes=ANY_MODE, idempotent=True, required={"labels": LABELS})
async def workspace_set_labels(call: Call, *, labels: dict[str, str]) -> Fields:
    """Replace all of a workspace's labels."""
    return {"workspace": describe(await (await call.look_up()).set_labels(labels))}


@tool("workspace_set_idle_policy", "changes", idempotent=True, required={"idle_policy": _POLICY})
async def workspace_set_idle_policy(call: Call, *, idle_policy: str) -> Fields:
    """Choose what happens to a workspace that nobody uses: adaptive parks it once no work goes on in it,
    never keeps it awake, and fixed also suspends it after that many seconds.
    """
    policy = None if idle_policy == "default" else idle_policy
    return {"workspace": describe(await (await call.look_up()).set_idle_policy(policy))}


@tool(
    "workspace_set_retention", "destroys", modes=ANY_MODE, idempotent=True, optional={"retention": RETENTION}
)
async def workspace_set_retention(call: Call, *, retention: dict[str, int] | None = None) -> Fields:
    """Have a workspace deleted after some days without use. Without `retention`, it follows its project's
    policy.
    """
    days = retention["delete_after_idle_days"] if retention else None
    return {"workspace": describe(await (await call.look_up()).set_retention(days))}


@tool("workspace_idle", "reads")
async def workspace_idle(call: Call) -> Fields:
    """See when a workspace was last used and when it will be suspended. Asking is not a use."""
    return (await (await call.look_up()).idle()).model_dump(mode="json")


@tool(
    "workspace_keepalive",
    "changes",
    required={"seconds": integer("How long to stay awake, from now.", 1, 86_400)},
)
async def workspace_keepalive(call: Call, *, seconds: int) -> Fields:
    """Keep a workspace awake for a while, for work that it cannot see, such as a timer in a background
    process. It never shortens an earlier keepalive.
    """
    return (await (await call.look_up()).keepalive(seconds)).model_dump(mode="json")
