"""Control-plane routes for templates and their versions."""

import os
from typing import Annotated, Any

from fastapi import APIRouter, Query

from keyvm.features.accounts.tokens import granted_tools
from keyvm.features.builds.validation import base_of
from keyvm.models import recipes
from keyvm.models.base import Page
from keyvm.models.computer import ComputerUseRequest
from keyvm.models.templates import Languages, Owner, Template, TestInstanceRequest, VersionRecipe
from keyvm.models.workspaces import LifecycleReply, OpenRequest
from keyvm.resources.templates import views
from keyvm.resources.templates.builtin import no_template
from keyvm.resources.templates.catalog import Version
from keyvm.server.api.context import Control, InProject, Limit
from keyvm.server.api.replies import ACCEPTED, Submit, page_of
from keyvm.workspaces.requests.open import Opener

router = APIRouter(prefix="/v1", tags=["templates"])


def _template(control: Control, slug: str, owner: Owner | None = None) -> Template:
    view = views.template_view(control.workspaces.catalog.require_versions(control.organization_id, slug))
    if owner not in (None, view.owner):
        raise no_template(slug, control.workspaces.catalog.slugs(control.organization_id))
    return view


def _own_versions(control: Control, slug: str) -> list[Version]:
    """Return the versions of a template that the caller may change."""
    versions = control.workspaces.catalog.require_versions(control.organization_id, slug)
    control.clearance.require_may_change(versions)
    return versions


def _version(control: Control, slug: str, number: int) -> Version:
    return control.workspaces.catalog.resolve(
        control.organization_id, f"{slug}@{number}", or_unpublished=True
    )


@router.get("/template-recipe.schema.json")
async def get_recipe_schema() -> dict[str, Any]:
    return recipes.json_schema()


@router.get("/templates", response_model=Page[Template])
async def list_templates(
    control: InProject, owner: Owner | None = None, limit: Limit = 50, cursor: str = ""
) -> object:
    """List the templates, in the order of their slugs."""
    slugs = sorted(
        slug for slug in control.workspaces.catalog.slugs(control.organization_id) if slug > cursor
    )
    found = [view for view in (_template(control, slug) for slug in slugs) if owner in (None, view.owner)]
    return page_of(found, limit, lambda view: view.slug)


@router.get("/templates/{slug}")
async def get_template(slug: str, control: InProject, owner: Owner | None = None) -> Template:
    return _template(control, slug, owner)


@router.put("/templates/{slug}/computer-use")
@router.put("/organizations/{organization_id}/templates/{slug}/computer-use", include_in_schema=False)
async def set_template_computer_use(
    slug: str, body: ComputerUseRequest, control: InProject, organization_id: str | None = None
) -> Template:
    """Switch computer use for each of the template's workspaces that has no setting of its own."""
    control.require_own_organization(organization_id)
    _own_versions(control, slug)
    await control.workspaces.desktop.switch_template(control.organization_id, slug, bool(body.enabled))
    return _template(control, slug)


@router.delete("/templates/{slug}", status_code=204)
async def delete_template(slug: str, control: InProject) -> None:
    """Delete the template. This is refused while a workspace that was made from it exists."""
    await control.workspaces.catalog.delete(_own_versions(control, slug))


@router.delete("/templates/{slug}/versions/{number}", status_code=204)
async def delete_version(slug: str, number: int, control: InProject) -> None:
    _own_versions(control, slug)
    await control.workspaces.catalog.delete([_version(control, slug, number)])


@router.get("/templates/{slug}/versions/{number}/recipe")
async def get_recipe(slug: str, number: int, control: InProject, owner: Owner | None = None) -> VersionRecipe:
    _template(control, slug, owner)
    return views.recipe_view(_version(control, slug, number))


@router.post("/templates/{slug}/versions/{number}/publish")
async def publish_version(slug: str, number: int, control: InProject) -> Template:
    _own_versions(control, slug)
    await control.workspaces.catalog.publish(_version(control, slug, number))
    return _template(control, slug)


@router.post("/templates/{slug}/versions/{number}/test-instances", responses=ACCEPTED)
async def open_test_instance(
    slug: str, number: int, body: TestInstanceRequest, control: InProject, submit: Submit
) -> LifecycleReply:
    """Open a session workspace on one version, whether or not it is published."""
    version = _version(control, slug, number)
    opener = Opener(control.clearance, "template_test")
    key = body.key or f"sf:test:{version.slug}:{os.urandom(6).hex()}"
    request = OpenRequest(
        key=key, template=str(version), caps=body.caps, inputs=body.inputs, lifetime="session"
    )
    granted_tools(control.caller, body)
    opens = control.workspaces.opens
    return await submit(lambda attempt: opens.open(opener, request, None, attempt), body)


@router.get("/template-languages")
@router.get("/organizations/{organization_id}/template-languages", include_in_schema=False)
async def list_languages(
    base: Annotated[str, Query(min_length=1)], control: InProject, organization_id: str | None = None
) -> Languages:
    control.require_own_organization(organization_id)
    return views.languages_view(base_of(control.workspaces.catalog, control.organization_id, base, "base"))
