"""Tools for saved logins and agent accounts. No argument or result has a value of either."""

from typing import Any, get_args

from keyvm.client import AsyncWorkspace
from keyvm.client.operations import seconds_left
from keyvm.mcp import text
from keyvm.mcp.call import Call, in_workspace
from keyvm.mcp.schema import array, boolean, choice, integer, record, string
from keyvm.mcp.tool import Fields, tool
from keyvm.mcp.tools.approvals import TELL_THE_USER, WAIT
from keyvm.models.logins import LoginField

_SITE = string("Its origin, such as https://example.com.", longest=2048)
_SHOWN = {"id", "site", "related_origins", "username", "has_password", "has_totp", "passkey_count", "scope"}
_NOTES = {
    None: "Look at the page to see whether the site accepted it.",
    "waiting": f"Nothing was filled in. {TELL_THE_USER} Then call this again.",
    "denied": "The person said no. Do not sign in another way.",
    "create_account": "The person wants a new account. On the sign-up page, call this with create_account.",
}


@tool(
    "site_logins_list",
    "reads",
    modes=(),
    feature="logins",
    optional={"site": _SITE, "offset": integer("next_offset of the page before.", 0, default=0)},
)
async def site_logins_list(call: Call, *, offset: int, site: str | None = None) -> Fields:
    """List the saved logins that this project may use: their sites and usernames, never their passwords."""
    found = (await call.client.logins.list(site))[offset:]
    shown = text.fit_items([one.model_dump(mode="json", include=_SHOWN) for one in found])
    return {"data": shown, "next_offset": offset + len(shown) if len(shown) < len(found) else None}


@tool(
    "site_login_add",
    "changes",
    modes=(),
    feature="logins",
    required={"site": _SITE},
    optional={"username": string("A username to suggest on the page.", longest=256)},
)
async def site_login_add(call: Call, *, site: str, username: str | None = None) -> Fields:
    """Get a link to a page where the user saves a login. Never ask for a password in the conversation."""
    link = await call.client.logins.entry_link(site, username=username)
    note = "Give the user this link, which works once. site_logins_list shows the login once it is saved."
    return {"state": "waiting", **link.model_dump(mode="json"), "note": note}


@tool(
    "credential_fill",
    "changes",
    open_world=True,
    permission="browser",
    feature="logins",
    required={"site": _SITE},
    optional={
        "fields": array(
            "In the order in which the site asks. Default: username, password.",
            choice("One value.", *get_args(LoginField)),
            1,
            3,
        ),
        "url": string(
            "The sign-in page, for the headless browser. Without it, the page that the desktop shows.",
            8,
            8192,
        ),
        "account": string(
            "The username, if the site has several logins, or that of a new account.", longest=256
        ),
        "selectors": record(
            {}, {name: string("A CSS selector.", longest=1024) for name in get_args(LoginField)}
        )
        | {"description": "Where each goes, if it is not found by itself. For passkey, the button to press."},
        "submit": boolean("False leaves the desktop's form unsent, for you to finish.", True),
        "create_account": boolean("On a sign-up page: generate a password or passkey, and save the login."),
        "timeout_ms": integer("How long the page may take.", 1000, 120_000, default=30_000),
        **WAIT,
    },
)
@in_workspace
async def credential_fill(
    workspace: AsyncWorkspace, *, site: str, wait_ms: int, timeout_ms: int, **options: Any
) -> Fields:
    """Sign in to a site with a saved login, without seeing it. It fills in a username, password or one-time
    code, or uses a passkey, only on the login's own origin and after any approval that the policy wants. If
    no login is saved, a person is asked for one. The browser that it used then has the session.
    """
    seconds = min(timeout_ms / 1000, seconds_left() * 0.9)
    outcome = await workspace.browser.fill(site, wait=wait_ms / 1000, timeout=seconds, **options)
    return outcome.model_dump(exclude_none=True) | {"note": _NOTES[outcome.reason]}


@tool("agent_accounts_list", "reads", modes=(), feature="agent_accounts")
async def agent_accounts_list(call: Call) -> Fields:
    """List the organization's agent accounts. Commands get the variables of the active ones. Only a person
    can switch them, in the console.
    """
    found = sorted(await call.client.agent_accounts(), key=lambda one: not one.active)
    shown = [one.model_dump(include={"provider", "label", "active", "variable_names"}) for one in found]
    return {"accounts": text.fit_items(shown), "total": len(found)}
