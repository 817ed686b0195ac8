"""`keyvm approvals`."""

from typing import TYPE_CHECKING, Annotated

import typer

from keyvm.cli.output import Json, print_json, print_list, print_models, print_table, printable, when
from keyvm.cli.session import InProject, as_person, choose_project, the_one

if TYPE_CHECKING:
    from keyvm.client.people import PersonClient
    from keyvm.models.approvals import NeedsYouItem, Policy

app = typer.Typer(no_args_is_help=True, help="Answer what agents ask, and say what they may do unasked.")
Which = Annotated[
    str, typer.Argument(metavar="ID", help="An id from `keyvm approvals ls`, or the end of one.")
]
Note = Annotated[str | None, typer.Option(help="A message for the agent.")]
_SHORT = 8


def _usd(amount: float | None) -> str:
    return "-" if amount is None else f"${amount:,.2f}"


def _waiting(client: "PersonClient") -> list["NeedsYouItem"]:
    from keyvm.models.approvals import NeedsYouItem
    from keyvm.models.teams import Organization

    return [
        item
        for organization in client.every(Organization, "/v1/organizations")
        if organization.role != "billing"
        for item in client.every(NeedsYouItem, "/v1/needs-you", organization_id=organization.id)
    ]


def _answer(ending: str, decision: str, **more: str | None) -> None:
    from keyvm.models.approvals import Answered

    with as_person() as client:
        ending = ending.strip().lower()
        item = the_one(
            (one for one in _waiting(client) if ending and one.id.endswith(ending)), "request", "approvals ls"
        )
        if decision == "allow_once" and item.permission and item.permission.tool == "create_account":
            decision = "create_account"
        client.call(Answered, "POST", f"/v1/needs-you/{item.id}/answer", {"decision": decision, **more})
    print(printable(f"{'Denied' if decision == 'deny' else 'Allowed'}: {item.ask}"))


@app.command("ls")
def list_waiting(as_json: Json = False) -> None:
    """List the requests that wait for your answer, oldest first."""
    with as_person(as_json) as client:
        found = _waiting(client)
    if as_json:
        return print_models(found)
    if not found:
        return print("Nothing needs you")
    rows = (
        (
            one.id[-_SHORT:],
            one.permission.tool if one.permission else "login",
            one.ask,
            _usd(one.amount_usd),
            one.requested_by,
            one.workspace_key or "-",
            when(one.since),
        )
        for one in found
    )
    return print_table(("ID", "KIND", "ASKS", "AMOUNT", "KEY", "WORKSPACE", "SINCE"), rows)


@app.command()
def allow(
    which: Which,
    always: Annotated[
        bool, typer.Option("--always", help="Also allow exactly this request from now on, in its project.")
    ] = False,
    note: Note = None,
) -> None:
    """Allow a request. If it asks for an unsaved login, use `keyvm logins add` or `create-account`."""
    _answer(which, "allow_always" if always else "allow_once", text=note)


@app.command()
def deny(which: Which, note: Note = None) -> None:
    """Deny a request."""
    _answer(which, "deny", text=note)


@app.command()
def create_account(which: Which, note: Note = None) -> None:
    """Let an agent that lacks a login create an account. keyvm generates and saves the password."""
    _answer(which, "create_account", text=note)


def _show(policy: "Policy", project_id: str, project_name: str) -> None:
    print(printable(f"Mode of {project_name}: {policy.projects.get(project_id, policy.default)}"))
    print(f"Default mode: {policy.default}")
    budget = "none" if policy.spend_limit_usd is None else _usd(policy.spend_limit_usd)
    print(f"Monthly budget: {budget}; spent: {_usd(policy.spent_usd)}")
    if rules := [one for one in policy.rules if one.project_id in (None, project_id)]:
        rows = (
            (one.id[-_SHORT:], one.tool, one.description, "here" if one.project_id else "everywhere")
            for one in rules
        )
        print_table(("RULE", "KIND", "ALLOWS", "WHERE"), rows)


def _budget(text: str) -> float | None:
    try:
        return None if text.strip().lower() == "none" else float(text.strip().removeprefix("$"))
    except ValueError:
        raise typer.BadParameter("Write US dollars, such as 49.50, or none.", param_hint="--budget") from None


@app.command()
def policy(
    mode: Annotated[
        str | None, typer.Option(help="The project's mode: ask, routine, trusted, autonomous or default.")
    ] = None,
    default: Annotated[
        str | None, typer.Option(help="The mode of projects that have none of their own.")
    ] = None,
    budget: Annotated[
        str | None, typer.Option(metavar="USD", help="What autonomous agents may spend in a month, or none.")
    ] = None,
    forget: Annotated[
        str | None, typer.Option(metavar="RULE", help="Remove a rule that always allows.")
    ] = None,
    project: InProject = None,
    as_json: Json = False,
) -> None:
    """Show or change what agents may do without asking."""
    from keyvm.models.approvals import Policy

    change: dict[str, object] = {"default": default.lower()} if default else {}
    change |= {} if budget is None else {"spend_limit_usd": _budget(budget)}
    with as_person(as_json) as client:
        chosen = choose_project(client, project)
        where = {"organization_id": chosen.organization_id}
        change |= (
            {"projects": {chosen.id: None if mode.lower() == "default" else mode.lower()}} if mode else {}
        )
        found = client.call(Policy, "GET", "/v1/approval-policy", **where)
        if forget:
            rule = the_one(
                (one for one in found.rules if one.id.endswith(forget)), "rule", "approvals policy"
            )
            found = client.call(Policy, "DELETE", f"/v1/approval-rules/{rule.id}")
        if change:
            found = client.call(Policy, "PUT", "/v1/approval-policy", change | where)
    return print_json(found.model_dump(mode="json")) if as_json else _show(found, chosen.id, chosen.name)


@app.command("rule")
def add_rule(
    kind: Annotated[str, typer.Argument(help="Such as deploy, publish, egress or sign_in.")],
    text: Annotated[str, typer.Argument(help="A request's whole summary, or one host or site.")],
    prefix: Annotated[
        bool,
        typer.Option("--prefix", help="Allow every summary that begins with the text, which may be empty."),
    ] = False,
    everywhere: Annotated[
        bool, typer.Option("--everywhere", help="For every project of the organization.")
    ] = False,
    project: InProject = None,
) -> None:
    """Write a rule that always allows some requests."""
    from keyvm.models.approvals import Rule

    body = {"tool": kind.lower(), "pattern": text, "match": "prefix" if prefix else "exact"}
    with as_person() as client:
        chosen = choose_project(client, project)
        where = {"organization_id": chosen.organization_id} if everywhere else {"project_id": chosen.id}
        rule = client.call(Rule, "POST", "/v1/approval-rules", body | where)
    print(printable(f"Always allowed, for {rule.tool}: {rule.description}"))


@app.command()
def activity(
    limit: Annotated[int, typer.Option(min=1, max=200)] = 50, project: InProject = None, as_json: Json = False
) -> None:
    """List what agents did on their own, newest first."""
    from keyvm.models.approvals import Event
    from keyvm.models.base import Page

    with as_person(as_json) as client:
        project_id = choose_project(client, project).id
        found = client.call(
            Page[Event], "GET", "/v1/approval-policy/activity", project_id=project_id, limit=limit
        ).data
    rows = (
        (when(one.created_at), one.kind, one.summary, _usd(one.amount_usd), one.outcome, one.actor)
        for one in found
    )
    print_list(found, as_json, ("TIME", "KIND", "WHAT", "AMOUNT", "OUTCOME", "WHO"), rows)
