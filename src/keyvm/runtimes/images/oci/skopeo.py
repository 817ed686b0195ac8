"""Reading an image through skopeo, which uses the host's proxies, mirrors, trust policy and CA bundle."""

import asyncio
import contextlib
import hashlib
import os
import signal
import time
from dataclasses import dataclass, replace
from pathlib import Path

from keyvm.runtimes.images.oci import documents, errors, layouts, refusals
from keyvm.runtimes.images.oci.references import LocalImage, Reference, RegistryImage
from keyvm.runtimes.images.store import Report

STALL_SECONDS = 120.0
_ANSWER_SECONDS = 20


@dataclass(frozen=True)
class Resolved:
    """This holds the manifest or index that a reference means now."""

    content: bytes

    @property
    def digest(self) -> str:
        return f"sha256:{hashlib.sha256(self.content).hexdigest()}"


@dataclass(frozen=True)
class Source:
    skopeo: list[str]
    reference: Reference
    auth_file: str

    async def resolve(self) -> Resolved:
        reference = self.reference
        if isinstance(reference, LocalImage):
            await asyncio.to_thread(layouts.require_present, reference)
        resolved = Resolved(await self._inspect())
        if isinstance(reference, LocalImage):
            if reference.transport == "oci":
                # skopeo checks every part of a layout but this one.
                await asyncio.to_thread(layouts.read_manifest, reference.path, resolved.digest)
        elif reference.digest not in (None, resolved.digest):
            raise refusals.damaged("its manifest does not match its digest")
        return resolved

    async def pull(self, resolved: Resolved, folder: Path, report: Report) -> None:
        """Fill the folder with manifest.json and the blobs, each named by its digest."""
        pinned = self._at(resolved.digest)
        size = await self._vet(resolved)
        report(f"pulling {self.reference}")
        folder.mkdir()
        command = ["--tmpdir", str(folder.parent), "copy", "--quiet", "--remove-signatures"]
        command += [*pinned._arguments("--src-"), f"dir:{folder}"]
        copying = asyncio.create_task(_run([*self.skopeo, *command], self.reference, is_pulling=True))
        try:
            await _watch(copying, folder, size, self.reference, report)
        finally:
            copying.cancel()
            await asyncio.wait([copying])
        if isinstance(self.reference, LocalImage) and await self.resolve() != resolved:
            message = f"{self.reference} changed while it was read."
            raise refusals.try_again("image_changed", message, "Try again once it is written.")

    async def _vet(self, resolved: Resolved) -> int:
        """Refuse what can be refused before any layer is fetched, and return the bytes to expect."""
        variants = documents.parse(documents.Index, resolved.content).variants()
        contents = [await self._manifest(variant.digest) for variant in variants] or [resolved.content]
        manifests = [documents.parse(documents.Manifest, content) for content in contents]
        for manifest in manifests:
            manifest.require_pullable()
        configuration = await self._at(resolved.digest)._inspect("--config")
        documents.require_this_platform([documents.parse(documents.Configuration, configuration)])
        return manifests[0].size

    def _at(self, digest: str) -> "Source":
        """Pin the source to a digest, since a tag may move. skopeo cannot name a local image by digest."""
        if isinstance(self.reference, LocalImage):
            return self
        return replace(self, reference=replace(self.reference, digest=digest))

    async def _manifest(self, digest: str) -> bytes:
        if isinstance(self.reference, LocalImage):
            return await asyncio.to_thread(layouts.read_manifest, self.reference.path, digest)
        return (await self._at(digest).resolve()).content

    async def _inspect(self, *options: str) -> bytes:
        # A large archive takes a while to search, but a silent registry is as good as none.
        patience = [f"--command-timeout={_ANSWER_SECONDS}s"] * isinstance(self.reference, RegistryImage)
        command = [*patience, "inspect", "--raw", *options, *self._arguments("--")]
        return await _run([*self.skopeo, *command], self.reference, is_pulling=False)

    def _arguments(self, prefix: str) -> list[str]:
        if isinstance(self.reference, LocalImage):
            return [str(self.reference)]
        # Elsewhere the host's registries.conf decides, and by default demands TLS.
        plain_http = [f"{prefix}tls-verify=false"] * self.reference.is_on_loopback
        return [f"{prefix}authfile={self.auth_file}", *plain_http, f"docker://{self.reference}"]


async def _watch(
    copying: asyncio.Task[bytes], folder: Path, expected: int, reference: Reference, report: Report
) -> None:
    """Report progress and end a stalled pull. skopeo shows progress only to terminals, and waits for ever."""
    size = 0
    grew_at = time.monotonic()
    while not (await asyncio.wait([copying], timeout=0.5))[0]:
        if (current := await asyncio.to_thread(_bytes_in, folder)) != size:
            size = current
            grew_at = time.monotonic()
            refusals.require_size(size)
            report(f"pulling {reference}, {size / 1e6:.1f} of {max(size, expected) / 1e6:.1f} MB")
        elif isinstance(reference, RegistryImage) and time.monotonic() - grew_at > STALL_SECONDS:
            raise errors.interrupted(reference, f"nothing arrived for {STALL_SECONDS:.0f} s.")
    copying.result()


def _bytes_in(folder: Path) -> int:
    total = 0
    for path in folder.iterdir():
        # A finished blob is renamed.
        with contextlib.suppress(FileNotFoundError):
            total += path.stat().st_size
    return total


async def _run(command: list[str], reference: Reference, *, is_pulling: bool) -> bytes:
    process = await asyncio.create_subprocess_exec(
        *command,
        stdin=asyncio.subprocess.DEVNULL,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.PIPE,
        # Older versions go on to Docker's own file, whatever file they are given.
        env=os.environ | {"DOCKER_CONFIG": "/nonexistent"},
        start_new_session=True,
    )
    try:
        stdout, stderr = await process.communicate()
    except asyncio.CancelledError:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        await process.wait()
        raise
    if process.returncode:
        raise errors.explain(reference, stderr.decode(errors="replace"), is_pulling=is_pulling)
    return stdout
