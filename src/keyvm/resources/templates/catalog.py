"""An organization's templates and their versions, beside keyvm's own."""

import contextlib
import functools
from dataclasses import dataclass, replace

from keyvm.common.errors import KeyvmError
from keyvm.models.recipes import Settings
from keyvm.resources.templates import builtin
from keyvm.store.database import Store
from keyvm.store.records import TemplateRecord, TemplateVersionRecord, WorkspaceRecord, now


@dataclass(frozen=True, eq=False)
class Version:
    """This is one version of a template. A built-in template has no records."""

    slug: str
    template: TemplateRecord | None = None
    record: TemplateVersionRecord | None = None

    @property
    def number(self) -> int:
        return self.record.version if self.record else 1

    @property
    def is_published(self) -> bool:
        return not self.record or bool(self.record.published_at)

    @functools.cached_property
    def settings(self) -> Settings:
        return Settings.model_validate(self.record.settings if self.record else {})

    @property
    def immutable_paths(self) -> list[str]:
        return self.record.immutable_paths if self.record else []

    @property
    def languages(self) -> list[str] | None:
        """Return the version's languages, or None if it descends from an image."""
        if self.record or self.slug == builtin.IMAGE_SLUG:
            return self.record.languages if self.record else None
        return [offer.key for offer in builtin.languages_of(self.slug)]

    def is_operators_choice(self, name: str | None) -> bool:
        """Tell whether the operator, who asked for `name`, can be sure of what is in this version.

        Anyone in the organization can publish under a slug, but a numbered version never changes.
        """
        return not self.record or self.record.is_operators or "@" in (name or "")

    def applied_to(self, workspace: WorkspaceRecord) -> WorkspaceRecord:
        reference: dict[str, object] = {}
        if record := self.record:
            reference = {
                "version_id": record.id,
                "template_id": record.template_id,
                "idle_timeout_seconds": self.settings.defaults.idle_timeout_seconds,
                "version": record.version,
            }
        return replace(workspace, template=self.slug, template_version=reference)

    def __str__(self) -> str:
        return f"{self.slug}@{self.number}"


FROM_IMAGE = Version(builtin.IMAGE_SLUG)
_OWN = {slug: Version(slug) for slug in builtin.RECIPES}


def _no_version(message: str, hint: str) -> KeyvmError:
    return KeyvmError(
        "not_found", message, reason="version_not_found", hint=hint, details={"field": "template"}
    )


