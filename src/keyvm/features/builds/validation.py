"""Checks of a recipe beyond its schema, and the settings that a version inherits."""

import shlex
from pathlib import PurePosixPath
from typing import Any

from keyvm.common.errors import KeyvmError
from keyvm.features.builds.dockerfiles.stages import service_of
from keyvm.features.builds.uploads import Uploads
from keyvm.models.dockerfiles import Dockerfile, refuse_line
from keyvm.models.recipes import LOCAL_IMAGES, OWN_FOLDERS, SCHEMA, Recipe, Settings, refuse
from keyvm.resources.templates import builtin
from keyvm.resources.templates.catalog import FROM_IMAGE, Catalog, Version
from keyvm.workspaces.config.attachments import overlap
from keyvm.workspaces.requests.clearance import Clearance

# The guest's agent must write to these folders, or no command could start.
_NEVER_IMMUTABLE = ("/etc", "/home", "/home/user", "/usr", "/usr/local", "/var")


def require_own_slug(slug: str) -> None:
    if slug in (*builtin.RECIPES, *builtin.ALIASES, builtin.IMAGE_SLUG):
        raise refuse(
            "template_slug", "reserved_slug", f"{slug} is one of keyvm's own", "Choose another name."
        )


def base_of(catalog: Catalog, organization_id: str, name: str | None, field: str = "recipe.base") -> Version:
    try:
        return catalog.resolve(organization_id, name, or_unpublished=True) if name else FROM_IMAGE
    except KeyvmError as error:
        hint = f"{error.hint} An OCI image goes in `image`."
        raise refuse(
            field, error.reason or "", error.message.rstrip("."), hint, template=error.details.get("template")
        ) from None


def bases_of(catalog: Catalog, clearance: Clearance, dockerfile: Dockerfile) -> dict[str, Version]:
    """Return the template for each name in a FROM that means one. Any other name is an image's."""
    organization_id = clearance.project.organization_id
    bases = {}
    for stage in dockerfile.needed:
        start = stage.lineage[0].start
        if catalog.versions(organization_id, stage.root.lower().partition("@")[0]):
            try:
                bases[stage.root] = catalog.resolve(organization_id, stage.root, or_unpublished=True)
            except KeyvmError as error:
                raise refuse_line(start, error.message.rstrip("."), str(error.hint)) from None
        elif clearance.agent_secrets is not None and stage.root.startswith(LOCAL_IMAGES):
            raise refuse_line(start, "an agent's image must be in a registry, not a file of the host")
    return bases


def settings_of(recipe: Recipe, base: Version, dockerfile: Dockerfile | None) -> dict[str, Any]:
    settings = carried_forward(base, recipe.settings)
    # A Dockerfile's result has the base's variables among its own, where ENV may have changed them.
    settings["env"] = ({} if dockerfile else base.settings.env) | recipe.settings.env
    if dockerfile and (argv := service_of(dockerfile.target)):
        settings["services"] = {**settings.get("services", {}), "cmd": {"run": f"exec {shlex.join(argv)}"}}
    return settings


def check_places(recipe: Recipe) -> None:
    for index, entry in enumerate(recipe.build.files):
        if any(PurePosixPath(entry.to).is_relative_to(folder) for folder in OWN_FOLDERS):
            problem = f"{entry.to} is each workspace's own, and is not kept"
            raise refuse(
                f"recipe.build.files[{index}].to",
                "platform_owned_path",
                problem,
                "Use a path such as /opt/app.",
            )
    for index, path in enumerate(recipe.build.packages.pip.requirements):
        if not path.startswith("/"):
            fix = "Build it with `keyvm template build`, which uploads it, or write its path in the template."
            raise refuse(
                f"recipe.build.packages.pip.requirements[{index}]",
                "upload_required",
                "it is a local file",
                fix,
            )


async def check_uploads(recipe: Recipe, uploads: Uploads, organization_id: str) -> None:
    context = recipe.dockerfile and recipe.dockerfile.context
    if context and not await uploads.find(organization_id, context.removeprefix("sha256:"), "tar"):
        raise refuse(
            "recipe.dockerfile.context", "upload_missing", "there is no such tar", "Upload it first."
        )
    for index, entry in enumerate(recipe.build.files):
        field = f"recipe.build.files[{index}]"
        if entry.source is not None or not entry.upload:
            fix = "Give `from` to `keyvm template build`, which uploads it."
            raise refuse(field, "upload_required", "it has no upload", fix)
        entry.kind = entry.kind or "file"
        if not await uploads.find(organization_id, entry.upload.removeprefix("sha256:"), entry.kind):
            raise refuse(
                f"{field}.upload", "upload_missing", f"there is no such {entry.kind}", "Upload it first."
            )


def immutable_paths(wanted: list[str] | None, open_version: Version | None) -> list[str]:
    kept = open_version.immutable_paths if open_version else []
    for index, path in enumerate(wanted or ()):
        if path in _NEVER_IMMUTABLE or any(
            overlap(path, other) for other in (*OWN_FOLDERS, *(wanted or [])[:index])
        ):
            problem = f"{path} overlaps another, or a folder that a workspace must write to"
            raise refuse(
                f"recipe.immutable[{index}]", "invalid_path", problem, "Use a folder such as /opt/tools."
            )
    if open_version and wanted is not None and (removed := [path for path in kept if path not in wanted]):
        raise refuse(
            "recipe.immutable",
            "immutable_path_removed",
            f"{open_version} has {', '.join(removed)}, on which its workspaces rely",
            "Keep it in the list, or leave `immutable` out.",
            removed=removed,
            open_version=open_version.number,
        )
    return kept if wanted is None else wanted


def carried_forward(base: Version, given: Settings) -> dict[str, Any]:
    """Return the base's settings, with each part that is given in place of the base's."""
    return base.settings.model_dump(exclude_unset=True) | given.model_dump(exclude_unset=True)


def in_request_form(recipe: Recipe, base: Version) -> dict[str, Any]:
    """Return the recipe as it is stored. Its base is pinned, so that it means the same later."""
    return (
        {"schema": SCHEMA}
        | recipe.model_dump(exclude_unset=True)
        | ({"base": str(base)} if recipe.base else {})
    )
