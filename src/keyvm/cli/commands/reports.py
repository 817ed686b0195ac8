"""`keyvm usage` and `keyvm audit`."""

import contextlib
import itertools
import sys
from datetime import datetime
from typing import TYPE_CHECKING, Annotated

import typer

from keyvm.cli.output import Json, print_json, print_list, print_table, when
from keyvm.cli.session import InProject, as_person, choose_project, organization_path

if TYPE_CHECKING:
    import httpx

    from keyvm.models.usage import UsageSummary

_DAY = ["%Y-%m-%d"]
_HEADINGS = ("CPU H", "HELD GIB-H", "RESIDENT GIB-H", "STORAGE GIB-H", "EGRESS GIB")


def _copy_to_stdout(response: "httpx.Response") -> None:
    with contextlib.closing(response):
        sys.stdout.buffer.writelines(response.iter_bytes())


def _print_plan(summary: "UsageSummary") -> None:
    print(
        f"\nPlan: {summary.plan_key}" + (f" ({summary.exhausted_reason})" if summary.exhausted_reason else "")
    )
    for one in summary.allowances:
        print(f"  {one.meter}: {one.used:.3f} of {one.included:g} this month")
    if (cap := summary.spend_cap).spend_cap_minor is not None:
        spent = f"${cap.charges_minor / 100:.2f} of ${cap.spend_cap_minor / 100:.2f}"
        print(f"  overage is {cap.overage_state}: {spent}")


def usage(
    by: Annotated[str, typer.Option(help="workspace, project, day or label:NAME.")] = "workspace",
    first_day: Annotated[
        datetime | None, typer.Option("--from", formats=_DAY, help="The first day, in UTC. Default: the 1st.")
    ] = None,
    last_day: Annotated[
        datetime | None, typer.Option("--to", formats=_DAY, help="The last day to include.")
    ] = None,
    project: Annotated[str | None, typer.Option(help="Show only this project, not its organization.")] = None,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV.")] = False,
    as_json: Json = False,
) -> None:
    """Show the CPU, memory, storage and egress that were used."""
    from keyvm.models.usage import METERS, UsageReport, UsageSummary

    if as_csv and as_json:
        raise typer.BadParameter("Give --csv or --json, not both.")
    grouping, _, label = by.partition(":")
    query = {
        "group_by": grouping.lower(),
        "label": label or None,
        "from": first_day and first_day.date(),
        "to": last_day and last_day.date(),
    }
    with as_person(as_json) as client:
        chosen = choose_project(client, project)
        path = f"/v1/organizations/{chosen.organization_id}/usage"
        query["project_id"] = project and chosen.id
        if as_csv:
            return _copy_to_stdout(client.request("GET", path, format="csv", **query))
        report = client.call(UsageReport, "GET", path, **query)
        summary = client.call(UsageSummary, "GET", f"{path}/summary")
    if as_json:
        return print_json(report.model_dump(mode="json") | {"summary": summary.model_dump(mode="json")})
    named = [*((row.name or "(none)", row) for row in report.data), ("Total", report.total)]
    rows = ((name, *(f"{getattr(row, meter):.4f}" for meter in METERS)) for name, row in named)
    print_table(((label or grouping).upper(), *_HEADINGS), rows)
    return _print_plan(summary)


def audit(
    action: Annotated[
        str | None, typer.Option(help="Only actions with this prefix, such as create_.")
    ] = None,
    since: Annotated[datetime | None, typer.Option(help="In local time.")] = None,
    limit: Annotated[int | None, typer.Option(min=1, help="How many to show. By default, 50.")] = None,
    export: Annotated[
        str | None, typer.Option(metavar="csv|ndjson", help="Print every matching event.")
    ] = None,
    project: InProject = None,
    as_json: Json = False,
) -> None:
    """Show who changed what in a project's organization, the newest first."""
    from keyvm.models.teams import AuditEvent

    if export and (limit or as_json):
        raise typer.BadParameter("--export goes without --limit and --json.")
    query = {"action": action, "from": since and since.astimezone().isoformat()}
    with as_person(as_json) as client:
        path = f"{organization_path(client, project)}/audit-events"
        if export:
            return _copy_to_stdout(client.request("GET", f"{path}/export", format=export.lower(), **query))
        events = list(itertools.islice(client.every(AuditEvent, path, **query), limit or 50))
    rows = (
        (
            when(one.created_at),
            one.actor_name,
            one.action,
            one.target_name or one.target_id or "-",
            one.outcome,
        )
        for one in events
    )
    return print_list(events, as_json, ("TIME", "WHO", "ACTION", "TARGET", "OUTCOME"), rows)
