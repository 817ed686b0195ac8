"""`keyvm ws` commands about the revisions of a file-first workspace."""

from typing import Annotated

import typer

from keyvm.cli.options import Key
from keyvm.cli.output import Json, connect, print_list, print_models, print_result, printable, when

Number = Annotated[int, typer.Argument(min=0, help="A revision. 0 is the empty tree.")]


def revisions(
    key: Key, limit: Annotated[int, typer.Option(min=1, help="How many to list.")] = 50, as_json: Json = False
) -> None:
    """List a file-first workspace's revisions, newest first."""
    with connect(as_json) as client:
        history = client.get(key).revisions
        page = history.list(limit=min(limit, 200))
        found = page.data
        while page.next_cursor and len(found) < limit:
            found += (page := history.list(limit=min(limit - len(found), 200), cursor=page.next_cursor)).data
    print_list(
        found,
        as_json,
        ("REVISION", "MADE", "BY"),
        ((one.number, when(one.created_at), one.cause) for one in found),
    )


def diff(
    key: Key,
    old: Number,
    new: Annotated[int | None, typer.Argument(min=0, help="Default: the newest.")] = None,
    as_json: Json = False,
) -> None:
    """List the paths that differ between two revisions."""
    with connect(as_json) as client:
        workspace = client.get(key)
        newer = workspace.view.tree_revision or 0 if new is None else new
        pages = [workspace.revisions.diff(old, newer, limit=10_000)]
        while cursor := pages[-1].next_cursor:
            pages.append(workspace.revisions.diff(old, newer, limit=10_000, cursor=cursor))
    found = [change for page in pages for change in page.data]
    if as_json:
        return print_models(found)
    return print("\n".join(f"{one.change:<8}  {printable(one.path)}" for one in found) or "Nothing differs.")


def restore(key: Key, revision: Number, as_json: Json = False) -> None:
    """Bring a file-first workspace's files back to a revision, as a new one."""
    with connect(as_json) as client:
        made = client.get(key).revisions.restore(revision)
    print_result(made, as_json, f"Revision {made.number} of {key} has the files of revision {revision}")
