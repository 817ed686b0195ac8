"""Tools that read and change files."""

import base64
from typing import Any

from keyvm.client import AsyncWorkspace, FileContent, KeyvmError
from keyvm.mcp import text
from keyvm.mcp.call import Call, in_workspace
from keyvm.mcp.file_kinds import PICTURES, binary_kind
from keyvm.mcp.results import IMAGES, present
from keyvm.mcp.schema import array, boolean, choice, integer, invalid_arguments, record, string
from keyvm.mcp.tool import ANY_MODE, Fields, tool

_PATH = string("Absolute, or from /home/user.")
_GLOB = string("A glob, as in .gitignore.", longest=256)
_OFFSET = "How many to skip."
_LONGEST_READ = 64 * 1024
_SIGNATURE_BYTES = 8192
_LARGEST_PICTURE = 3 << 20
_MAX_ENTRIES = 10_000
_MAX_MATCHES = 5000
_ENTRY_FIELDS = {"name", "path", "type", "size", "modified_at"}


@tool(
    "read_file",
    "reads",
    modes=ANY_MODE,
    permission="files",
    required={"path": _PATH},
    optional={
        "offset": integer("The byte to start from.", 0, default=0),
        "length": integer("Bytes, up to 65536.", 1, 10 << 20, default=text.BUDGET),
        "encoding": choice("base64 gives any file's bytes.", "utf8", "base64"),
    },
)
@in_workspace
async def read_file(
    workspace: AsyncWorkspace, *, path: str, offset: int, length: int, encoding: str | None = None
) -> Fields:
    """Read a text file, or see a picture. If `truncated`, read on from next_offset."""
    length = min(length, _LONGEST_READ)
    if encoding == "base64":
        file = await workspace.files.read(
            path, offset=offset, length=min(length, max(length, text.BUDGET) * 3 // 4)
        )
        return _piece(path, file, offset + len(file.data), base64.b64encode(file.data).decode()) | {
            "encoding": encoding
        }
    file = await workspace.files.read(
        path, offset=offset, length=max(length + text.LONGEST_CHARACTER, _SIGNATURE_BYTES)
    )
    if not offset and not encoding and (kind := binary_kind(file.data[:_SIGNATURE_BYTES])):
        return present(path=path, size=file.size, revision=file.revision) | await _binary(
            workspace, path, file, *kind
        )
    data = text.fit_start(_whole_characters(file.data, length), max(length, text.BUDGET))
    note = "Bytes that are not valid UTF-8 are shown as U+FFFD. The encoding base64 gets them."
    return _piece(path, file, offset + len(data), text.decode(data)) | present(
        note=None if text.is_utf8(data) else note
    )


def _piece(path: str, file: FileContent, end: int, content: str) -> Fields:
    return present(
        path=path,
        content=content,
        truncated=end < file.size,
        next_offset=end if end < file.size else None,
        size=file.size,
        revision=file.revision,
    )


async def _binary(
    workspace: AsyncWorkspace, path: str, file: FileContent, media_type: str, name: str
) -> Fields:
    why_not = f"This is not UTF-8 text, but {name}."
    if media_type in PICTURES:
        try:
            picture = await workspace.files.picture(path)
            return picture.model_dump(exclude={"data", "format"}) | {IMAGES: [(picture.format, picture.data)]}
        except KeyvmError as error:
            if error.reason not in ("not_a_picture", "guest_feature_unavailable", "not_supported_for_mode"):
                raise
            # A file-first workspace and an older agent cannot scale, so a picture that fits goes as it is.
            if (
                error.reason != "not_a_picture"
                and media_type in PICTURES[:2]
                and file.size <= _LARGEST_PICTURE
            ):
                return {
                    IMAGES: [(media_type.removeprefix("image/"), (await workspace.files.read(path)).data)]
                }
            why_not = error.message
    note = f"{why_not} Use a command on it, read it with the encoding base64, or give the user a file_link."
    return present(binary=True, media_type=media_type or None, note=note)


def _whole_characters(data: bytes, length: int) -> bytes:
    """Up to `length` bytes, or more if the first character needs them."""
    for end in range(length, len(data)):
        if whole := text.without_cut_end(data[:end]):
            return whole
    return data


@tool(
    "write_file",
    "destroys",
    modes=ANY_MODE,
    permission="files",
    required={"path": _PATH, "content": string("Written exactly as given.", 0, 10 << 20)},
    optional={
        "encoding": choice("base64 for binary content.", "utf8", "base64"),
        "append": boolean("Add to the file's end."),
        "create_parents": boolean("Make missing folders.", default=True),
    },
)
@in_workspace
async def write_file(
    workspace: AsyncWorkspace,
    *,
    path: str,
    content: str,
    append: bool,
    create_parents: bool,
    encoding: str = "utf8",
) -> Fields:
    """Create or replace a file in one step. To change part of a file, use edit_file."""
    try:
        data = base64.b64decode("".join(content.split()), validate=True) if encoding == "base64" else content
    except ValueError:
        raise invalid_arguments(("/content", "is not base64")) from None
    written = await workspace.files.write(path, data, append=append, create_parents=create_parents)
    return written.model_dump(include={"path", "bytes_written", "sha256", "revision", "durable"})


@tool(
    "file_link",
    "changes",
    modes=ANY_MODE,
    permission="files",
    required={"path": _PATH},
    optional={
        "upload": boolean("A link to PUT the file to."),
        "ttl_seconds": integer("Default: an hour.", 1, 604_800),
    },
)
@in_workspace
async def file_link(workspace: AsyncWorkspace, *, path: str, **options: Any) -> Fields:
    """Get an expiring link with which the user downloads, or uploads, one file."""
    return (await workspace.files.link(path, **options)).model_dump(mode="json")


@tool(
    "list_files",
    "reads",
    modes=ANY_MODE,
    permission="files",
    required={"path": _PATH},
    optional={
        "limit": integer("The most entries to list.", 1, _MAX_ENTRIES, default=500),
        "offset": integer(_OFFSET, 0, _MAX_ENTRIES - 1, default=0),
    },
)
@in_workspace
async def list_files(workspace: AsyncWorkspace, *, path: str, limit: int, offset: int) -> Fields:
    """List one folder by name, hidden files included. If `truncated`, go on from next_offset."""
    listing = await workspace.files.list(path, limit=min(offset + limit, _MAX_ENTRIES))
    found = [entry.model_dump(mode="json", include=_ENTRY_FIELDS) for entry in listing.entries[offset:]]
    entries = text.fit_items(found)
    truncated = listing.truncated or len(entries) < len(found)
    end = offset + len(entries)
    unreadable = any("\ufffd" in entry["name"] for entry in entries)
    note = "U+FFFD and two hex digits stand for a byte that is not UTF-8. File tools take the path as shown."
    return present(
        entries=entries,
        truncated=truncated,
        next_offset=end if truncated and end < _MAX_ENTRIES else None,
        note=note if unreadable else None,
    )


@tool(
    "search_files",
    "reads",
    modes=ANY_MODE,
    permission="files",
    required={"path": _PATH, "pattern": string("The text to find, within one line.", longest=1000)},
    optional={
        "regex": boolean("Take the pattern as a regular expression (RE2 syntax)."),
        "case_insensitive": boolean("Ignore case."),
        "include": array("Search only files that match one of these.", _GLOB, 0, 32),
        "exclude": array("Skip these. Default: .git and node_modules.", _GLOB, 0, 32),
        "max_matches": integer("Stop after this many.", 1, _MAX_MATCHES, default=200),
        "context_lines": integer("Lines to show before and after each match.", 0, 5),
        "offset": integer(_OFFSET, 0, _MAX_MATCHES - 1, default=0),
    },
)
@in_workspace
async def search_files(
    workspace: AsyncWorkspace, *, path: str, pattern: str, max_matches: int, offset: int, **options: Any
) -> Fields:
    """Find text in a file, or in all files below a folder. Binary files, links and files over 1 MiB are
    skipped. If `truncated`, narrow the search or go on from next_offset.
    """
    wanted = min(offset + max_matches, _MAX_MATCHES)
    reply = await workspace.files.search(path, pattern, max_matches=wanted, **options)
    found = [match.model_dump(exclude_none=True) for match in reply.matches[offset:]]
    matches = text.fit_items(found)
    omitted = len(found) - len(matches)
    end = offset + len(matches)
    has_next = omitted or (reply.stop_reason == "max_matches" and end < _MAX_MATCHES)
    return present(
        matches=matches,
        truncated=reply.truncated or omitted > 0,
        stop_reason=reply.stop_reason,
        omitted_matches=omitted,
        next_offset=end if has_next else None,
        files_scanned=reply.files_scanned,
    )


_EDIT = record(
    {
        "old_text": string("The exact text to replace, with its indentation.", 1, 1 << 20),
        "new_text": string("What replaces it.", 0, 1 << 20),
    },
    {"replace_all": boolean("Replace every occurrence. Otherwise there must be exactly one.")},
)


@tool(
    "edit_file",
    "destroys",
    modes=ANY_MODE,
    permission="files",
    required={"path": _PATH, "edits": array("Applied in order.", _EDIT, 1, 100)},
    optional={
        "expected_revision": string(
            "Refuse unless the file still has this revision.",
            64,
            64,
            pattern="^[0-9a-f]{64}$",
        )
    },
)
@in_workspace
async def edit_file(
    workspace: AsyncWorkspace, *, path: str, edits: list[Fields], expected_revision: str | None = None
) -> Fields:
    """Replace exact text in a file. Either all edits apply or none does, and nothing else changes. Write line
    ends as \\n: a file with CRLF keeps its own.
    """
    # The guest reads, edits and replaces the file in one step, so no revision has to be fetched first.
    edited = await workspace.files.edit(path, edits, expected_revision=expected_revision)
    return edited.model_dump(exclude={"file", "durable"})


@tool(
    "delete_file",
    "destroys",
    modes=ANY_MODE,
    idempotent=True,
    permission="files",
    required={"path": _PATH},
    optional={"recursive": boolean("Delete a folder with all that is in it.")},
)
@in_workspace
async def delete_file(workspace: AsyncWorkspace, *, path: str, recursive: bool) -> Fields:
    """Delete a file, a link or a folder for good."""
    await workspace.files.remove(path, recursive=recursive)
    return {"path": path, "removed": True}


@tool(
    "read_sealed_files",
    "reads",
    permission="files",
    required={"paths": array("The files to read, up to 1 MiB in all.", string("Absolute."), 1, 8)},
    optional={
        "generation": string("From an earlier read: refuse if the workspace has run since.", longest=128)
    },
)
async def read_sealed_files(call: Call, *, paths: list[str], generation: str | None = None) -> Fields:
    """Read whole files as base64, all from the one state in which a workspace was suspended. It never wakes
    it, and a running workspace refuses.
    """
    sealed = await (await call.look_up()).files.read_sealed(paths, generation=generation)
    return sealed.model_dump(mode="json", exclude_none=True)
