"""The signed-in client of the commands that act as a person, and the choice of their project."""

import contextlib
import os
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Annotated, TypeVar

import typer

from keyvm.cli.output import errors_reported
from keyvm.common.errors import KeyvmError

if TYPE_CHECKING:
    from keyvm.client.people import PersonClient
    from keyvm.models.teams import Organization, Project

T = TypeVar("T")
InProject = Annotated[
    str | None,
    typer.Option("--project", help="The project's name or id. Default: from `keyvm projects use`."),
]


@contextlib.contextmanager
def as_person(as_json: bool = False) -> Iterator["PersonClient"]:
    from keyvm.client.people import PersonClient

    with errors_reported(as_json), contextlib.closing(PersonClient(os.environ)) as client:
        yield client


def the_one(found: Iterable[T], thing: str, listing: str) -> T:
    matches = list(found)
    if len(matches) == 1:
        return matches[0]
    if matches:
        raise KeyvmError(
            "conflict", f"More than one {thing} fits.", hint=f"Give its id, from `keyvm {listing}`."
        )
    raise KeyvmError("not_found", f"There is no such {thing}.", hint=f"See `keyvm {listing}`.")


def all_projects(client: "PersonClient") -> list[tuple["Organization", "Project"]]:
    from keyvm.models.teams import Organization, Project

    return [
        (organization, project)
        for organization in client.every(Organization, "/v1/organizations")
        for project in client.every(Project, f"/v1/organizations/{organization.id}/projects")
    ]


def choose_project(client: "PersonClient", named: str | None) -> "Project":
    projects = [project for _, project in all_projects(client)]
    if named:
        fitting = (one for one in projects if named.strip().casefold() in (one.id, one.name.casefold()))
        return the_one(fitting, "project", "projects ls")
    in_use = [one for one in projects if client.sign_in and one.id == client.sign_in.project_id]
    if not in_use and len({one.organization_id for one in projects}) > 1:
        hint = "Choose one with `keyvm projects use`, or --project."
        raise KeyvmError("conflict", "You have projects in several organizations.", hint=hint)
    return the_one(in_use or projects[:1], "project", "projects ls")


def organization_path(client: "PersonClient", project: str | None) -> str:
    return f"/v1/organizations/{choose_project(client, project).organization_id}"
