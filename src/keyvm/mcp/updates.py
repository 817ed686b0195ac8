"""Warns when the daemon is newer than this server. Only the daemon is asked."""

import logging
import re

from keyvm.client import AsyncClient, KeyvmError
from keyvm.common.version import VERSION
from keyvm.mcp.invocation import deadline

log = logging.getLogger(__name__)

_ANSWER_SECONDS = 3


def _release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"[0-9]+", version)[:3]]


async def check_for_update(client: AsyncClient) -> None:
    try:
        # Starting a local daemon takes longer than the deadline, and must not be interrupted.
        await client._transport.endpoint()
        with deadline(_ANSWER_SECONDS):
            versions = await client.client_versions()
    except KeyvmError as error:
        log.debug("update check failed: %s", error.message)
        return
    for known in versions.clients:
        if known.package != "keyvm":
            continue
        fields = known.model_dump(exclude={"ecosystem"}) | {"current": VERSION}
        if _release(VERSION) < _release(known.minimum_supported):
            log.warning(
                "the daemon no longer supports this version",
                extra={"fields": fields | {"status": "unsupported"}},
            )
        elif _release(VERSION) < _release(known.latest):
            log.warning("an update is available", extra={"fields": fields | {"status": "outdated"}})
        else:
            log.debug("up to date", extra={"fields": fields})
