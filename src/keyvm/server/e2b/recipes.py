"""The steps of an E2B template as a Dockerfile and its context, which keyvm can build."""

import json
import re
import shlex
import tarfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from keyvm.common.errors import KeyvmError
from keyvm.server.e2b.errors import unsupported
from keyvm.server.e2b.making import DEFAULT_TEMPLATES, slug_of
from keyvm.server.e2b.wire import Wire

MAX_CONTEXT_BYTES = 5 << 30
_MAX_ENTRIES = 200_000
_READY_SECONDS = 600
_WORD = re.compile(r"[\w.:/@+-]+", re.ASCII)
# E2B gives every image this user, as whom steps and commands run unless they name another.
_ADD_USER = "id user >/dev/null 2>&1 || useradd --create-home --shell /bin/bash user"


class Step(Wire):
    type: Literal["RUN", "COPY", "ENV", "WORKDIR", "USER"]
    args: list[str] = Field(min_length=1)
    files_hash: str | None = Field(None, pattern=r"^[0-9a-f]{1,128}$")
    force: bool | None = None
    # These three have told the SDK how to upload the files.
    force_upload: bool | None = None
    resolve_symlinks: bool | None = None
    gzip: bool | None = None


class Plan(Wire):
    from_image: str | None = None
    from_template: str | None = None
    force: bool = False
    steps: list[Step] = Field([], max_length=150)
    start_cmd: str | None = None
    ready_cmd: str | None = None


def _word(text: str) -> str:
    if not _WORD.fullmatch(text):
        raise KeyvmError("bad_request", f"{text[:100]!r} is no valid name.", hint="Correct the template.")
    return text


def _quoted(text: str) -> str:
    """Quote a value for a Dockerfile. As on E2B, the variables in it are expanded."""
    if set(text) & set("\r\n\0"):
        raise unsupported("A line break in a template's variable or folder")
    return '"' + re.sub(r'(["\\])', r"\\\1", text) + '"'


def _run(script: str, user: str) -> Iterator[str]:
    yield f"USER {user}"
    yield f"RUN {json.dumps(['/bin/bash', '-l', '-c', script])}"


def _lines(plan: Plan) -> Iterator[str]:
    image = None if plan.from_template else plan.from_image
    if image and image.removesuffix(":latest") not in DEFAULT_TEMPLATES:
        yield f"FROM {_word(image)}"
        yield from _run(_ADD_USER, "root")
        yield "WORKDIR /home/user"
    else:
        yield f"FROM {_word(slug_of(plan.from_template or 'default'))}"
    user = "user"
    for number, step in enumerate(plan.steps):
        first, second, third, fourth, *_ = *step.args, "", "", ""
        if step.type == "RUN":
            yield from _run(first, _word(second or user))
        elif step.type == "USER":
            user = _word(first)
            yield from _run(
                f"id {user} >/dev/null 2>&1 || useradd --create-home --shell /bin/bash {user}", "root"
            )
        elif step.type == "WORKDIR":
            yield from _run(
                f"[ -d {shlex.quote(first)} ] || install -d -o {user} -- {shlex.quote(first)}", "root"
            )
            yield f"WORKDIR {_quoted(first)}"
        elif step.type == "ENV":
            pairs = zip(step.args[::2], [*step.args[1::2], ""], strict=False)
            yield "ENV " + " ".join(f"{_word(name)}={_quoted(value)}" for name, value in pairs)
        else:
            flags = f"--chown={_word(third or user)}" + (f" --chmod={_word(fourth)}" if fourth else "")
            yield f"COPY {flags} {json.dumps([f'{number}/{first}', second])}"
    yield f"USER {user}"


def recipe_of(plan: Plan, limits: dict[str, Any]) -> dict[str, Any]:
    """Return the recipe. Each COPY takes its files from the context's folder that has the step's number."""
    settings: dict[str, Any] = {"defaults": {"limits": limits}} if limits else {}
    ready = {"command": plan.ready_cmd, "timeout_seconds": _READY_SECONDS} if plan.ready_cmd else None
    if plan.start_cmd:
        # A service that ends is started again, and E2B runs a start command once.
        service = {"run": f"bash -c {shlex.quote(plan.start_cmd)} && exec sleep infinity"}
        settings["services"] = {"start": service | ({"ready": ready} if ready else {})}
    elif plan.ready_cmd:
        wait = f"until bash -c {shlex.quote(plan.ready_cmd)}; do sleep 1; done"
        settings["start"] = [{"name": "ready", "when": "boot", "run": wait}]
    return {"dockerfile": {"text": "\n".join(_lines(plan))}, "settings": settings}


def merge(uploads: dict[int, Path], target: Path) -> None:
    """Write one archive of the uploads, each in its step's folder. Nothing is unpacked here."""
    entries = size = 0
    try:
        with tarfile.open(target, "w") as merged:
            for number, upload in uploads.items():
                with tarfile.open(upload, "r|*") as archive:
                    for entry in archive:
                        entries += 1
                        size += entry.size
                        if entries > _MAX_ENTRIES or size > MAX_CONTEXT_BYTES:
                            message = f"A template's files may have 5 GiB and {_MAX_ENTRIES:,} entries."
                            raise KeyvmError("payload_too_large", message, hint="Copy less.")
                        content = archive.extractfile(entry) if entry.isreg() else None
                        entry.name = f"{number}/{entry.name}"
                        entry.linkname = f"{number}/{entry.linkname}" if entry.islnk() else entry.linkname
                        entry.pax_headers = {}
                        merged.addfile(entry, content)
    except (tarfile.TarError, EOFError, ValueError, OverflowError, zlib.error):
        raise KeyvmError(
            "bad_request", "An upload is not a whole tar archive.", hint="Build again."
        ) from None
