"""Templates and their builds."""

import os
import tempfile
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypedDict, Unpack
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
    RecipeCheck,
    Template,
    UploadReply,
    VersionRecipe,
)

if TYPE_CHECKING:
    from keyvm.client.recipe_uploads import Source

OnLog = Callable[[bytes], object]
_CHUNK_BYTES = 256 * 1024
_SUCCEEDED = ("published", "succeeded")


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
        build_args: Mapping[str, str] | None = None,
        target: str | None = None,
        **options: Unpack[VersionOptions],
    ) -> Build:
        """Upload the files that a recipe or a Dockerfile names, and queue its build. Follow it with `wait`.

        No `from` may lead out of `within`: the working directory, or the folder of a file that is elsewhere.
        """
        from keyvm.client.recipe_sources import LocalRecipe

        request = checked(
            BuildRequest, template_slug=slug, recipe={}, auto_publish=publish, no_cache=no_cache, **options
        )
        local = await anyio.to_thread.run_sync(LocalRecipe, recipe, within, build_args, target)
        with local.placing_errors():
            for field, source, entry in local.sources:
                await self._upload_source(field, source, entry)
            body = request | {"recipe": local.document()}
            return await self._transport.call(Build, "POST", await self._builds(), body=body, headers=once())

    async def check(
        self,
        recipe: Mapping[str, Any] | str | os.PathLike[str],
        *,
        within: str | os.PathLike[str] | None = None,
        build_args: Mapping[str, str] | None = None,
        target: str | None = None,
    ) -> RecipeCheck:
        """Raise what `build` would raise before its first step. Nothing is uploaded, pulled or built."""
        from keyvm.client.recipe_sources import LocalRecipe

        local = await anyio.to_thread.run_sync(LocalRecipe, recipe, within, build_args, target)
        with local.placing_errors():
            return await self._transport.call(
                RecipeCheck, "POST", "/v1/template-checks", body={"recipe": local.document()}
            )

    async def _upload_source(self, field: str, source: "Source", entry: recipes.FileEntry) -> None:
        from keyvm.client import recipe_uploads

        field += ".from" * (".files[" in field)
        entry.kind = "tar" if source.entries is not None else entry.kind or "file"
        with tempfile.TemporaryDirectory() as scratch:
            content = source.path if source.entries is None else Path(scratch, "folder.tar")
            try:
                if source.entries is not None:
                    await anyio.to_thread.run_sync(recipe_uploads.pack, source, content)
                sha256, size = await anyio.to_thread.run_sync(recipe_uploads.measure, content)
                await self._upload(content, {"sha256": sha256, "size": size, "kind": entry.kind})
            except OSError as error:
                raise recipes.refuse(field, "invalid_path", str(error), "Make it readable.") from None
            except KeyvmError as error:
                if error.code == "validation_failed":
                    error.message = f"{field}: {error.message}"
                    error.details["field"] = field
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
                    progress.finish("succeeded" if log.build.state in _SUCCEEDED else "failed")
                    return _if_succeeded(log.build)
        progress.finish("timed_out")
        message = "The build is taking longer than this call may wait. It goes on in the daemon."
        raise KeyvmError(
            "timeout", message, hint="Wait for it again.", retryable=True, details={"build_id": build_id}
        )


def _if_succeeded(build: Build) -> Build:
    if build.state in _SUCCEEDED:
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
