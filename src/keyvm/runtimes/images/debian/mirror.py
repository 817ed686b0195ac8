"""Downloading from Debian's mirrors, which are not trusted.

Debian signs a release file, which has the hash of each list, and a list has the hash of each package.
"""

import asyncio
import contextlib
import email.utils
import hashlib
import lzma
import re
import tempfile
from collections.abc import AsyncIterator, Sequence
from datetime import UTC, datetime
from pathlib import Path
from urllib.parse import urlsplit

import httpx
import pysequoia

from keyvm.common.errors import KeyvmError
from keyvm.runtimes.host.architecture import this_architecture
from keyvm.runtimes.host.files import fsync, use
from keyvm.runtimes.images.debian.index import Index, Package, read_fields
from keyvm.runtimes.images.debian.sources import Source, debian_sources
from keyvm.runtimes.images.store import Report

# These are the public keys of Debian 13's archive, from the package debian-archive-keyring.
_KEYS = Path(__file__).with_name("keys.asc")
_MAX_RELEASE_BYTES = 16 << 20
_ATTEMPTS = 4
_AT_ONCE = 4
_SILENCE_SECONDS = 30


def _failure(url: str, problem: str, reason: str) -> KeyvmError:
    # The URL may hold a password.
    parts = urlsplit(url)
    return KeyvmError(
        "dependency_unavailable",
        f"The Debian mirror {parts.hostname} {problem}: {parts.path}",
        reason=reason,
        hint="Check the network and this computer's clock, or set KEYVM_DEBIAN_MIRROR to another mirror.",
        retryable=True,
    )


class Mirror:
    """Use `open_mirror` to get one. Each download is kept in `folder`, named by its hash."""

    def __init__(self, http: httpx.AsyncClient, folder: Path, report: Report) -> None:
        self._http = http
        self._folder = folder
        self._report = report

    async def _get(self, url: str, most_bytes: int) -> bytes:
        for attempt in range(_ATTEMPTS):
            await asyncio.sleep(attempt**2 / 2)
            try:
                async with self._http.stream("GET", url) as response:
                    problem = f"answered {response.status_code}"
                    if response.is_success:
                        content = bytearray()
                        async for chunk in response.aiter_bytes():
                            content += chunk
                            if len(content) > most_bytes:
                                raise _failure(url, "sent too large a file", "mirror_not_verified")
                        return bytes(content)
                    if response.is_client_error and response.status_code != 429:
                        raise _failure(url, problem, "mirror_lacks_file")
            except httpx.RequestError as error:
                problem = f"could not be reached ({type(error).__name__})"
        raise _failure(url, problem, "mirror_unreachable")

    async def _download(self, url: str, sha256: str, size: int) -> Path:
        def keep(content: bytes) -> None:
            if hashlib.sha256(content).hexdigest() != sha256:
                raise _failure(url, "sent a file that does not match its hash", "mirror_not_verified")
            self._folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=self._folder) as scratch:
                (draft := Path(scratch, "draft")).write_bytes(content)
                fsync(draft)
                draft.rename(path)

        if not use(path := self._folder / sha256):
            await asyncio.to_thread(keep, await self._get(url, size))
        return path

    async def _release(self, source: Source) -> dict[str, str]:
        url = f"{source.url}/dists/{source.suite}/InRelease"
        signed = await self._get(url, _MAX_RELEASE_BYTES)
        try:
            verified = pysequoia.verify(signed, lambda _: pysequoia.Cert.split_file(str(_KEYS)))
        except RuntimeError:
            raise _failure(url, "sent a file without Debian's signature", "mirror_not_verified") from None
        release = read_fields(bytes(verified.bytes or b"").decode())
        if release.get("Codename") != source.suite:
            raise _failure(url, "sent the file of another suite", "mirror_not_verified")
        # An old list would hide security fixes.
        if (end := release.get("Valid-Until")) and email.utils.parsedate_to_datetime(end) < datetime.now(UTC):
            raise _failure(url, f"sent a file that expired on {end}", "mirror_out_of_date")
        return release

    async def _list(self, source: Source) -> bytes:
        release = await self._release(source)
        folder = f"main/binary-{this_architecture().debian}"
        ((sha256, size),) = re.findall(
            rf" (\w+) +(\d+) {folder}/Packages\.xz$", release["SHA256"], re.MULTILINE
        )
        place = f"{source.url}/dists/{source.suite}/{folder}"
        try:
            # Under its hash, the list is still the signed one while the mirror is being updated.
            packed = await self._download(f"{place}/by-hash/SHA256/{sha256}", sha256, int(size))
        except KeyvmError as error:
            if error.reason != "mirror_lacks_file":
                raise
            packed = await self._download(f"{place}/Packages.xz", sha256, int(size))
        return await asyncio.to_thread(lambda: lzma.decompress(packed.read_bytes()))

    async def read_index(self) -> tuple[Index, list[Source]]:
        """Return today's packages, and the sources that the mirror has."""
        self._report("reading the lists of packages")
        lists = {}
        for source in debian_sources():
            try:
                lists[source] = await self._list(source)
            except KeyvmError as error:
                if not source.is_optional or error.reason != "mirror_lacks_file":
                    raise
                self._report(f"going on without {source.suite}, which the mirror lacks")
        index = await asyncio.to_thread(Index, [(source.url, content) for source, content in lists.items()])
        return index, list(lists)

    async def fetch(self, packages: Sequence[Package]) -> dict[Package, Path]:
        sizes = {one: int(one.fields["Size"]) for one in packages}
        files: dict[Package, Path] = {}
        pending = iter(packages)

        async def work() -> None:
            for one in pending:
                url = f"{one.mirror}/{one.fields['Filename']}"
                files[one] = await self._download(url, one.fields["SHA256"], sizes[one])
                done = sum(sizes[one] for one in files) / sum(sizes.values())
                self._report(
                    f"downloading {sum(sizes.values()) >> 20} MiB of packages, {int(done * 10) * 10}%"
                )

        try:
            async with asyncio.TaskGroup() as tasks:
                for _ in range(_AT_ONCE):
                    tasks.create_task(work())
        except ExceptionGroup as group:
            raise group.exceptions[0] from None
        return {one: files[one] for one in packages}


@contextlib.asynccontextmanager
async def open_mirror(downloads: Path, report: Report) -> AsyncIterator[Mirror]:
    http = await asyncio.to_thread(httpx.AsyncClient, follow_redirects=True, timeout=_SILENCE_SECONDS)
    async with http:
        yield Mirror(http, downloads, report)
