"""Tools about the revisions of a file-first workspace."""

from keyvm.mcp import text
from keyvm.mcp.call import Call
from keyvm.mcp.schema import integer, string
from keyvm.mcp.tool import Fields, tool

_MODES = ("file_first",)


@tool(
    "workspace_revisions",
    "reads",
    modes=_MODES,
    permission="files",
    optional={"cursor": string("The next_cursor of the page before.", longest=64)},
)
async def workspace_revisions(call: Call, *, cursor: str | None = None) -> Fields:
    """List the revisions of a file-first workspace's files, newest first, each with what made it."""
    page = await (await call.look_up()).revisions.list(limit=30, cursor=cursor)
    revisions = [one.model_dump(mode="json") | {"cause": one.cause[:300]} for one in page.data]
    return {"revisions": revisions, "next_cursor": page.next_cursor}


@tool(
    "workspace_diff",
    "reads",
    modes=_MODES,
    permission="files",
    required={"from_revision": integer("0 is the empty tree.", 0, 1 << 30)},
    optional={
        "to_revision": integer("Default: the newest.", 0, 1 << 30),
        "offset": integer("How many to skip, such as the last next_offset.", 0, 1 << 30, default=0),
    },
)
async def workspace_diff(
    call: Call, *, from_revision: int, offset: int, to_revision: int | None = None
) -> Fields:
    """List the paths that differ between two revisions of a file-first workspace."""
    workspace = await call.look_up()
    newer = workspace.view.tree_revision or 0 if to_revision is None else to_revision
    page = await workspace.revisions.diff(from_revision, newer, cursor=str(offset))
    changed = text.fit_items([one.model_dump() for one in page.data])
    has_more = page.next_cursor or len(changed) < len(page.data)
    return {
        "changed": changed,
        "to_revision": newer,
        "next_offset": offset + len(changed) if has_more else None,
    }


@tool(
    "workspace_restore",
    "changes",
    modes=_MODES,
    permission="files",
    required={"revision": integer("The revision to go back to.", 0, 1 << 30)},
)
async def workspace_restore(call: Call, *, revision: int) -> Fields:
    """Bring a file-first workspace's files back to an earlier revision. That makes a new revision, so it can
    be undone too.
    """
    return {"tree_revision": (await (await call.look_up()).revisions.restore(revision)).number}
