"""Tools that read and build templates."""

import dataclasses
import os
from pathlib import Path

from keyvm.client import KeyvmError
from keyvm.mcp import text
from keyvm.mcp.call import Call
from keyvm.mcp.results import as_json, present
from keyvm.mcp.schema import boolean, integer, invalid_arguments, string
from keyvm.mcp.tool import Fields, tool
from keyvm.models import recipes
from keyvm.models.recipes import LOCAL_IMAGES
from keyvm.models.templates import Build

_SLUG = "The template's name, in lower case."
_LOG_BYTES = 2000
_EXAMPLE = {
    "base": "minimal",
    "build": {
        "languages": ["node"],
        "packages": {"apt": ["jq"], "pip": [], "npm": []},
        "files": [{"from": "app", "to": "/home/user/app", "owner": "user"}],
        "steps": [{"name": "deps", "run": "npm ci", "user": "user", "cwd": "/home/user/app"}],
    },
    "settings": {
        "env": {},
        "inputs": {"NAME": {"default": "x"}},
        "start": [{"name": "seed", "when": "create", "run": "node app/seed.js"}],
        "services": {"web": {"run": "node app/server.js", "ready": {"port": 3000}}},
    },
    "immutable": ["/opt/tools"],
}


def _describe(build: Build) -> Fields:
    shown = {"id", "template_slug", "state", "target_version", "auto_publish", "immutable_paths", "steps"}
    return build.model_dump(include=shown) | present(failure=build.failure and build.failure.model_dump())


@tool(
    "template_get",
    "reads",
    modes=(),
    optional={
        "template": string(f"{_SLUG} Without it, all are listed.", longest=128),
        "version": integer("Also get this version's recipe.", 1, 1 << 30),
    },
)
async def template_get(call: Call, *, template: str | None = None, version: int | None = None) -> Fields:
    """Get a template's versions with their settings and immutable paths, and its latest builds."""
    templates = call.client.templates
    if not template:
        if version:
            raise invalid_arguments(("/version", "needs template"))
        listed = [
            {
                "slug": one.slug,
                "name": one.name,
                "open_version": one.open_version and one.open_version.version,
            }
            for one in await templates.list()
        ]
        return {"templates": text.fit_items(listed)}
    builds = [_describe(one) for one in await templates.builds(template, limit=3)]
    try:
        found = await templates.get(template)
    except KeyvmError as error:
        if error.reason == "template_not_found" and builds and not version:
            return {"slug": template, "versions": [], "builds": builds}
        raise
    versions = [one.model_dump(mode="json") for one in found.versions if version in (None, one.version)]
    return present(
        **found.model_dump(include={"slug", "name", "owner"}),
        open_version=found.open_version and found.open_version.version,
        versions=text.fit_items(versions),
        recipe=version and (await templates.recipe(template, version)).recipe,
        builds=None if version else builds,
    )


@tool(
    "template_languages", "reads", modes=(), required={"base": string("SLUG or SLUG@VERSION.", longest=128)}
)
async def template_languages(call: Call, *, base: str) -> Fields:
    """List the languages and versions that a recipe on this base can name in build.languages."""
    return (await call.client.templates.languages(base)).model_dump()


def _confined(file: str) -> Path:
    if "\0" in file or not Path(os.path.realpath(file)).is_relative_to(Path.cwd()):
        raise invalid_arguments(("/file", f"must be inside the server's working directory, {Path.cwd()}"))
    return Path(file)


def _names_local_files(build: recipes.Building) -> bool:
    has_local_requirements = any(not path.startswith("/") for path in build.packages.pip.requirements)
    return has_local_requirements or any(one.source is not None for one in build.files)


def _require_no_local_image(recipe: Fields | Path) -> None:
    from keyvm.client.dockerfiles import is_dockerfile
    from keyvm.client.recipe_files import RecipeFile

    # The daemon itself refuses an agent such an image in a Dockerfile.
    if isinstance(recipe, Path) and is_dockerfile(recipe):
        return
    document = RecipeFile(recipe).document if isinstance(recipe, Path) else recipe
    images = (str(value) for name, value in document.items() if str(name).strip().lower() == "image")
    if any(image.strip().startswith(LOCAL_IMAGES) for image in images):
        raise invalid_arguments(("/recipe/image", "must be in a registry, not a file of the host"))


@tool(
    "template_build",
    "changes",
    modes=(),
    permission="exec",
    open_world=True,
    required={"template": string(_SLUG, longest=63)},
    optional={
        "recipe": {"type": "object", "description": f"Only base is needed. For example: {as_json(_EXAMPLE)}"},
        "file": string("In place of recipe: a YAML file or a Dockerfile in the server's working directory."),
        "publish": boolean("Make it the version that workspace_open uses."),
        "wait": boolean("Return when it is built. Otherwise template_get shows how far it is."),
    },
)
async def template_build(
    call: Call,
    *,
    template: str,
    publish: bool,
    wait: bool,
    recipe: Fields | None = None,
    file: str | None = None,
) -> Fields:
    """Build the next version of a template, so that new workspaces start with their tools, files and services
    in place. `from` paths are local, and must stay inside the server's working directory. Steps that have not
    changed are cached.
    """
    if call.config.pinned_key:
        raise KeyvmError(
            "workspace_pinned", "This server cannot start other machines.", hint="Ask the user to build it."
        )
    if (recipe is None) == (file is None):
        raise invalid_arguments(("/recipe", "or file must be given, and not both"))
    given = _confined(file) if file else recipe or {}
    _require_no_local_image(given)
    if call.config.is_hosted and _names_local_files(recipes.parse(recipes.Recipe, given).build):
        raise invalid_arguments(
            (
                "/recipe/build/files",
                "cannot have `from`: this server has no files of yours. Write them in a step",
            )
        )
    build = await call.client.templates.build(template, given, publish=publish, within=Path.cwd())
    if not wait:
        return {"build": _describe(build)}
    tail = bytearray()

    def keep_end(data: bytes) -> None:
        tail.extend(data)
        del tail[:-_LOG_BYTES]

    try:
        build = await call.client.templates.wait(build.id, keep_end)
    except KeyvmError as error:
        if error.code == "timeout":
            error.details |= {
                "hint": "Call template_get to see how far it is.",
                "log_tail": text.decode(bytes(tail)),
            }
        raise
    finally:
        call.waited.waits.clear()
    return {"build": _describe(build), "log_tail": text.decode(bytes(tail))}


_HOSTED_EXAMPLE = _EXAMPLE | {
    "build": {"languages": ["node"], "steps": [{"name": "app", "run": "git clone URL /opt/app"}]}
}
hosted_build = dataclasses.replace(
    template_build,
    description="Build the next version of a template, so that new workspaces start with their tools and "
    "services in place. Steps that have not changed are cached.",
    required=template_build.required
    | {
        "recipe": {
            "type": "object",
            "description": f"Only base is needed. For example: {as_json(_HOSTED_EXAMPLE)}",
        }
    },
    optional={name: template_build.optional[name] for name in ("publish", "wait")},
)
