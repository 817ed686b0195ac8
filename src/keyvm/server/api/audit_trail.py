"""Every change that a person or a key asks for becomes an audit event, with no route having to say so."""

from starlette.types import Scope

from keyvm.features.accounts.audit import Audit, Trail

# Clients ask for these all the time, and they change nothing.
_ROUTINE = ("issue_tool_token", "decide", "check_recipe")


def address_of(scope: Scope) -> str:
    return str((scope.get("client") or ["unknown"])[0])


async def note_change(audit: Audit, trail: Trail, scope: Scope, status: int) -> None:
    """Store the request's event before its response begins."""
    # Rate-limited requests are left out, since a client that keeps retrying would fill the log.
    if not trail.organization_id or scope.get("method", "GET") == "GET" or status == 429:
        return
    if scope["route"].name in _ROUTINE and status < 400:
        return
    if not trail.target_name and (named := list(scope["path_params"].values())):
        trail.target_id = str(named[-1])[:100]
        if slug := scope["path_params"].get("slug"):
            trail.target_name = "@".join(map(str, [slug, *named[1:]]))[:100]
    outcome = "success" if status < 400 else "denied" if status in (401, 402, 403) else "failure"
    audit.add(trail.event(scope["route"].name, outcome, address_of(scope)))
    await audit.flush()
