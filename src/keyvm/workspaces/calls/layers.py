"""Taking changes out of one guest and giving them to another. On the way they are bytes that nobody reads."""

import asyncio
import contextlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import cast

from pydantic import BaseModel, Field

from keyvm.common.errors import KeyvmError
from keyvm.protocol import methods
from keyvm.protocol.layers import MOST_NAMED_CONFLICTS
from keyvm.protocol.link import Stream, StreamClosedError
from keyvm.protocol.messages import Fields, send
from keyvm.runtimes.connection import AgentConnection, receive_answer
from keyvm.store.blobs import Blobs
from keyvm.workspaces.machine.disk_space import require_disk_space

_CHUNK_BYTES = 256 * 1024
_MAX_BYTES = 64 << 30
# A guest says nothing while it looks at every file.
_SILENCE_SECONDS = 1800
_FINDS_FILES_SINCE = 3


class _Pipe(BaseModel):
    path: str = Field(max_length=8192)
    mode: int
    uid: int
    gid: int
    mtime_ns: int


class _Pipes(BaseModel):
    pipes: list[_Pipe] = Field(max_length=100_000)


class _OpenFile(BaseModel):
    path: str = Field(max_length=8192)
    inode: int


class _OpenFiles(BaseModel):
    files: list[_OpenFile] = Field(max_length=100_000)


class Layer(BaseModel):
    blob: str = ""
    written_files: int = 0
    written_dirs: int = 0
    removed: int = 0
    written_bytes: int = 0
    leftover_killed: int = 0
    excluded_paths: list[str] = Field([], max_length=10_000)


class Applied(BaseModel):
    conflicts: int = 0
    conflict_paths: list[str] = Field([], max_length=MOST_NAMED_CONFLICTS)


def finds_conflicts(agent: AgentConnection) -> bool:
    return agent.agent_version >= _FINDS_FILES_SINCE


async def find_pipes(agent: AgentConnection) -> list[methods.Pipe]:
    """Return the named pipes that a copy of the disk would lack, on a runtime without `pipes_on_disk`."""
    if agent.agent_version < _FINDS_FILES_SINCE:
        return []
    async with asyncio.timeout(_SILENCE_SECONDS):
        found = _Pipes.model_validate((await agent.call(methods.PIPES_FIND({}))).fields)
    return [cast(methods.Pipe, pipe.model_dump()) for pipe in found.pipes]


async def make_pipes(agent: AgentConnection, pipes: Sequence[methods.Pipe]) -> None:
    if pipes:
        async with asyncio.timeout(_SILENCE_SECONDS):
            await agent.call(methods.PIPES_MAKE({"pipes": pipes}))


async def find_open_files(agent: AgentConnection) -> list[methods.OpenFile]:
    """Return the files that the guest's processes can write to, for the mark in a copy of its disk."""
    if agent.agent_version < _FINDS_FILES_SINCE:
        return []
    async with asyncio.timeout(_SILENCE_SECONDS):
        found = _OpenFiles.model_validate((await agent.call(methods.LAYERS_FIND_OPEN_FILES({}))).fields)
    return [{"path": file.path, "inode": file.inode} for file in found.files]


async def mark(
    agent: AgentConnection, without: Sequence[str] = (), open_files: Sequence[methods.OpenFile] = ()
) -> None:
    async with asyncio.timeout(_SILENCE_SECONDS):
        await agent.call(methods.LAYERS_MARK({"without": without, "open_files": open_files}))


async def export(
    agent: AgentConnection,
    blobs: Blobs,
    without: Sequence[str] = (),
    through: Sequence[str] = (),
    *,
    with_fingerprints: bool = False,
) -> Layer:
    """End every process, and store the changes since the mark, also in the mounts in `through`."""
    async with asyncio.timeout(_SILENCE_SECONDS):
        killed = (await agent.call(methods.SERVICES_OTHERS({"kill": True}))).fields.get("count")
    scope: methods.LayerScope = {
        "without": without,
        "through": through,
        "with_fingerprints": with_fingerprints,
    }
    async with agent.open_call(methods.LAYERS_EXPORT(scope)) as stream:
        blob, summary = await _store(stream, blobs)
    return Layer.model_validate(summary | {"blob": blob, "leftover_killed": killed})


async def store_matches(agent: AgentConnection, blobs: Blobs, patterns: list[str]) -> str:
    """Store an archive of the files that match, and return its blob."""
    async with agent.open_call(methods.FILES_MATCHES({"patterns": patterns})) as stream:
        async with asyncio.timeout(_SILENCE_SECONDS):
            await receive_answer(stream)
        return (await _store(stream, blobs))[0]


async def _store(stream: Stream, blobs: Blobs) -> tuple[str, Fields]:
    """Store a stream's bytes, and return their blob with the fields of the message that ends them."""
    with blobs.batch() as batch:
        with contextlib.closing(batch.draft()) as draft:
            while True:
                async with asyncio.timeout(_SILENCE_SECONDS):
                    answer = await receive_answer(stream)
                if not answer.data:
                    break
                require_disk_space(blobs.drafts)
                draft.write(answer.data)
                if draft.size > _MAX_BYTES:
                    message = f"The changes have more than {_MAX_BYTES >> 30} GiB."
                    raise KeyvmError(
                        "payload_too_large", message, reason="layer_too_large", hint="Use a volume."
                    )
        await asyncio.to_thread(batch.commit)
    return draft.name, answer.fields


def chunks_of(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        yield from iter(lambda: file.read(_CHUNK_BYTES), b"")


async def apply(agent: AgentConnection, archive: Iterable[bytes], fields: methods.ApplyLayer) -> Applied:
    """Apply an archive and sync the guest's disk. A refusal has `applied_entries`."""
    async with agent.open_call(methods.LAYERS_APPLY(fields)) as stream:
        # If the guest stops early, its answer says why.
        with contextlib.suppress(StreamClosedError):
            for chunk in itertools.chain(filter(None, archive), [b""]):
                async with asyncio.timeout(_SILENCE_SECONDS):
                    await send(stream, {}, chunk)
        async with asyncio.timeout(_SILENCE_SECONDS):
            return Applied.model_validate((await receive_answer(stream)).fields)
