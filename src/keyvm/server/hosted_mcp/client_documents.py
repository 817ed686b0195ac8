"""Fetching the metadata of an OAuth client whose id is a URL. Anyone can name one, so it is a stranger's."""

import asyncio
import json
import ssl
from typing import Any

import httpx

from keyvm.resources.egress import settings, this_host
from keyvm.resources.egress.dialer import Dialler
from keyvm.resources.egress.policy import parse_host
from keyvm.resources.egress.refusals import DeniedError

_MAX_ID_CHARACTERS = 500
_MAX_BYTES = 16 * 1024
_SECONDS = 10


def is_document_url(client_id: str) -> bool:
    return client_id.startswith("https://")


class ClientDocuments:
    def __init__(self) -> None:
        self._dialler = Dialler(settings.permitted_ranges(), this_host.listening_ports())
        self._tls = ssl.create_default_context(cadata=settings.trusted_certificates().decode() or None)

    async def fetch(self, client_id: str) -> dict[str, Any] | None:
        """Return the document, or None. No cause is given, since that would map the host's network."""
        try:
            async with asyncio.timeout(_SECONDS):
                document = json.loads(await self._read(client_id))
        except (DeniedError, httpx.HTTPError, httpx.InvalidURL, OSError, ValueError, RecursionError):
            return None
        return document if isinstance(document, dict) and document.get("client_id") == client_id else None

    async def _read(self, client_id: str) -> bytes:
        url = httpx.URL(client_id)
        if len(client_id) > _MAX_ID_CHARACTERS or url.path == "/" or url.fragment or url.userinfo:
            raise ValueError(client_id)
        host = parse_host(url.host)
        found = await self._dialler.resolve(host)
        if not (addresses := self._dialler.judge(host, found, url.port or 443, is_mirror=False)):
            raise ValueError(client_id)
        # The request goes to the address that was judged, and follows no redirect.
        target = url.copy_with(host=str(addresses[0]))
        headers = {"Host": url.netloc.decode(), "Accept": "application/json", "Accept-Encoding": "identity"}
        content = b""
        async with (
            httpx.AsyncClient(verify=self._tls, trust_env=False) as client,
            client.stream("GET", target, headers=headers, extensions={"sni_hostname": str(host)}) as answer,
        ):
            async for part in answer.raise_for_status().aiter_raw():
                if len(content := content + part) > _MAX_BYTES:
                    raise ValueError(client_id)
        return content
