"""Checks of a recipe beyond its schema, and the settings that a version inherits."""

from pathlib import PurePosixPath
from typing import Any

from keyvm.common.errors import KeyvmError
from keyvm.features.builds.uploads import Uploads
from keyvm.models.recipes import OWN_FOLDERS, SCHEMA, Recipe, Settings, refuse
from keyvm.resources.templates import builtin
from keyvm.resources.templates.catalog import FROM_IMAGE, Catalog, Version
from keyvm.workspaces.config.attachments import overlap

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
        raise refuse(field, error.reason or "", error.message.rstrip("."), hint) from None


async def check_files(recipe: Recipe, uploads: Uploads, organization_id: str) -> None:
    for index, entry in enumerate(recipe.build.files):
        field = f"recipe.build.files[{index}]"
        if entry.source is not None or not entry.upload:
            fix = "Give `from` to `keyvm template build`, which uploads it."
            raise refuse(field, "upload_required", "it has no upload", fix)
        if any(PurePosixPath(entry.to).is_relative_to(folder) for folder in OWN_FOLDERS):
            problem = f"{entry.to} is each workspace's own, and is not kept"
            raise refuse(f"{field}.to", "platform_owned_path", problem, "Use a path such as /opt/app.")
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
