"""`keyvm template`, and `keyvm ws save`."""

import codecs
import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from keyvm.cli.options import Key, parse_pairs
from keyvm.cli.output import (
    Json,
    connect,
    print_json,
    print_list,
    print_result,
    print_table,
    printable,
    tell,
    when,
)

if TYPE_CHECKING:
    from keyvm.client import Client
    from keyvm.models.templates import Build

app = typer.Typer(no_args_is_help=True, help="Build and inspect what workspaces start from.")
Slug = Annotated[str, typer.Argument(help="The template's name, in lower case.")]
Named = Annotated[str, typer.Argument(metavar="SLUG[@VERSION]")]
Publish = Annotated[bool, typer.Option("--publish", help="Make it the version that new workspaces get.")]
Description = Annotated[str | None, typer.Option(help="What is new in this version.")]
File = Annotated[
    Path, typer.Argument(help="A recipe in YAML or JSON, or a Dockerfile, whose folder is its context.")
]
BuildArgs = Annotated[
    list[str] | None,
    typer.Option("--build-arg", metavar="NAME=VALUE", help="For a Dockerfile's ARG. May be repeated."),
]
Target = Annotated[str | None, typer.Option(metavar="STAGE", help="A Dockerfile's stage. Default: the last.")]


def _split(name: str) -> tuple[str, int | None]:
    if not (parts := re.fullmatch(r"([^@]+)(?:@([0-9]{1,9}))?", name.strip().lower())):
        raise typer.BadParameter("Write it as web or web@3.", param_hint="SLUG[@VERSION]")
    return parts[1], int(parts[2]) if parts[2] else None


def _follow(client: "Client", build: "Build", as_json: bool, *, is_ours: bool = True) -> None:
    """Show a build's log until it ends. Ctrl-C cancels the build if this command began it."""
    decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def show_log(data: bytes) -> None:
        text = re.sub(r"\x1b\[[0-9;?]*[A-Za-z]|\r(?=\n)", "", decoder.decode(data))
        print(
            "\n".join(printable(line.expandtabs()) for line in re.split(r"[\r\n]", text)),
            end="",
            file=sys.stderr,
        )

    try:
        build = client.templates.wait(build.id, show_log)
    except KeyboardInterrupt:
        if is_ours:
            client.templates.cancel(build.id)
            tell("The build is canceled.")
        raise
    name = f"{build.template_slug}@{build.target_version}"
    unpublished = f"Built {name}. Publish it with `keyvm template publish {name}`."
    print_result(build, as_json, f"Published {name}" if build.auto_publish else unpublished)


@app.command()
def build(
    slug: Slug,
    file: File = Path("template.yaml"),
    build_args: BuildArgs = None,
    target: Target = None,
    publish: Publish = False,
    no_cache: Annotated[bool, typer.Option("--no-cache", help="Run every step again.")] = False,
    description: Description = None,
    as_json: Json = False,
) -> None:
    """Build the next version of a template from a recipe or a Dockerfile, and show its log."""
    with connect(as_json) as client:
        queued = client.templates.build(
            slug,
            file,
            publish=publish,
            no_cache=no_cache,
            description=description,
            build_args=parse_pairs("--build-arg", build_args),
            target=target,
        )
        _follow(client, queued, as_json)


@app.command()
def check(
    file: File = Path("template.yaml"),
    build_args: BuildArgs = None,
    target: Target = None,
    as_json: Json = False,
) -> None:
    """Check a recipe or a Dockerfile without building it, and list its steps."""
    with connect(as_json) as client:
        found = client.templates.check(file, build_args=parse_pairs("--build-arg", build_args), target=target)
    print_result(found, as_json, "\n".join([*map(printable, found.steps), f"{file} is valid"]))


def save(
    key: Key, slug: Slug, publish: Publish = False, description: Description = None, as_json: Json = False
) -> None:
    """Make the next version of a template from a workspace's files."""
    with connect(as_json) as client:
        _follow(
            client, client.get(key).save_as_template(slug, publish=publish, description=description), as_json
        )


@app.command("ls")
def list_templates(as_json: Json = False) -> None:
    """List the templates, each with the version that new workspaces get."""
    with connect(as_json) as client:
        found = client.templates.list()
    rows = (
        (one.slug, one.open_version.version if one.open_version else "-", one.versions[0].version, one.owner)
        for one in found
    )
    print_list(found, as_json, ("SLUG", "PUBLISHED", "NEWEST", "OWNER"), rows)


@app.command("show")
def show_template(name: Named, as_json: Json = False) -> None:
    """List a template's versions, or print one version's recipe."""
    import yaml

    slug, version = _split(name)
    with connect(as_json) as client:
        if version:
            found = client.templates.recipe(slug, version)
            if as_json:
                return print_json(found.model_dump(mode="json"))
            return print(
                yaml.safe_dump(found.recipe or {"settings": found.settings}, sort_keys=False), end=""
            )
        template = client.templates.get(slug)
    if as_json:
        return print_json(template.model_dump(mode="json"))
    rows = (
        (
            one.version,
            "yes" if one.published else "no",
            when(one.created_at) if one.created_at else "-",
            " ".join(one.settings["services"]) or "-",
            " ".join(one.immutable.paths) if one.immutable else "-",
            one.description or "",
        )
        for one in template.versions
    )
    return print_table(("VERSION", "PUBLISHED", "BUILT", "SERVICES", "IMMUTABLE", "DESCRIPTION"), rows)


@app.command()
def log(slug: Slug, as_json: Json = False) -> None:
    """Show the log of a template's latest build, and follow it if it still runs."""
    with connect(as_json) as client:
        if not (found := client.templates.builds(slug, limit=1)):
            raise typer.BadParameter("It has never been built.", param_hint="SLUG")
        _follow(client, found[0], as_json, is_ours=False)


@app.command()
def cancel(slug: Slug) -> None:
    """Cancel a template's unfinished builds."""
    with connect(as_json=False) as client:
        unfinished = [one for one in client.templates.builds(slug, limit=200) if not one.done]
        for one in unfinished:
            client.templates.cancel(one.id)
    print(f"Canceled {len(unfinished)} of {slug}'s builds")


@app.command("publish")
def publish_version(name: Named) -> None:
    """Make a version, by default the newest, the one that new workspaces get."""
    slug, version = _split(name)
    with connect(as_json=False) as client:
        version = version or client.templates.get(slug).versions[0].version
        client.templates.publish(slug, version)
    print(f"Published {slug}@{version}")


@app.command("rm")
def remove(name: Named) -> None:
    """Delete a version, or all of a template. `keyvm prune` then frees the disk."""
    with connect(as_json=False) as client:
        client.templates.delete(*_split(name))
    print(f"Deleted {name}")


@app.command()
def languages(base: Named = "minimal", as_json: Json = False) -> None:
    """List the languages that a recipe on this base can add."""
    with connect(as_json) as client:
        found = client.templates.languages(base).data
    rows = ((one.id, one.version or "-", "yes" if one.included else "no") for one in found)
    print_list(found, as_json, ("ID", "VERSION", "INCLUDED"), rows)


@app.command()
def schema() -> None:
    """Print the JSON Schema of a recipe."""
    from keyvm.models.recipes import json_schema

    print_json(json_schema())
