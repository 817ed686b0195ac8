"""Templates as /v1 shows them."""

from keyvm.models import templates as shown
from keyvm.resources.templates import builtin, languages
from keyvm.resources.templates.catalog import Version


def _source_kind(version: Version) -> str:
    return "workspace" if version.record and not version.record.recipe else "recipe"


def version_view(version: Version) -> shown.Version:
    record = version.record
    paths = version.immutable_paths
    return shown.Version.model_validate(
        {
            "id": record.id if record else str(version),
            "version": version.number,
            "published": version.is_published,
            "description": record and record.description,
            "source_kind": _source_kind(version),
            "settings": version.settings.model_dump(exclude_none=True),
            "immutable": {"paths": paths, "bytes": record.immutable_bytes} if record and paths else None,
            "created_at": record and record.created_at,
        }
    )


def template_view(versions: list[Version]) -> shown.Template:
    template = versions[0].template
    views = list(map(version_view, versions))
    return shown.Template(
        id=template.id if template else versions[0].slug,
        slug=versions[0].slug,
        name=template.name if template else versions[0].slug,
        owner="organization" if template else "platform",
        computer_use=bool(template and template.computer_use),
        open_version=next((one for one in views if one.published), None),
        versions=views,
    )


def recipe_view(version: Version) -> shown.VersionRecipe:
    return shown.VersionRecipe(
        version=version.number,
        source_kind=_source_kind(version),
        recipe=version.record.recipe if version.record else builtin.RECIPES[version.slug],
        settings=version.settings.model_dump(exclude_none=True),
    )


def languages_view(base: Version) -> shown.Languages:
    is_debian = base.languages is not None
    offered = [
        shown.OfferedLanguage(
            id=offer.id,
            name=offer.name,
            version=offer.version if is_debian else None,
            default=offer.is_default,
            included=offer.key in (base.languages or ()),
            apt=list(offer.apt),
        )
        for offer in languages.offers_on(is_debian)
    ]
    return shown.Languages(base=str(base), platform_base=not base.record, data=offered)
