"""Accepting builds, running them in turn, and making a version of each that succeeds."""

import asyncio
import contextlib
import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from keyvm.common.errors import KeyvmError
from keyvm.common.events import Events
from keyvm.features.builds import validation
from keyvm.features.builds.builder import Builder
from keyvm.features.builds.dockerfiles.build import from_dockerfile
from keyvm.features.builds.job import BuildChanged, Job, shown_state
from keyvm.features.builds.requests import Asked, read_recipe
from keyvm.features.builds.uploads import Uploads
from keyvm.models.recipes import Recipe, Settings, parse, refuse
from keyvm.models.templates import BuildRequest, SaveRequest
from keyvm.protocol import methods
from keyvm.resources.templates.catalog import Catalog, Version
from keyvm.resources.templates.services import StepError
from keyvm.runtimes import abilities
from keyvm.runtimes.choice import Runtimes
from keyvm.runtimes.host.usage import measure_plainly
from keyvm.runtimes.images.bases import IMMUTABLE, Base
from keyvm.runtimes.images.progress import kept_alive
from keyvm.store import marks
from keyvm.store.blobs import Blobs
from keyvm.store.database import Store
from keyvm.store.marks import Mark
from keyvm.store.records import BuildRecord, TemplateRecord, TemplateVersionRecord, now
from keyvm.workspaces import refusals
from keyvm.workspaces.backend import Backend
from keyvm.workspaces.calls import layers
from keyvm.workspaces.calls.access import Access
from keyvm.workspaces.checkpoints import Checkpoints
from keyvm.workspaces.config.shapes import default_size
from keyvm.workspaces.controller import WorkspaceController
from keyvm.workspaces.operations.checkpoint import Checkpoint
from keyvm.workspaces.registry import Registry
from keyvm.workspaces.requests.clearance import Clearance
from keyvm.workspaces.requests.dispatcher import Dispatcher
from keyvm.workspaces.requests.lifecycle import Lifecycle
from keyvm.workspaces.requests.limits import Limits
from keyvm.workspaces.scratch.machines import Scratch

_AT_ONCE = 2
_MAX_UNFINISHED = 100
_STORE_AGAIN_SECONDS = 1
_log = logging.getLogger(__name__)


