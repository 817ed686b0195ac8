"""The three ways to name an image."""

import contextlib
import ipaddress
import os
import re
from dataclasses import dataclass
from pathlib import Path

from keyvm.common.errors import KeyvmError
from keyvm.runtimes.images.oci import refusals

_WORD = r"[a-z0-9]+(?:(?:[._]|__|-+)[a-z0-9]+)*"
_HOST = re.compile(r"(?P<name>[A-Za-z0-9][A-Za-z0-9.-]*|\[[0-9A-Fa-f:]+\])(?::[0-9]{1,5})?")
_IN_REGISTRY = re.compile(
    rf"(?P<repository>{_WORD}(?:/{_WORD})*)(?::(?P<tag>\w[\w.-]{{0,127}}))?(?:@(?P<digest>sha256:[0-9a-f]{{64}}))?",
    re.ASCII,
)
_FORMS = "Write NAME[:TAG], HOST[:PORT]/NAME[@sha256:DIGEST], oci:/FOLDER[:TAG] or docker-archive:/FILE."


@dataclass(frozen=True)
class RegistryImage:
    # This is None for Docker's default registry.
    host: str | None
    repository: str
    tag: str
    digest: str | None

    def __str__(self) -> str:
        name = f"{self.host}/{self.repository}" if self.host else self.repository
        return f"{name}@{self.digest}" if self.digest else f"{name}:{self.tag}"

    @property
    def is_on_loopback(self) -> bool:
        match = _HOST.fullmatch(self.host or "")
        name = match["name"].strip("[]") if match else ""
        with contextlib.suppress(ValueError):
            return ipaddress.ip_address(name).is_loopback
        return name == "localhost"


@dataclass(frozen=True)
class LocalImage:
    transport: str
    path: Path
    # This chooses among several images in one layout or archive.
    name: str

    def __str__(self) -> str:
        return f"{self.transport}:{self.path}" + (f":{self.name}" if self.name else "")


Reference = RegistryImage | LocalImage


def parse_reference(text: str) -> Reference:
    transport, colon, location = text.partition(":")
    if colon and transport in ("oci", "docker-archive"):
        drive, rest = os.path.splitdrive(location)
        path, _, name = rest.partition(":")
        path = drive + path
        if not os.path.isabs(path):
            message = f"The path after {transport}: must be absolute."
            raise refusals.unusable("invalid_image_reference", message, _FORMS)
        return LocalImage(transport, Path(path), name)
    rest = text.removeprefix("docker://")
    first, slash, remainder = rest.partition("/")
    host = first.lower() if slash and ("." in first or ":" in first or first.lower() == "localhost") else None
    match = _IN_REGISTRY.fullmatch(remainder if host else rest)
    if not match or (host and not _HOST.fullmatch(host)):
        raise _invalid(text)
    return RegistryImage(host, match["repository"], match["tag"] or "latest", match["digest"])


def _invalid(text: str) -> KeyvmError:
    # What precedes an @ may be a password.
    subject = "That" if "@" in text else repr(text)
    hint = f"{_FORMS} Names are in lower case, and credentials come from `docker login`."
    return refusals.unusable("invalid_image_reference", f"{subject} is not an image reference.", hint)
