"""The hosts that package installs need, as the host's own package managers and their indexes name them."""

import asyncio
import contextlib
import json
import logging
import os
import re
import subprocess
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from urllib.parse import urljoin, urlsplit

import httpx

from keyvm.resources.egress.dialer import HOST_ALIAS, is_host_alias
from keyvm.resources.egress.policy import Host, parse_host
from keyvm.runtimes.images.debian.sources import debian_sources

_URL = re.compile(r"https?://[^\s'\"\\]+")
_LINK = re.compile(r'href="([^"]+)"')
_TOOL_SECONDS = 20
_INDEX_SECONDS = 10
_RETRY_SECONDS = 30
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Configuration:
    """The registries' URLs, which may hold passwords. For pip and npm, the first is the main one."""

    apt: list[str]
    pip: list[str]
    npm: list[str]

    def __repr__(self) -> str:
        return "Configuration(...)"


class Registries:
    """The host's package registries. Nothing is read or fetched until a workspace needs it."""

    def __init__(self, certificates: bytes) -> None:
        self._certificates = certificates
        self._configuration: Configuration | None = None
        self._configuring = asyncio.Lock()
        self._ports: defaultdict[Host, set[int]] = defaultdict(set)
        self._indexing = asyncio.Lock()
        self._index_again_at = 0.0

    async def _configured(self) -> Configuration:
        async with self._configuring:
            if not self._configuration:
                readers = (_apt_sources, _pip_indexes, _npm_registries)
                urls = await asyncio.gather(*map(asyncio.to_thread, readers))
                self._configuration = Configuration(*urls)
                self._add(_places_of(url for some in urls for url in some))
            return self._configuration

    async def variables(self) -> dict[str, str]:
        """Return the environment variables that point a guest's pip, uv and npm at the host's indexes."""
        configuration = await self._configured()
        variables = dict(zip(["NPM_CONFIG_REGISTRY"], map(_for_guest, configuration.npm), strict=False))
        if indexes := [_for_guest(url) for url in configuration.pip]:
            plain = (urlsplit(url).netloc for url in indexes if url.startswith("http:"))
            variables["PIP_INDEX_URL"] = variables["UV_DEFAULT_INDEX"] = indexes[0]
            variables["PIP_EXTRA_INDEX_URL"] = " ".join(indexes[1:])
            variables["PIP_TRUSTED_HOST"] = " ".join(plain)
        return {name: value for name, value in variables.items() if value}

    async def hosts(self, wanted: Host | None = None) -> set[Host]:
        """Return the registries' hosts. If `wanted` is known already, do not wait to find the rest."""
        configuration = await self._configured()
        if wanted not in self._ports:
            async with self._indexing:
                if time.monotonic() >= self._index_again_at:
                    links, complete = await asyncio.to_thread(
                        _download_links, configuration, self._certificates
                    )
                    # An index may name other servers, but only the operator may name this host.
                    self._add(place for place in _places_of(links) if _names_another_host(place[0]))
                    self._index_again_at = float("inf") if complete else time.monotonic() + _RETRY_SECONDS
        return set(self._ports)

    def _add(self, places: Iterable[tuple[Host, int]]) -> None:
        for host, port in places:
            self._ports[host].add(port)

    def is_mirror(self, host: Host, port: int | None) -> bool:
        """Tell whether the host is a known mirror on this port, or on any port if none is given."""
        return host in self._ports and (port is None or port in self._ports[host])


def _output(*command: str) -> str:
    """Return a tool's output, or "" if it is missing. In /, no project's configuration applies."""
    env = os.environ | {"COLUMNS": "1000", "LC_ALL": "C.UTF-8"}
    env["PATH"] = f"{os.environ.get('PATH', os.defpath)}:/usr/sbin:/sbin"
    try:
        return subprocess.run(
            command,
            cwd="/",
            env=env,
            input="",
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            errors="replace",
            timeout=_TOOL_SECONDS,
        ).stdout
    except (OSError, subprocess.TimeoutExpired):
        return ""


def _apt_sources() -> list[str]:
    own = _output("apt-get", "indextargets", "--no-release-info", "--format", "$(REPO_URI)")
    return [*_URL.findall(own), *(source.url for source in debian_sources())]


def _pip_indexes() -> list[str]:
    settings = _output("pip3", "config", "list")
    # Only the help shows the built-in default.
    default = re.findall(
        r"--index-url <url>.*?\(default\s+(\S+?)\)", _output("pip3", "install", "--help"), re.S
    )

    def configured(name: str) -> list[str]:
        values = (
            re.findall(rf"^{part}\.{name}=(.*)", settings, re.M) for part in (":env:", "install", "global")
        )
        return next(filter(None, values), [])

    main = configured("index-url") or default[:1]
    return _URL.findall(" ".join([*main, *configured("extra-index-url")]))


def _npm_registries() -> list[str]:
    try:
        settings = json.loads(_output("npm", "config", "list", "--json", "--no-update-notifier"))
    except ValueError:
        return []
    scoped = (value for name, value in settings.items() if name.endswith(":registry"))
    return _URL.findall(" ".join(map(str, [settings.get("registry"), *scoped])))


def _download_links(configuration: Configuration, certificates: bytes) -> tuple[list[str], bool]:
    """Return the URLs from which each index serves pip or npm, and whether every index answered."""
    trust = httpx.create_ssl_context(trust_env=False)
    if certificates:
        trust.load_verify_locations(cadata=certificates.decode())
    pages = [f"{index.rstrip('/')}/pip/" for index in configuration.pip]
    pages += [f"{registry.rstrip('/')}/npm/latest" for registry in configuration.npm]
    links = []
    complete = True
    for page in pages:
        try:
            with httpx.Client(verify=trust, follow_redirects=True, timeout=_INDEX_SECONDS) as client:
                links += _links_from(client, page)
        except (httpx.HTTPError, httpx.InvalidURL, ValueError, ImportError) as error:
            # The error's text could quote a password.
            _log.warning("the index at %s was not read: %s", urlsplit(page).hostname, type(error).__name__)
            complete = False
    return links, complete


def _links_from(client: httpx.Client, page: str) -> list[str]:
    answer = client.get(page, headers={"Accept": "text/html" if page.endswith("/") else "application/json"})
    # A private index may want a login, or lack this package.
    if answer.is_client_error:
        return []
    answer.raise_for_status()
    found = (
        _LINK.findall(answer.text)
        if page.endswith("/")
        else [answer.json().get("dist", {}).get("tarball", "")]
    )
    files = [
        urljoin(str(answer.url), link) for link in found if re.search(r"\.(whl|tar\.gz|tgz)(#|\?|$)", link)
    ]
    # A mirror may pass downloads on to a storage service.
    downloads = [client.head(files[-1])] if files else []
    return [*files, *(str(step.url) for last in (answer, *downloads) for step in (*last.history, last))]


def _places_of(urls: Iterable[str]) -> Iterator[tuple[Host, int]]:
    for url in urls:
        with contextlib.suppress(ValueError):
            parts = urlsplit(_for_guest(url))
            yield parse_host(parts.hostname or ""), parts.port or (443 if parts.scheme == "https" else 80)


def _names_another_host(host: Host) -> bool:
    return isinstance(host, str) and not is_host_alias(host) and not host.endswith("localhost")


def _for_guest(url: str) -> str:
    """Return the URL without credentials, and with the guest's name for the host's loopback."""
    parts = urlsplit(url)
    place = re.sub(r"^(localhost|127\.0\.0\.1)(?=:|$)", HOST_ALIAS, parts.netloc.rpartition("@")[2])
    return f"{parts.scheme}://{place}{parts.path}"
