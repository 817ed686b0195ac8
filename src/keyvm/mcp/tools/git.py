"""Tools for git."""

from typing import Any

from keyvm.client import AsyncWorkspace
from keyvm.mcp import text
from keyvm.mcp.call import in_workspace
from keyvm.mcp.schema import choice, integer, string
from keyvm.mcp.tool import Fields, tool

_PATH = {"path": string("The repository's folder: absolute, or from /home/user.")}
_SHOWN = {"exit_code", "commit", "stdout", "stderr"}


@tool(
    "git_clone",
    "changes",
    open_world=True,
    permission="git",
    required={"url": string("An https:// or http:// address.", 9, 2048), **_PATH},
    optional={
        "branch": string("A branch or tag.", longest=255),
        "depth": integer("Fetch only this many commits.", 1, 2**31 - 1),
        "filter": choice(
            "Fetch old files, or old trees too, only when they are needed.", "blob:none", "tree:0"
        ),
        "parallelism": integer("Threads for indexing and checkout.", 1, 16),
    },
)
@in_workspace
async def git_clone(workspace: AsyncWorkspace, *, url: str, path: str, **options: Any) -> Fields:
    """Clone a repository into a new or empty folder. Check exit_code."""
    return (await workspace.git.clone(url, path, **options)).model_dump(include=_SHOWN, exclude_none=True)


@tool("git_status", "reads", permission="git", required=_PATH)
@in_workspace
async def git_status(workspace: AsyncWorkspace, *, path: str) -> Fields:
    """Get a repository's branch and its changed files, each with the two letters of `git status --short`."""
    status = (await workspace.git.status(path)).model_dump(exclude_none=True)
    entries = text.fit_items(status["entries"])
    return status | {
        "entries": entries,
        "truncated": status["truncated"] or len(entries) < len(status["entries"]),
    }


@tool(
    "git_commit",
    "changes",
    permission="git",
    required={**_PATH, "message": string("The commit message.", longest=65_536)},
)
@in_workspace
async def git_commit(workspace: AsyncWorkspace, *, path: str, message: str) -> Fields:
    """Stage every change in a repository, new files too, and commit it. Check exit_code."""
    return (await workspace.git.commit(path, message)).model_dump(include=_SHOWN, exclude_none=True)
