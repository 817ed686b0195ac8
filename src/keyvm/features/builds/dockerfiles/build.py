"""Building the stages that a Dockerfile's target needs, one after another."""

import asyncio
import contextlib
import posixpath
import tempfile
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from keyvm.common.errors import KeyvmError
from keyvm.features.builds.builder import Builder, Ground
from keyvm.features.builds.dockerfiles import copies
from keyvm.features.builds.dockerfiles.stages import Copy, StagePlan, plan_stage
from keyvm.features.builds.plan import Step
from keyvm.models.dockerfiles import Dockerfile, Stage
from keyvm.models.files import FileInfo
from keyvm.models.recipes import Recipe
from keyvm.protocol import methods
from keyvm.resources.templates.catalog import Version
from keyvm.runtimes.connection import AgentConnection
from keyvm.runtimes.contract import Runtime
from keyvm.runtimes.images.bases import Base
from keyvm.workspaces.calls import layers


@dataclass
class _Built:
    ground: Ground
    plan: StagePlan
    layers: list[str]


async def _is_folder(agent: AgentConnection, path: str) -> bool:
    with contextlib.suppress(KeyvmError):
        answer = await agent.call(methods.FILES_STAT({"path": path, "revision": False}))
        return FileInfo.model_validate(answer.fields).type == "directory"
    return False


async def _put(wanted: Copy, selection: copies.Selection, agent: AgentConnection) -> None:
    folder = wanted.target
    name = None
    if selection.lone_file and not folder.endswith("/") and not await _is_folder(agent, folder):
        folder, name = posixpath.split(folder)
    fields: methods.ApplyLayer = {
        "root": folder,
        "owner": wanted.owner or "0",
        "keeps_owners": not wanted.owner,
    }
    await layers.apply(agent, selection.chunks(name), fields)


class _Build:
    def __init__(self, builder: Builder, dockerfile: Dockerfile, context: copies.Tree, scratch: Path) -> None:
        self._builder = builder
        self._dockerfile = dockerfile
        self._context = context
        self._scratch = scratch
        self._built: dict[Stage, _Built] = {}

    async def _step_of(self, wanted: Copy) -> Step:
        tree = self._context
        if wanted.stage:
            source = self._built[wanted.stage]
            patterns = [posixpath.join("/", pattern) for pattern in wanted.patterns]
            try:
                archive = await self._builder.files_of(source.ground, source.layers, patterns)
            except KeyvmError as error:
                error.message = f"{wanted.name}: {error.message}"
                raise
            tree = await asyncio.to_thread(copies.read_tree, archive)
        selection = await asyncio.to_thread(copies.select, wanted, tree, self._scratch)
        content = repr((await asyncio.to_thread(selection.digest), wanted.target, wanted.owner))
        return Step(wanted.name, content=content, put=partial(_put, wanted, selection))

    async def stage(self, stage: Stage, ground: Ground) -> _Built:
        defaults = ground.base.defaults | {"env": ground.base.defaults["env"] | ground.version.settings.env}
        # A recipe's steps run as root too, whoever the template's commands run as.
        plan = plan_stage(self._dockerfile, stage, defaults, defaults["user"] if ground.image else "0")
        steps = [await self._step_of(step) if isinstance(step, Copy) else step for step in plan.steps]
        self._built[stage] = _Built(ground, plan, await self._builder.run_steps(ground, steps))
        return self._built[stage]


async def from_dockerfile(
    builder: Builder, runtime: Runtime, recipe: Recipe, bases: dict[str, Version]
) -> Base:
    """`bases` has the template for each name in a FROM that means one. Any other name is an image's."""
    assert recipe.dockerfile
    dockerfile = Dockerfile(recipe.dockerfile)
    context: copies.Tree = {}
    if upload := recipe.dockerfile.context:
        context = await asyncio.to_thread(
            copies.read_tree, await builder.blobs.fetch(upload.removeprefix("sha256:"))
        )
    builder.staging.mkdir(exist_ok=True)
    scratch = tempfile.TemporaryDirectory(dir=builder.staging)
    try:
        build = _Build(builder, dockerfile, context, Path(scratch.name))
        for stage in dockerfile.needed:
            built = await build.stage(
                stage, await builder.ground(runtime, recipe, bases.get(stage.root), stage.root)
            )
    finally:
        await asyncio.to_thread(scratch.cleanup)
    plan = built.plan
    commands = {"cwd": plan.cwd, "env": plan.env} | ({"user": plan.user} if plan.user else {})
    return await builder.stack(runtime, built.ground.base, built.layers, defaults=commands)
