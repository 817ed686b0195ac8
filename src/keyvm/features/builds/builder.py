"""Making a version's files: by running a recipe's steps, or by copying a workspace's disk."""

import asyncio
import contextlib
import hashlib
import posixpath
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from keyvm.common.errors import KeyvmError
from keyvm.features.builds import plan
from keyvm.features.builds.archives import as_archive
from keyvm.features.builds.job import Job
from keyvm.models.commands import ExecRequest, StreamName
from keyvm.models.egress import EgressPolicy
from keyvm.models.recipes import FileEntry, Recipe, Settings
from keyvm.protocol import methods
from keyvm.resources.egress import ceilings
from keyvm.resources.templates.catalog import FROM_IMAGE, Version
from keyvm.resources.templates.services import TAIL_BYTES, StepError, argv_of
from keyvm.resources.templates.sources import Sources
from keyvm.runtimes import abilities
from keyvm.runtimes.choice import Runtimes
from keyvm.runtimes.connection import AgentConnection
from keyvm.runtimes.contract import CannotRestoreError, Runtime, Shape
from keyvm.runtimes.images.bases import Base, Layers, read_base
from keyvm.runtimes.images.progress import kept_alive
from keyvm.store.blobs import Blobs
from keyvm.store.database import Store
from keyvm.store.records import StepRecord
from keyvm.workspaces.calls import layers
from keyvm.workspaces.calls.access import Access
from keyvm.workspaces.calls.commands import Commands
from keyvm.workspaces.checkpoints import Checkpoints
from keyvm.workspaces.config import attachments
from keyvm.workspaces.config.records import blank
from keyvm.workspaces.config.shapes import default_size
from keyvm.workspaces.controller import Turn, WorkspaceController
from keyvm.workspaces.machine.egress import Egress
from keyvm.workspaces.operations.index import OperationIndex
from keyvm.workspaces.registry import Registry
from keyvm.workspaces.scratch.machines import Scratch, record_like

_NOT_KEPT = ("/tmp",)


def _not_kept(recipe: Recipe) -> tuple[str, ...]:
    """A Dockerfile's steps often hand each other files through /tmp, which a cached step must do too."""
    return () if recipe.dockerfile else _NOT_KEPT


def _chain(key: str, *more: object) -> str:
    return hashlib.sha256(repr((key, *more)).encode()).hexdigest()


@dataclass(frozen=True)
class Ground:
    """This is what steps start from: a template's version or else an image, and its files."""

    recipe: Recipe
    version: Version
    image: str | None
    base: Base


