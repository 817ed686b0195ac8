"""The ids of the commands that a workspace has been given, so that no other machine runs one again."""

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import insert

from keyvm.server.cluster.database.tables import commands
from keyvm.server.cluster.parts import OwnedWorkspace, Parts
from keyvm.workspaces.machine import sessions


async def note(parts: Parts, owned: OwnedWorkspace, session_id: str) -> None:
    fence = parts.store.fence(workspace_id := owned.workspace.id)

    def write(connection: sa.Connection) -> None:
        fence(connection)
        row = {"workspace_id": workspace_id, "session_id": session_id}
        connection.execute(insert(commands).on_conflict_do_nothing(), row)

    await parts.store.transact(write)


async def recall(parts: Parts, owned: OwnedWorkspace) -> None:
    workspace = owned.workspace
    newest = commands.select().filter_by(workspace_id=workspace.id).order_by(commands.c.created_at.desc())
    for row in reversed(await parts.store.rows(newest.limit(sessions.REMEMBERED_COMMANDS))):
        workspace.sessions.note(row["session_id"], is_lost=bool(row["is_lost"] or owned.placement.lost_at))
        if row["is_lost"]:
            owned.lost_commands.add(row["session_id"])


async def settle(parts: Parts, owned: OwnedWorkspace) -> None:
    """Store which of the workspace's commands its newly started machine does not have."""
    workspace = owned.workspace
    if owned.placement.lost_at:
        await workspace.sessions.revive_known_to(workspace.agent)
    lost = workspace.sessions.ids(lost=True)
    if changed := (lost - owned.lost_commands) | (owned.lost_commands & workspace.sessions.ids(lost=False)):
        its = commands.update().filter_by(workspace_id=workspace.id).where(commands.c.session_id.in_(changed))
        await parts.store.rows(its.values(is_lost=commands.c.session_id.in_(lost)))
    owned.lost_commands = lost