class Catalog:
    def __init__(self, store: Store) -> None:
        self._store = store
        self.by_id: dict[str, Version] = {}
        self._templates: dict[str, TemplateRecord] = {}

    async def load(self) -> None:
        templates = {one.id: one for one in await self._store.find(TemplateRecord)}
        for record in await self._store.find(TemplateVersionRecord):
            self.note(templates[record.template_id], record)

    def note(self, template: TemplateRecord, record: TemplateVersionRecord) -> None:
        """Take in a version and its template, once both are stored."""
        if self._templates.setdefault(template.id, template) != template:
            self._note_template(template)
        self.by_id[record.id] = Version(template.slug, template, record)

    def _note_template(self, template: TemplateRecord) -> None:
        self._templates[template.id] = template
        for version_id, version in self.by_id.items():
            if version.template and version.template.id == template.id:
                self.by_id[version_id] = replace(version, template=template)

    def locked(self, organization_id: str) -> contextlib.AbstractAsyncContextManager[object]:
        """Return the lock that is held for every change to the organization's templates and versions."""
        return self._store.locked(f"templates of {organization_id}")

    def slugs(self, organization_id: str) -> list[str]:
        ours = (
            one
            for one in self.by_id.values()
            if one.template and one.template.organization_id == organization_id
        )
        return [*_OWN, *sorted({one.slug for one in ours} - set(_OWN))]

    def versions(self, organization_id: str, slug: str) -> list[Version]:
        """Return the template's versions, the newest first."""
        found = (one for one in self.by_id.values() if one.slug == slug)
        ours = [one for one in found if one.template and one.template.organization_id == organization_id]
        # An organization keeps a name that it had before keyvm gave it to a built-in template.
        if not ours and (own := _OWN.get(builtin.ALIASES.get(slug, slug))):
            return [own]
        return sorted(ours, key=lambda one: -one.number)

    def require_versions(self, organization_id: str, slug: str) -> list[Version]:
        if found := self.versions(organization_id, slug):
            return found
        raise builtin.no_template(slug, self.slugs(organization_id))

    def open_version(self, organization_id: str, slug: str) -> Version | None:
        return next((one for one in self.versions(organization_id, slug) if one.is_published), None)

    def resolve(self, organization_id: str, name: str | None, *, or_unpublished: bool = False) -> Version:
        """Find a version by name. `SLUG` is the newest published one, and `SLUG@N` is number N."""
        slug, at, number = (name or "default").strip().lower().partition("@")
        versions = self.require_versions(organization_id, slug)
        fitting = [one for one in versions if (str(one.number) == number if at else one.is_published)]
        if at and not fitting:
            numbers = ", ".join(str(one.number) for one in versions[:50])
            raise _no_version(f"{slug} has no version {number[:20]}.", f"It has: {numbers}.")
        if not fitting or not (fitting[0].is_published or or_unpublished):
            version = (fitting or versions)[0]
            raise _no_version(f"{version} is not published.", f"Run `keyvm template publish {version}`.")
        return fitting[0]

    def version_of(self, workspace: WorkspaceRecord) -> Version:
        if not workspace.template_version:
            return _OWN.get(workspace.template, FROM_IMAGE)
        if found := self.by_id.get(workspace.template_version["version_id"]):
            return found
        raise _no_version("The workspace's template has been deleted.", "Open a new key.")

    def newest_like(self, version: Version, workspace: WorkspaceRecord) -> Version:
        """Return the version to take immutable paths from. An unpublished one is being tried, and stays."""
        assert version.template
        versions = self.versions(version.template.organization_id, version.slug)
        if workspace.mounts:
            # Nobody else's newer files may run beside the host's folders.
            has = workspace.template_version.get("immutable_version", version.number)
            versions = [one for one in versions if one.number == has or one.is_operators_choice(None)]
        newest = next((one for one in versions if one.is_published), None)
        return newest if newest and version.is_published else version

    async def publish(self, version: Version) -> None:
        if not version.template:
            return
        organization_id = version.template.organization_id
        async with self.locked(organization_id):
            version = self.resolve(organization_id, str(version), or_unpublished=True)
            if not (version.record and version.template) or version.is_published:
                return
            newest = self.open_version(organization_id, version.slug)
            older, newer = sorted((newest or version, version), key=lambda one: one.number)
            if dropped := [path for path in older.immutable_paths if path not in newer.immutable_paths]:
                raise KeyvmError(
                    "conflict",
                    f"{newer} lacks {', '.join(dropped)}, which is immutable in {older}.",
                    reason="immutable_path_removed",
                    hint="Build a new version that has it.",
                    details={"removed": dropped},
                )
            published = replace(version.record, published_at=now())
            await self._store.save(published)
            self.note(version.template, published)

    async def set_computer_use(self, versions: list[Version], enabled: bool) -> None:
        if not (known := versions[0].template):
            hint = "Switch it on for a workspace instead."
            raise KeyvmError("forbidden", "keyvm's own templates do not change.", hint=hint)
        async with self.locked(known.organization_id):
            template = replace(self._templates[known.id], computer_use=enabled)
            await self._store.save(template)
            self._note_template(template)

    async def delete(self, versions: list[Version]) -> None:
        """Delete the versions' records. Their files go with the next prune."""
        if not (template := versions[0].template):
            raise KeyvmError("forbidden", "keyvm's own templates stay.", hint="Name one of yours.")
        records = [one.record for one in versions if one.record]
        async with self.locked(template.organization_id):
            for record in records:
                if users := await self._store.living_workspaces_that_mention("template_version", record.id):
                    raise KeyvmError(
                        "conflict",
                        f"The workspace {users[0].key!r} was made from {template.slug}@{record.version}.",
                        reason="template_in_use",
                        hint=f"Delete the {len(users)} that were, first.",
                    )
            await self._store.delete(*records)
            for record in records:
                self.by_id.pop(record.id, None)
