"""The templates that keyvm comes with.

They are recipes that any build can use. keyvm itself takes a short cut, since there is no workspace to build
in before the first one exists: on the host, it installs each one's packages on top of the one below.
"""

from typing import Any

from keyvm.common.errors import KeyvmError
from keyvm.models.recipes import SCHEMA
from keyvm.resources.templates.languages import OFFERS, Offer
from keyvm.runtimes.images.bases import SUITE, Software, customizing_script

_TOOLS = [
    *("build-essential", "pkgconf", "python-is-python3", "openssh-client", "gh", "ripgrep", "jq", "less"),
    *("patch", "unzip", "zip", "xz-utils", "file", "wget", "iproute2", "lsof", "psmisc"),
]
_BROWSER = ["chromium", "fonts-liberation", "fonts-dejavu-core", "fonts-noto-cjk", "fonts-noto-color-emoji"]
_DESKTOP = [
    *("tigervnc-standalone-server", "openbox", "xterm", "novnc"),
    *("python3-pil", "python3-xlib", "python3-websockets"),
]
_KERNEL = ["python3-ipykernel", "python3-numpy", "python3-pandas", "python3-matplotlib"]
RECIPES: dict[str, dict[str, Any]] = {
    "minimal": {
        "schema": SCHEMA,
        "image": f"debian:{SUITE}-slim",
        "build": {
            "packages": {"apt": ["procps", "git", "curl", "ca-certificates", "sudo", "python3"]},
            "steps": [{"name": "user", "run": customizing_script()}],
        },
    },
    "python-node": {
        "schema": SCHEMA,
        "base": "minimal@1",
        "build": {
            "languages": [{"id": "python"}, {"id": "node"}],
            "packages": {"apt": _TOOLS, "pip": ["uv"]},
        },
    },
    "python-node-browser": {
        "schema": SCHEMA,
        "base": "python-node@1",
        "build": {"packages": {"apt": [*_BROWSER, *_DESKTOP, *_KERNEL]}},
    },
}
# A workspace that was made from an OCI image shows this as its template.
IMAGE_SLUG = "image"
ALIASES = {"default": "python-node-browser"}
# Until the whole default template has been built, its workspaces start from this one. Each then gets the
# packages of the browser, the desktop or the kernel when it first uses them.
FIRST_LAYERS = "python-node"
PACKAGES_OF_HELPER = {"browser": _BROWSER, "desktop": [*_BROWSER, *_DESKTOP], "kernel": _KERNEL}
WITHOUT_DESKTOP = ("minimal", "python-node")


def _builds(slug: str) -> list[dict[str, Any]]:
    """Return the `build` of the template's recipe, after those of its bases."""
    recipe = RECIPES[slug]
    return [*(_builds(recipe["base"].partition("@")[0]) if "base" in recipe else ()), recipe["build"]]


def languages_of(slug: str) -> list[Offer]:
    ids = [language["id"] for build in _builds(slug) for language in build.get("languages", ())]
    return [offer for offer in OFFERS if offer.id in ids and offer.is_default]


def _software(slug: str) -> Software:
    lists = [build["packages"] for build in _builds(slug)]
    apt = [name for one in lists for name in one["apt"]]
    apt += [name for offer in languages_of(slug) for name in offer.apt]
    has_uv = any("uv" in one.get("pip", ()) for one in lists)
    below = RECIPES[slug].get("base", "").partition("@")[0]
    return Software(slug, tuple(dict.fromkeys(apt)), has_uv, _software(below) if below else None)


SOFTWARE = {slug: _software(slug) for slug in RECIPES}


def no_template(name: str | None, known: list[str]) -> KeyvmError:
    return KeyvmError(
        "not_found",
        f"There is no template {name!r}.",
        reason="template_not_found",
        hint=f"Use one of: {', '.join(known[:50])}.",
        details={"field": "template", "template": name},
    )


def resolve_slug(name: str) -> str:
    if (slug := ALIASES.get(name, name)) not in RECIPES:
        raise no_template(name, list(RECIPES))
    return slug
