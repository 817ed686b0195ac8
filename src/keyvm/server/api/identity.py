"""Finding out from a request's headers who is calling."""

from typing import NamedTuple

from starlette.datastructures import Headers
from starlette.types import Scope

from keyvm.common.errors import KeyvmError
from keyvm.features.accounts import connectors, sessions, tokens
from keyvm.features.accounts.credentials import unauthenticated
from keyvm.features.accounts.keys import Caller
from keyvm.features.accounts.sessions import Session
from keyvm.server.api.account import work_in
from keyvm.server.api.context import Services

MCP_PATH = "/mcp"
MCP_SCOPE = "workspaces"
SUBPROTOCOL = "keyvm"


class Identity(NamedTuple):
    # This is the id of the key or the session that the request's streams end with.
    id: str
    credential: Caller | tokens.Grant | None
    session: Session | None = None


def _presented(scope: Scope, headers: Headers) -> tuple[str, str | None]:
    """Return the credential and the project. A page's WebSocket sends them as subprotocols."""
    offered = scope.get("subprotocols", ())
    if len(offered) == 3 and offered[0] == SUBPROTOCOL:
        return offered[1], offered[2]
    scheme, _, credential = headers.get("authorization", "").partition(" ")
    if scheme.lower() != "bearer":
        raise unauthenticated()
    return credential, headers.get("x-keyvm-project")


def identify(services: Services, scope: Scope, headers: Headers) -> Identity:
    accounts = services.accounts
    secret, project_id = _presented(scope, headers)
    if scope["path"] == MCP_PATH:
        issuer = accounts.connectors if secret.startswith(connectors.ACCESS_PREFIX) else accounts.keys
        return Identity((caller := issuer.authenticate(secret)).key.key_id, caller)
    if secret.startswith(tokens.PREFIX):
        grant = accounts.tokens.verify(secret)
        return Identity(accounts.keys.caller(grant.key_id).key.key_id, grant)
    if secret.startswith(sessions.PREFIX):
        session = accounts.sessions.authenticate(secret)
        return Identity(session.id, work_in(services, session, project_id) if project_id else None, session)
    caller = accounts.keys.authenticate(secret)
    if project_id not in (None, caller.project_id):
        raise KeyvmError(
            "forbidden", "This key belongs to another project.", hint="Leave X-Keyvm-Project out."
        )
    return Identity(caller.key.key_id, caller)