@dataclass
class Builder:
    store: Store
    blobs: Blobs
    sources: Sources
    runtimes: Runtimes
    registry: Registry
    operations: OperationIndex
    checkpoints: Checkpoints
    scratch: Scratch
    access: Access
    commands: Commands
    egress: Egress
    host_mib: int
    staging: Path
    job: Job

    def __post_init__(self) -> None:
        self._request = self.job.record.request
        self._settings = Settings.model_validate(self._request["settings"])
        self._has_listed_steps = False
        self._has_run_steps = False

    def _within_ceiling(self, policy: EgressPolicy) -> EgressPolicy:
        """Narrow the policy to the ceiling of the key that asked. The project's applies to every machine."""
        return ceilings.narrowed(policy.model_dump(), self._request.get("egress_ceiling"))

    async def stack(
        self,
        runtime: Runtime,
        base: Base,
        blobs: list[str],
        *,
        is_whole: bool = False,
        defaults: Mapping[str, object] = {},
    ) -> Base:
        paths = tuple(self._request["immutable_paths"])
        if not blobs and not paths and not defaults:
            return base
        if self._has_run_steps:
            self.job.say("Putting the layers together")
        stacked = Layers(tuple([await self.blobs.fetch(blob) for blob in blobs]), paths, is_whole, defaults)
        return await runtime.images.stack(base, stacked, lambda step: None)

    async def ground(
        self, runtime: Runtime, recipe: Recipe, version: Version | None, image: str | None
    ) -> Ground:
        """Build or pull the base, which is the image unless there is a version."""
        abilities.require(runtime.name, "layers")
        version, image = (version, None) if version and version is not FROM_IMAGE else (FROM_IMAGE, image)
        async with kept_alive(self.job.say) as report:
            return Ground(recipe, version, image, await self.sources.files(runtime, version, image, report))

    async def from_recipe(self, runtime: Runtime, recipe: Recipe, version: Version) -> Base:
        ground = await self.ground(runtime, recipe, version, recipe.image)
        made = await self.run_steps(ground, plan.steps_of(recipe, version, self._settings.env))
        return await self.stack(runtime, ground.base, made)

    def _key_of(self, ground: Ground) -> str:
        return _chain(self.job.record.organization_id, ground.base.folder.name, ground.version.settings.env)

    async def _cached(self, key: str) -> str | None:
        cached = None if self._request["no_cache"] else await self.store.find_one(StepRecord, id=key)
        is_kept = cached is not None and await asyncio.to_thread(self.blobs.use, cached.layer)
        return cached.layer if cached and is_kept else None

    async def run_steps(self, ground: Ground, steps: list[plan.Step]) -> list[str]:
        """Return the layer of each step, from the cache or from running it."""
        job = self.job
        earlier = job.record.steps if self._has_listed_steps else []
        self._has_listed_steps = True
        job.observe(steps=[*earlier, *({"name": step.name, "state": "pending"} for step in steps)])
        key = self._key_of(ground)
        made = list[str]()
        async with contextlib.AsyncExitStack() as stack:
            machine = None
            for index, step in enumerate(steps, len(earlier)):
                # A step that is run again may have another result, so the next follows from that result.
                key = _chain(key, made[-1:], step.identity)
                if not machine and (layer := await self._cached(key)):
                    job.say(f"{step.name} (cached)")
                    made.append(layer)
                    job.observe_step(index, "cached")
                    continue
                machine = machine or await self._start(stack, ground, made)
                self._has_run_steps = True
                job.say(step.name)
                job.observe_step(index, "running")
                made.append(await self._run(machine, step, ground.recipe))
                await self.store.save(StepRecord(id=key, layer=made[-1]))
                job.observe_step(index, "built")
        return made

    async def files_of(self, ground: Ground, made: list[str], patterns: list[str]) -> Path:
        """Return an archive of the files that match, in a machine that has these layers."""
        key = _chain(self._key_of(ground), made, "files", patterns)
        if not (blob := await self._cached(key)):
            async with contextlib.AsyncExitStack() as stack:
                agent = await stack.enter_async_context(
                    self.access.agent(await self._start(stack, ground, made))
                )
                blob = await layers.store_matches(agent, self.blobs, patterns)
            await self.store.save(StepRecord(id=key, layer=blob))
        return await self.blobs.fetch(blob)

    async def _start(
        self, stack: contextlib.AsyncExitStack, ground: Ground, cached: list[str]
    ) -> WorkspaceController:
        host_mib = self.host_mib
        size = default_size(self._settings, host_mib).changed(ground.recipe.build.caps, host_mib)
        record = blank(self.job.record.project_id, "", self.runtimes.wanted, ground.version, size)
        record = replace(record, image=ground.image, egress=self._within_ceiling(EgressPolicy()).model_dump())
        machine = await stack.enter_async_context(self.scratch.machine(record, report=self.job.say))
        async with self.access.agent(machine) as agent:
            for blob in cached:
                await layers.apply(agent, layers.chunks_of(await self.blobs.fetch(blob)), {})
            await layers.mark(agent, _not_kept(ground.recipe))
        return machine

    async def _run(self, machine: WorkspaceController, step: plan.Step, recipe: Recipe) -> str:
        if put := step.put or (step.file and partial(self._put_files, step.file)):
            try:
                async with self.access.agent(machine) as agent:
                    await put(agent)
            except KeyvmError as error:
                error.details["step"] = step.name
                raise
        else:
            await self._set_egress(machine, self._within_ceiling(step.egress(recipe.build.network)))
            await self._run_script(machine, step)
        async with self.access.agent(machine) as agent:
            return (await layers.export(agent, self.blobs, _not_kept(recipe))).blob

    async def _set_egress(self, machine: WorkspaceController, policy: EgressPolicy) -> None:
        """Set the policy, then pause and wake the guest, which gets its variables at a wake."""

        async def wake_again(turn: Turn) -> None:
            await turn.machine.pause()
            await turn.machine.wake()

        if policy != EgressPolicy.model_validate(machine.record.egress):
            await self.egress.set_policy(machine, policy)
            await machine.run(wake_again)

    async def _put_files(self, entry: FileEntry, agent: AgentConnection) -> None:
        upload = await self.blobs.fetch(str(entry.upload).removeprefix("sha256:"))
        fields: methods.ApplyLayer = {"root": entry.to, "root_mode": entry.mode}
        archive = layers.chunks_of(upload)
        if entry.kind == "file":
            folder, file_name = posixpath.split(entry.to)
            fields = {"root": folder}
            archive = as_archive(upload, file_name, int(entry.mode or "644", 8))
        await layers.apply(agent, archive, {**fields, "owner": entry.owner or "0"})

    async def _run_script(self, machine: WorkspaceController, step: plan.Step) -> None:
        tail = bytearray()

        def on_output(_: StreamName, data: bytes) -> None:
            self.job.write(data)
            tail.extend(data)
            del tail[:-TAIL_BYTES]

        request = ExecRequest(
            session_id=uuid.uuid4().hex,
            argv=list(step.argv) or argv_of(f"exec 2>&1; {step.script}"),
            user=step.user,
            cwd=step.cwd,
            env=step.env,
            timeout_ms=step.timeout_seconds * 1000,
        )
        session = await self.commands.run_to_end(machine, request, on_output)
        if tail and not tail.endswith(b"\n"):
            self.job.write(b"\n")
        for notice in machine.notices.take():
            on_output("stderr", f"keyvm: {notice}\n".encode())
        if session.exit_code != 0:
            raise StepError(f"The step {step.name}", session, bytes(tail), step=step.name)

    async def _pipes_in_image(self, runtime: Runtime, folder: Path) -> list[methods.Pipe]:
        """Ask a throwaway copy of a saved machine for the named pipes that only its memory has."""
        try:
            machine = await runtime.start_reader(folder)
        except CannotRestoreError:
            self.job.say("Any named pipes are left out. To keep them, save the workspace while it runs.")
            return []
        try:
            with contextlib.closing(await AgentConnection.establish(machine)) as agent:
                return await layers.find_pipes(agent)
        finally:
            await machine.kill()

    async def from_workspace(self) -> tuple[Runtime, Base]:
        job = self.job
        source = await self.registry.get(job.record.project_id, self._request["workspace_id"])
        if capture := await self.operations.get(self._request["checkpoint_id"]):
            await capture.wait_for_end()
            if capture.kind == "snapshot":
                await capture.require_success()

        pipes = self._request.get("pipes")

        async def copy(draft: Path) -> None:
            nonlocal pipes
            await self.checkpoints.clone(source, self._request["checkpoint_id"], draft)
            if pipes is None and not source.can("pipes_on_disk"):
                pipes = await self._pipes_in_image(source.runtime, draft)

        record = replace(record_like(source.record), egress={"mode": "none"})
        immutable = [one["mount_path"] for one in attachments.attached(record)]
        job.say(f"Copying the files of {source.record.key}")
        async with (
            self.scratch.machine(record, copy=copy) as machine,
            self.access.agent(machine) as agent,
        ):
            await layers.make_pipes(agent, pipes or [])
            everything = await layers.export(agent, self.blobs, _NOT_KEPT, through=immutable)
        base = read_base(self.runtimes.images_folder / str(source.record.base))
        return source.runtime, await self.stack(source.runtime, base, [everything.blob], is_whole=True)

    async def boot_once(self, runtime: Runtime, version: Version) -> None:
        """Boot the version in its usual size, which leaves the snapshot that its first workspace needs."""
        size = default_size(version.settings, self.host_mib)
        shape = Shape(size.cpus, size.least_mib, size.disk_gib, bool(version.immutable_paths))
        base = await self.sources.base(runtime, version, None, self.job.say)
        blueprint = await runtime.blueprint(base, shape, self.job.say)
        await self.sources.snapshot(runtime, version, blueprint, self.job.say, with_services=True)