@dataclass
class Builds:
    store: Store
    blobs: Blobs
    catalog: Catalog
    runtimes: Runtimes
    backend: Backend
    registry: Registry
    checkpoints: Checkpoints
    dispatcher: Dispatcher
    lifecycle: Lifecycle
    limits: Limits
    access: Access
    scratch: Scratch
    make_builder: Callable[[Job], Builder]
    host_mib: int
    logs: Path
    events: Events

    def __post_init__(self) -> None:
        self.uploads = Uploads(self.store, self.blobs)
        self._jobs: dict[str, Job] = {}
        self._slots = asyncio.Semaphore(_AT_ONCE)

    async def resume_unfinished(self) -> None:
        """Run the builds that an earlier daemon left unfinished. Their finished steps are cached."""
        for record in await self.store.find(BuildRecord, completed_at=None):
            if record.id not in self._jobs and (taken := self.backend.claim_build(record)):
                await self.store.save(taken)
                self._begin(taken)

    async def get(self, organization_id: str, build_id: str) -> Job:
        if record := await self.store.find_one(BuildRecord, id=build_id, organization_id=organization_id):
            await self.backend.download_log(record, (job := self._job_of(record)).log_file)
            return job
        raise KeyvmError(
            "not_found", "There is no such build.", reason="build_not_found", hint="List the builds."
        )

    def _job_of(self, stored: BuildRecord) -> Job:
        return self._jobs.get(stored.id) or Job(stored, self.logs, self.events)

    async def page(self, before: str | None, limit: int, state: str | None, **equal: object) -> list[Job]:
        if stored := "published" if state == "succeeded" else state:
            equal |= (
                {"state": stored} if stored in ("published", "failed", "canceled") else {"completed_at": None}
            )
        found: list[Job] = []
        while len(found) < limit and (
            batch := await self.store.page(BuildRecord, before=before, limit=limit, **equal)
        ):
            found += [job for job in map(self._job_of, batch) if state in (None, shown_state(job.record))]
            before = batch[-1].id
        return found[:limit]

    def check(self, clearance: Clearance, document: object, require_images: Callable[[], None]) -> Asked:
        abilities.require(self.runtimes.likely, "layers")
        asked = read_recipe(self.catalog, clearance, document, require_images)
        self._require_settings(clearance, asked.settings)
        validation.immutable_paths(asked.recipe.immutable, None)
        return asked

    def _require_settings(self, clearance: Clearance, settings: dict[str, Any]) -> None:
        parsed = parse(Settings, settings, "recipe.settings")
        # Whoever opens the template would bind these, in a workspace that this caller may be able to use.
        clearance.require_secrets(parsed.secret_inputs)
        default_size(parsed, self.host_mib)

    async def explain_missing(self, organization_id: str, slug: str, error: KeyvmError) -> None:
        """Say in the error if the template that was not found has a build, which has made no version."""
        for job in await self.page(None, 1, None, organization_id=organization_id, slug=slug):
            if not job.record.completed_at:
                error.message = f"The template {slug} is still being built, and has no version yet."
                error.details |= {
                    "build_id": job.record.id,
                    "hint": f"Wait for it: `keyvm template log {slug}`.",
                }
            elif job.record.state != "published":
                ending = "failed" if job.record.state == "failed" else "was canceled"
                error.message = f"The template {slug} has no version, since its build {ending}."
                error.details |= {"build_id": job.record.id, "hint": f"See why: `keyvm template log {slug}`."}

    async def build(
        self,
        clearance: Clearance,
        request: BuildRequest,
        mark: Mark | None,
        require_images: Callable[[], None],
    ) -> Job:
        organization_id = clearance.project.organization_id
        asked = self.check(clearance, request.recipe, require_images)
        recipe = asked.recipe
        async with self.store.locked(f"builds of {organization_id}"):
            if earlier := await self.store.find_repeat(BuildRecord, mark):
                return self._job_of(earlier)
            await validation.check_uploads(recipe, self.uploads, organization_id)
            given = {"recipe": validation.in_request_form(recipe, asked.base), "no_cache": request.no_cache}
            record = await self._record(
                clearance, request, given | asked.facts, asked.settings, recipe.immutable
            )
            record = replace(record, mark=marks.stored(mark))
            await self.store.save(record)
            return self._begin(record)

    async def save(
        self, clearance: Clearance, source: WorkspaceController, request: SaveRequest, mark: Mark | None
    ) -> Job:
        """Queue a build from a workspace. It is captured now, however long the build then waits."""
        organization_id = clearance.project.organization_id
        source.require_living()
        if not source.has_disk:
            raise refusals.not_running()
        abilities.require(source.record.runtime, "layers")
        base = self.catalog.version_of(source.record)
        changes = dict(request.settings or {})
        if (
            request.defaults is not None
            and changes.setdefault("defaults", request.defaults) is not request.defaults
        ):
            raise refuse("defaults", "invalid_settings", "it is in settings too", "Give it once.")
        settings = validation.carried_forward(base, parse(Settings, changes, "settings"))
        pipes = None if request.checkpoint_id else await self._pipes_in_memory(source)
        async with self.store.locked(f"builds of {organization_id}"):
            if earlier := await self.store.find_repeat(BuildRecord, mark):
                return self._job_of(earlier)
            given = {
                "recipe": None,
                "languages": base.languages,
                "workspace_id": source.id,
                "pipes": pipes,
                "is_operators": clearance.has_host_folders,
            }
            record = await self._record(clearance, request, given, settings, None)
            if request.checkpoint_id:
                found = await self.checkpoints.find(source, request.checkpoint_id)
                ids = {"checkpoint_id": found.id}
            else:
                capture = (await self.lifecycle.add(source, Checkpoint(forks=[]))).operation
                assert capture
                ids = {"checkpoint_id": capture.id, "capture_id": capture.id}
            record = replace(record, request=record.request | ids, mark=marks.stored(mark))
            await self.store.save(record)
            return self._begin(record)

    async def _pipes_in_memory(self, source: WorkspaceController) -> list[methods.Pipe] | None:
        """Return the named pipes, or None for a suspended workspace with mounts, which is not asked."""
        if source.can("pipes_on_disk"):
            return []
        try:
            return await self.access.ask(source, layers.find_pipes, reads_only=True)
        except KeyvmError as error:
            if error.code != "workspace_not_running":
                raise
            return None

    async def _record(
        self,
        clearance: Clearance,
        request: BuildRequest | SaveRequest,
        given: dict[str, Any],
        settings: dict[str, Any],
        immutable: list[str] | None,
    ) -> BuildRecord:
        organization_id = clearance.project.organization_id
        project_id = clearance.project.id
        slug = request.template_slug
        validation.require_own_slug(slug)
        earlier = await self.store.find(BuildRecord, organization_id=organization_id, slug=slug)
        unfinished = [one for one in earlier if not one.completed_at]
        clearance.require_may_change(self.catalog.versions(organization_id, slug), unfinished)
        self._require_settings(clearance, settings)
        self.dispatcher.refuse_while_stopping()
        self.limits.require_standing(project_id)
        if len(self._jobs) >= _MAX_UNFINISHED:
            message = f"{_MAX_UNFINISHED} builds are waiting already."
            raise KeyvmError("rate_limited", message, hint="Try again later.", retryable=True)
        paths = validation.immutable_paths(immutable, self.catalog.open_version(organization_id, slug))
        # The number of a version that was deleted is never used again.
        taken = [one.target_version for one in earlier if one.state not in ("failed", "canceled")]
        taken += [one.number for one in self.catalog.versions(organization_id, slug)]
        fields = request.model_dump(include={"display_name", "description", "auto_publish"})
        fields["built_by"] = clearance.actor_id
        record = BuildRecord(
            organization_id=organization_id,
            project_id=project_id,
            slug=slug,
            target_version=max(taken, default=0) + 1,
            request=given | fields | {"settings": settings, "immutable_paths": paths},
        )
        return self.backend.claim_build(record) or record

    async def cancel(self, job: Job) -> None:
        """Cancel the build, unless it has begun to publish by the time that the request is stored."""
        if not job.task or job.is_ending or job.record.cancel_requested_at:
            return
        await job.commit(self.store, cancel_requested_at=now())
        if not job.is_ending:
            was_queued = job.record.state == "queued"
            job.task.cancel()
            if was_queued:
                await asyncio.wait([job.task])

    def _begin(self, record: BuildRecord) -> Job:
        job = self._jobs[record.id] = Job(record, self.logs, self.events)
        self.events.emit(BuildChanged(job))
        job.task = self.scratch.spawn(self._run(job))
        return job

    async def _run(self, job: Job) -> None:
        record = job.record
        turn = self.dispatcher.lock((record.organization_id, "build", record.slug))
        try:
            if record.cancel_requested_at:
                raise asyncio.CancelledError
            async with turn, self._slots, job.kept_alive():
                with self.blobs.lease():
                    await self._make_version(job)
        except asyncio.CancelledError:
            # If no user asked for the cancellation, the daemon is stopping, and the next one continues.
            if not job.record.cancel_requested_at:
                raise
            await self._end(job, "canceled", "The build was canceled.")
        except Exception as cause:
            error = refusals.explain(cause)
            if error.code == "internal_error":
                _log.error("a build failed", exc_info=cause)
            code = "step_failed" if isinstance(error, StepError) else error.reason or error.code
            failure = {"code": code, "message": error.message, "details": error.details}
            await self._end(job, "failed", error.message, failure)
        del self._jobs[record.id]
        await self.backend.upload_log(job.log_file)
        await self._drop_capture(record)

    async def _end(self, job: Job, state: str, last_line: str, failure: dict[str, Any] | None = None) -> None:
        """Store the build's end before it shows, however long that takes. A restart would run it again."""
        job.is_ending = True
        steps = [one | {"state": "failed"} if one["state"] == "running" else one for one in job.record.steps]
        with contextlib.suppress(OSError):
            job.say(last_line)
        while not job.record.completed_at:
            try:
                await job.commit(self.store, state=state, steps=steps, failure=failure, completed_at=now())
            except KeyvmError as error:
                if not error.retryable:
                    raise
                await asyncio.sleep(_STORE_AGAIN_SECONDS)

    async def _drop_capture(self, record: BuildRecord) -> None:
        if "capture_id" in record.request:
            source = await self.registry.get(record.project_id, record.request["workspace_id"])
            await self.checkpoints.delete(source, record.request["capture_id"])

    async def _make_version(self, job: Job) -> None:
        record = job.record
        builder = self.make_builder(job)
        job.observe(state="building", started_at=now())
        if document := record.request["recipe"]:
            recipe = parse(Recipe, document)
            async with kept_alive(job.say) as report:
                runtime = (await self.runtimes.choose(report)).runtime
            base_of = partial(validation.base_of, self.catalog, record.organization_id)
            if recipe.dockerfile:
                bases = {name: base_of(pinned) for name, pinned in record.request["bases"].items()}
                base = await from_dockerfile(builder, runtime, recipe, bases)
            else:
                base = await builder.from_recipe(runtime, recipe, base_of(recipe.base))
        else:
            runtime, base = await builder.from_workspace()
        version = await self._draft(record, base)
        job.observe(state="testing")
        await builder.boot_once(runtime, version)
        job.is_ending = True
        job.observe(state="publishing")
        await self.backend.upload_image(base.folder.name)
        await self._register(job, version)

    async def _draft(self, build: BuildRecord, base: Base) -> Version:
        identity = {"organization_id": build.organization_id, "slug": build.slug}
        template = await self.store.find_one(TemplateRecord, **identity) or TemplateRecord(
            organization_id=build.organization_id, slug=build.slug, name=build.slug
        )
        record = TemplateVersionRecord(
            template_id=template.id,
            version=build.target_version,
            base=base.folder.name,
            project_id=build.project_id,
            built_by=build.request.get("built_by"),
            is_operators=build.request.get("is_operators", False),
            immutable_bytes=await asyncio.to_thread(measure_plainly, base.folder / IMMUTABLE),
            **{
                name: build.request[name]
                for name in ("description", "recipe", "settings", "immutable_paths", "languages")
            },
        )
        return Version(build.slug, template, record)

    async def _register(self, job: Job, version: Version) -> None:
        """Store the version and the build's end together, so that a crash leaves both or neither."""
        assert version.template
        assert version.record
        build = job.record
        async with self.catalog.locked(build.organization_id):
            record = version.record
            if build.request["auto_publish"]:
                open_version = self.catalog.open_version(build.organization_id, build.slug)
                validation.immutable_paths(version.immutable_paths, open_version)
                record = replace(record, published_at=now())
            # The template's own settings may have changed while the version was tried.
            template = await self.store.find_one(TemplateRecord, id=record.template_id) or version.template
            template = replace(template, name=build.request["display_name"] or template.name)
            await job.commit(self.store, template, record, state="published", completed_at=now())
            self.catalog.note(template, record)
            with contextlib.suppress(OSError):
                job.say(f"Built {version}" + ("" if record.published_at else ", which is not published"))
