"""Working out what a recipe asks for, and refusing what its caller may not have."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from keyvm.features.builds import plan, validation
from keyvm.features.builds.dockerfiles.stages import plan_stage
from keyvm.models.dockerfiles import Dockerfile
from keyvm.models.egress import EgressPolicy
from keyvm.models.recipes import Recipe, parse
from keyvm.resources.templates import languages
from keyvm.resources.templates.catalog import FROM_IMAGE, Catalog, Version
from keyvm.workspaces.requests.clearance import Clearance


@dataclass(frozen=True)
class Asked:
    recipe: Recipe
    settings: dict[str, Any]
    steps: list[str]
    # These go into the build's record, beside the recipe.
    facts: dict[str, Any]
    base: Version


def read_recipe(
    catalog: Catalog, clearance: Clearance, document: object, require_images: Callable[[], None]
) -> Asked:
    """`require_images` refuses a caller who may not use images."""
    recipe = parse(Recipe, document)
    validation.check_places(recipe)
    network = recipe.build.network
    # The mode auto takes whatever the ceilings leave.
    clearance.require_network(
        EgressPolicy(mode="allowlist" if network.mode == "auto" else network.mode, allow=network.allow)
    )
    dockerfile = Dockerfile(recipe.dockerfile) if recipe.dockerfile else None
    if dockerfile:
        bases = validation.bases_of(catalog, clearance, dockerfile)
        base = bases.get(dockerfile.target.root, FROM_IMAGE)
        uses_images = any(stage.root not in bases for stage in dockerfile.needed)
        stages = [plan_stage(dockerfile, stage, {"cwd": "/", "env": {}}, "0") for stage in dockerfile.needed]
        steps = [step.name for stage in stages for step in stage.steps]
    else:
        uses_images = bool(recipe.image)
        base = validation.base_of(catalog, clearance.project.organization_id, recipe.base)
        bases = {recipe.base: base} if recipe.base else {}
        steps = [step.name for step in plan.steps_of(recipe, base, {})]
    if uses_images:
        require_images()
        clearance.require_may_pull()
    offers = languages.choose(recipe.build.languages, base.languages is not None)
    facts = {
        "bases": {name: str(version) for name, version in bases.items()},
        "languages": None
        if base.languages is None
        else sorted({*base.languages, *(one.key for one in offers)}),
        "egress_ceiling": clearance.egress_ceiling,
        "is_operators": clearance.has_host_folders
        and all(one.is_operators_choice(name) for name, one in bases.items()),
    }
    return Asked(recipe, validation.settings_of(recipe, base, dockerfile), steps, facts, base)
