"""The user's Docker logins, as a file for skopeo, which cannot read a `credsStore` or a BOM by itself."""

import asyncio
import base64
import codecs
import contextlib
import json
import os
import subprocess
from collections.abc import AsyncIterator
from pathlib import Path

from pydantic import Field, ValidationError

from keyvm.common.errors import KeyvmError
from keyvm.runtimes.images.oci.documents import GoJson
from keyvm.runtimes.images.oci.references import Reference, RegistryImage

_DEFAULT_REGISTRY = "docker.io"
_HELPER_SECONDS = 60


class _Entry(GoJson):
    auth: str = ""
    identitytoken: str = ""


class _DockerConfig(GoJson):
    # With a store, `docker login` leaves an empty entry here, under the name that the store knows.
    auths: dict[str, _Entry] = Field({})
    store: str = Field("", alias="credsstore")
    helpers: dict[str, str] = Field({}, alias="credhelpers")


class _Answer(GoJson):
    username: str
    secret: str


def unreadable() -> KeyvmError:
    """Return an error that quotes nothing, since a helper's output or a broken file may hold the secret."""
    return KeyvmError(
        "dependency_unavailable",
        "Your Docker credentials could not be read.",
        reason="image_credentials_unreadable",
        hint="Check Docker's config.json, and that its credential helper is unlocked and on PATH.",
    )


@contextlib.asynccontextmanager
async def auth_file(reference: Reference) -> AsyncIterator[str]:
    """Yield the path of a file of logins that exists only in memory."""
    logins = await asyncio.to_thread(_logins, reference) if isinstance(reference, RegistryImage) else {}
    with open(os.memfd_create("logins"), "w") as file:
        json.dump({"auths": {host: entry.model_dump() for host, entry in logins.items()}}, file)
        file.flush()
        yield f"/proc/{os.getpid()}/fd/{file.fileno()}"


def _registry_of(server: str) -> str:
    host = server.lower().rpartition("://")[2].partition("/")[0]
    return _DEFAULT_REGISTRY if host == f"index.{_DEFAULT_REGISTRY}" else host


def _logins(image: RegistryImage) -> dict[str, _Entry]:
    """Return the logins for all registries, since the host may name another as this one's mirror."""
    registry = _registry_of(image.host or _DEFAULT_REGISTRY)
    try:
        config = _read_config()
        logins = {_registry_of(server): entry for server, entry in config.auths.items() if entry.auth}
        helpers = [*config.helpers.items(), *((server, config.store) for server in config.auths)]
        server, helper = next((pair for pair in helpers if _registry_of(pair[0]) == registry), ("", ""))
        if helper and (entry := _ask(helper, server)):
            logins[registry] = entry
    except (OSError, ValueError, subprocess.TimeoutExpired, ValidationError):
        raise unreadable() from None
    return logins


def _read_config() -> _DockerConfig:
    path = Path(os.environ.get("DOCKER_CONFIG") or Path.home() / ".docker", "config.json")
    content = path.read_bytes().removeprefix(codecs.BOM_UTF8).strip() if path.exists() else b""
    return _DockerConfig.model_validate_json(content or b"{}")


def _ask(helper: str, server: str) -> _Entry | None:
    command = [f"docker-credential-{helper}", "get"]
    result = subprocess.run(command, input=server.encode(), capture_output=True, timeout=_HELPER_SECONDS)
    if result.returncode and b"credentials not found" in result.stdout:
        return None
    answer = _Answer.model_validate_json(result.stdout)
    auth = base64.b64encode(f"{answer.username}:{answer.secret}".encode()).decode()
    return _Entry(auth=auth, identitytoken=answer.secret if answer.username == "<token>" else "")
