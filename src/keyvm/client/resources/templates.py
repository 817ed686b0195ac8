"""Templates and their builds."""

import os
import tempfile
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypedDict, Unpack
from urllib.parse import quote

import anyio
import httpx

from keyvm.client.connection.transport import Transport
from keyvm.client.connection.wire import Exchange, checked, once, parse
from keyvm.client.operations import allowed_wait
from keyvm.client.tracing import begin_wait
from keyvm.common.errors import KeyvmError
from keyvm.models import recipes
from keyvm.models.base import Page
from keyvm.models.templates import (
    Build,
    BuildLog,
    BuildRequest,
    Languages,
    Template,
    UploadReply,
    VersionRecipe,
)

OnLog = Callable[[bytes], object]
_CHUNK_BYTES = 256 * 1024


class VersionOptions(TypedDict, total=False):
    display_name: str | None
    description: str | None


def _path(slug: str, version: int | None = None) -> str:
    return f"/v1/templates/{quote(slug, safe='')}" + ("" if version is None else f"/versions/{int(version)}")


class AsyncTemplates:
    def __init__(self, transport: Transport) -> None:
        self._transport = transport

    async def _builds(self, build_id: str | None = None) -> str:
        organization_id = (await self._transport.me()).api_key.organization_id
        return f"/v1/organizations/{organization_id}/template-builds" + (
            f"/{quote(build_id, safe='')}" if build_id else ""
        )

    async def list(self) -> Sequence[Template]:
        return await self._transport.every(Template, "/v1/templates")

    async def get(self, slug: str) -> Template:
        return await self._transport.call(Template, "GET", _path(slug))

    async def recipe(self, slug: str, version: int) -> VersionRecipe:
        return await self._transport.call(VersionRecipe, "GET", f"{_path(slug, version)}/recipe")

    async def languages(self, base: str) -> Languages:
        return await self._transport.call(Languages, "GET", "/v1/template-languages", {"base": base})

    async def publish(self, slug: str, version: int) -> Template:
        return await self._transport.call(Template, "POST", f"{_path(slug, version)}/publish")

    async def set_computer_use(self, slug: str, enabled: bool) -> Template:
        """Switch the desktop on or off for the template's workspaces that have no setting of their own."""
        exchange = Exchange("PUT", f"{_path(slug, None)}/computer-use", body={"enabled": enabled})
        return parse(Template, await self._transport.send(exchange))

    async def delete(self, slug: str, version: int | None = None) -> None:
        """Delete one version, or all. This is refused while a workspace that was made from one exists."""
        await self._transport.send(Exchange("DELETE", _path(slug, version), repeatable=False))

    async def build(
        self,
        slug: str,
        recipe: Mapping[str, Any] | str | os.PathLike[str],
        *,
        publish: bool = False,
        no_cache: bool = False,
        within: str | os.PathLike[str] | None = None,
        **options: Unpack[VersionOptions],
    ) -> Build:
        """Upload the files that a recipe names, and queue its build. Follow the build with `wait`.

        No `from` may lead out of `within`: the working directory, or the folder of a file that is elsewhere.
        """
        from keyvm.client.recipe_files import RecipeFile

        request = checked(
            BuildRequest, template_slug=slug, recipe={}, auto_publish=publish, no_cache=no_cache, **options
        )
        file = None
        start = Path(within or ".").resolve()
        if not isinstance(recipe, Mapping):
            file = await anyio.to_thread.run_sync(RecipeFile, Path(recipe))
            start = Path(recipe).parent.resolve()
        limit = (
            Path(within).resolve() if within else Path.cwd() if start.is_relative_to(Path.cwd()) else start
        )
        try:
            parsed = recipes.parse(recipes.Recipe, file.document if file else recipe)
            await self._upload_sources(parsed, start, limit)
            body = request | {"recipe": parsed.model_dump(exclude_unset=True, exclude_none=True)}
            return await self._transport.call(Build, "POST", await self._builds(), body=body, headers=once())
        except KeyvmError as error:
            if file and str(field := error.details.get("field")).startswith("recipe"):
                error.details["file"] = file.place_of(str(field))
                problem = error.message.removeprefix("recipe.").removeprefix("recipe: ")
                error.message = f"{error.details['file']}: {problem}"
            raise

    async def _upload_sources(self, recipe: recipes.Recipe, start: Path, within: Path) -> None:
        """Upload the recipe's local files. All of them are checked before the first is sent."""
        from keyvm.client import recipe_uploads

        local = {
            f"recipe.build.files[{at}]": one
            for at, one in enumerate(recipe.build.files)
            if one.source is not None
        }
        sources = [
            await anyio.to_thread.run_sync(recipe_uploads.check, one, field, start, within)
            for field, one in local.items()
        ]
        for (field, entry), source in zip(local.items(), sources, strict=True):
            entry.kind = "tar" if source.entries is not None else entry.kind or "file"
            with tempfile.TemporaryDirectory() as scratch:
                content = source.path if source.entries is None else Path(scratch, "folder.tar")
                try:
                    if source.entries is not None:
                        await anyio.to_thread.run_sync(recipe_uploads.pack, source, content)
                    sha256, size = await anyio.to_thread.run_sync(recipe_uploads.measure, content)
                    await self._upload(content, {"sha256": sha256, "size": size, "kind": entry.kind})
                except OSError as error:
                    raise recipes.refuse(
                        f"{field}.from", "invalid_path", str(error), "Make it readable."
                    ) from None
                except KeyvmError as error:
                    if error.code == "validation_failed":
                        error.message = f"{field}.from: {error.message}"
                        error.details["field"] = f"{field}.from"
                    raise
            entry.source = None
            entry.upload = f"sha256:{sha256}"

    async def _upload(self, content: Path, body: dict[str, Any]) -> None:
        async def chunks() -> AsyncIterator[bytes]:
            async with await anyio.open_file(content, "rb") as file:
                while chunk := await file.read(_CHUNK_BYTES):
                    yield chunk

        if put := (await self._transport.call(UploadReply, "POST", "/v1/template-uploads", body=body)).put:
            path = "/v1/" + httpx.URL(put.url).path.partition("/v1/")[2]
            await self._transport.send(
                Exchange("PUT", path, headers={"Accept": "application/json"}, content=chunks)
            )

    async def builds(self, slug: str | None = None, *, limit: int = 20) -> Sequence[Build]:
        """Return the latest builds, newest first."""
        query = {"limit": limit} | ({"template": slug} if slug else {})
        return (await self._transport.call(Page[Build], "GET", await self._builds(), query)).data

    async def cancel(self, build_id: str) -> Build:
        return await self._transport.call(Build, "POST", f"{await self._builds(build_id)}/cancel")

    async def wait(
        self, build_id: str, on_log: OnLog | None = None, *, timeout: float | None = None
    ) -> Build:
        """Wait until a build succeeds, and pass its whole log to `on_log`. A `timeout` ends only the wait."""
        path = f"{await self._builds(build_id)}/log"
        offset = 0
        progress = begin_wait("build", "request")
        with anyio.move_on_after(allowed_wait(timeout)):
            while True:
                exchange = Exchange("GET", path, {"offset": offset}, headers={"Prefer": "wait=20"})
                log = parse(BuildLog, await self._transport.send(exchange))
                offset = log.next_offset
                running = [one.name for one in log.build.steps if one.state == "running"]
                progress.enter(f"{log.build.state}({running[0]})" if running else log.build.state)
                if log.data and on_log:
                    on_log(log.data)
                if log.build.done and not log.data:
                    progress.finish("succeeded" if log.build.state == "published" else "failed")
                    return _if_succeeded(log.build)
        progress.finish("timed_out")
        message = "The build is taking longer than this call may wait. It goes on in the daemon."
        raise KeyvmError(
            "timeout", message, hint="Wait for it again.", retryable=True, details={"build_id": build_id}
        )


def _if_succeeded(build: Build) -> Build:
    if build.state == "published":
        return build
    details = {
        "build_id": build.id,
        "reason": "canceled",
        "hint": "Build it again: finished steps are cached.",
    }
    if failure := build.failure:
        raise KeyvmError(
            "build_failed", failure.message, details=details | {"reason": failure.code} | failure.details
        )
    raise KeyvmError("build_failed", "The build was canceled.", details=details)
