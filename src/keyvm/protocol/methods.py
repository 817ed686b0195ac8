"""Every method of the link, with the fields of its request. The daemon and the agent both use these types.

The guest trusts the host, so what it reads is only typed. What the host reads is also checked as it arrives,
against a pydantic model beside the call. Saved machines keep their agent, so no name here may ever change.
"""

from collections.abc import Sequence
from typing import Literal, NotRequired, TypedDict, TypeGuard

from keyvm.protocol.messages import Fields, Method


class Nothing(TypedDict):
    pass


class MemorySize(TypedDict):
    """This size is in MiB, as the host counts them."""

    size: int


class MemoryBounds(MemorySize):
    least: int
    most: int


class NetworkVersions(TypedDict, total=False):
    """The agent fetches what one of these stands for when its version has changed."""

    trust: str | None
    mirrors: str | None


class Mount(TypedDict):
    guest_path: str
    private: list[str]
    slot: NotRequired[int]
    is_fixed: NotRequired[bool]
    is_missing: NotRequired[bool]
    is_protected: NotRequired[bool]


class CommandDefaults(TypedDict):
    user: str
    cwd: str
    env: dict[str, str]


class Settings(CommandDefaults):
    network: NetworkVersions
    mounts: NotRequired[list[Mount]]
    host_open_files: NotRequired[int]
    memory: NotRequired[MemoryBounds]


class Pause(TypedDict, total=False):
    # With this, the time until the next wake does not count towards the timeouts of commands and cells.
    stops_timeouts: bool


class Wake(Settings):
    time_ns: int
    machine_id: str
    hostname: str


class Resize(TypedDict):
    memory: MemoryBounds
    cpus: NotRequired[int]


class ExposedPorts(TypedDict):
    exposed_ports: list[int]


class Port(TypedDict):
    port: int


PING = Method[Nothing]("ping")
PAUSE = Method[Pause]("pause")
PREPARE_TO_SAVE = Method[Nothing]("prepare_to_save")
WAKE = Method[Wake]("wake")
ACTIVITY = Method[ExposedPorts]("activity")
MEMORY_WANTED = Method[Nothing]("memory.wanted")
RESIZE_CHECK = Method[MemorySize]("resize.check")
RESIZE = Method[Resize]("resize")
CONNECT = Method[Port]("connect")
LISTENING = Method[Nothing]("listening")


class Session(TypedDict):
    session_id: str


class Command(Session):
    """A command that has `rows` and `cols` gets a terminal of that size."""

    argv: list[str]
    cwd: NotRequired[str]
    env: NotRequired[dict[str, str]]
    user: NotRequired[str]
    stdin_open: NotRequired[bool]
    timeout_ms: NotRequired[int]
    kill_grace_ms: NotRequired[int]
    resource_hint: NotRequired[str]
    save_stdout_over: NotRequired[int]
    rows: NotRequired[int]
    cols: NotRequired[int]


class Run(Command):
    wait_ms: int
    max_output_bytes: int


class Follow(Session):
    follow: bool
    stdout_offset: NotRequired[int]
    stderr_offset: NotRequired[int]
    cancel_if_cut: NotRequired[bool]


class StartAndFollow(Command, Follow):
    pass


def starts_command(fields: Follow) -> TypeGuard[StartAndFollow]:
    """Tell the two requests of `exec.output` apart. On the wire they differ in nothing else."""
    return "argv" in fields


class ReadOutput(Session):
    stdout_offset: int | None
    stderr_offset: int | None
    max_bytes: int
    wait_ms: int


class WriteStdin(Session):
    offset: int
    close: bool


class Cancel(Session):
    grace_ms: int


class Signal(Session):
    signal: str


class TerminalInput(Session):
    input_id: str


class TerminalSize(Session):
    rows: int
    cols: int


class ReadTerminal(Session):
    offset: int
    max_bytes: int
    wait_ms: int


class ServicePort(Session):
    port: int | None


class OtherProcesses(TypedDict):
    kill: bool


class ProcessSignal(TypedDict):
    signal: str
    only_leader: bool
    pid: int


class CrowdSize(TypedDict):
    least: int


EXEC_IDS = Method[Nothing]("exec.ids")
EXEC_START = Method[Command]("exec.start")
EXEC_RUN = Method[Run]("exec.run")
EXEC_GET = Method[Session]("exec.get")
EXEC_READ = Method[ReadOutput]("exec.read")
EXEC_OUTPUT = Method[Follow]("exec.output")
EXEC_STDIN = Method[WriteStdin]("exec.stdin")
EXEC_CANCEL = Method[Cancel]("exec.cancel")
EXEC_SIGNAL = Method[Signal]("exec.signal")
TERMINAL_TYPE = Method[TerminalInput]("terminal.type")
TERMINAL_RESIZE = Method[TerminalSize]("terminal.resize")
TERMINAL_READ = Method[ReadTerminal]("terminal.read")
SERVICES_START = Method[Command]("services.start")
SERVICES_LOOK = Method[ServicePort]("services.look")
SERVICES_OTHERS = Method[OtherProcesses]("services.others")
PROCESSES_LIST = Method[Nothing]("processes.list")
PROCESSES_SIGNAL = Method[ProcessSignal]("processes.signal")
PROCESSES_END_CROWDS = Method[CrowdSize]("processes.end_crowds")


class CellContext(TypedDict):
    """A context's kernel starts with these."""

    context: str
    cwd: NotRequired[str]
    env: NotRequired[dict[str, str]]


class RunCell(Session, CellContext):
    """The request's data is the code. With `offsets`, it is answered as soon as there is more text."""

    restart: bool
    timeout_ms: int
    wait_ms: int
    offsets: NotRequired[dict[str, int]]
    cell_env: NotRequired[dict[str, str]]


CELLS_RUN = Method[RunCell]("cells.run")
CELLS_INTERRUPT = Method[Session]("cells.interrupt")
CONTEXTS_LIST = Method[Nothing]("contexts.list")
CONTEXTS_CLOSE = Method[CellContext]("contexts.close")


class JournalPlace(TypedDict):
    after: int


class Limit(TypedDict):
    limit: int


JOURNAL_FETCH = Method[JournalPlace]("journal.fetch")
EXEC_LIST = Method[Limit]("exec.list")
EXEC_RUNNING = Method[Nothing]("exec.running")
USAGE = Method[Nothing]("usage")


class File(TypedDict):
    path: str


class Patterns(TypedDict):
    patterns: list[str]


class Watch(TypedDict):
    watch_id: str


class StartWatch(Watch, File):
    recursive: bool


class ReadWatch(Watch):
    after: int | None
    wait_ms: int


class ReadFile(File):
    offset: int
    length: int | None


class FileWithLimit(File):
    limit: int


class StatFile(File):
    revision: bool


class Search(File):
    pattern: str
    regex: bool
    case_insensitive: bool
    include: NotRequired[list[str]]
    exclude: NotRequired[list[str]]
    max_matches: int
    max_file_bytes: int
    context_lines: int


class FileChange(File, total=False):
    """The daemon adds these last, since the fingerprint is a hash of the other fields."""

    idempotency_key: str
    fingerprint: str


class WriteFile(FileChange):
    mode: str | None
    create_parents: bool
    append: bool
    owner: NotRequired[str]


class MakeFolder(FileChange):
    owner: NotRequired[str]


class MoveFile(MakeFolder):
    to: str


class UserName(TypedDict):
    name: str


class EndOfContent(TypedDict):
    sha256: str


class PatchFile(FileChange):
    edits: NotRequired[list[Fields]]
    expected_revision: NotRequired[str]
    create_parents: bool
    mode: NotRequired[str]


class RemoveFile(FileChange):
    recursive: bool


class Walk(TypedDict):
    prefix: str
    after: str


class WalkedFile(TypedDict):
    """The path is in hex, as the walk gave it."""

    path: str


class Volume(TypedDict):
    mount_path: str


FILES_READ = Method[ReadFile]("files.read")
FILES_READ_WHOLE = Method[FileWithLimit]("files.read_whole")
FILES_LIST = Method[FileWithLimit]("files.list")
FILES_STAT = Method[StatFile]("files.stat")
FILES_SEARCH = Method[Search]("files.search")
FILES_WRITE = Method[WriteFile]("files.write")
FILES_PATCH = Method[PatchFile]("files.patch")
FILES_REMOVE = Method[RemoveFile]("files.remove")
# The limit is that of the picture's longer edge.
FILES_MAKE_FOLDER = Method[MakeFolder]("files.make_folder")
FILES_MOVE = Method[MoveFile]("files.move")
USERS_GET = Method[UserName]("users.get")
FILES_PICTURE = Method[FileWithLimit]("files.picture")
FILES_ARCHIVE = Method[File]("files.archive")
FILES_MATCHES = Method[Patterns]("files.matches")
FILES_UNPACK = Method[File]("files.unpack")
WATCHES_START = Method[StartWatch]("watches.start")
WATCHES_READ = Method[ReadWatch]("watches.read")
WATCHES_STOP = Method[Watch]("watches.stop")
FILES_WALK = Method[Walk]("files.walk")
FILES_HASH = Method[WalkedFile]("files.hash")
VOLUMES_IN_USE = Method[Volume]("volumes.in_use")
VOLUMES_STOP_WRITERS = Method[Volume]("volumes.stop_writers")


Kind = Literal["created", "modified", "replaced", "deleted"]


class HostChange(TypedDict):
    """The host has changed this path of a mount. `inode` is the number that the file had before."""

    kind: Kind
    path: str
    is_folder: bool
    inode: int


class HostChanges(TypedDict):
    """With these, the guest has been told of every change before `known_ns`."""

    changes: list[HostChange]
    known_ns: int


# This is answered once a process watches files, with the time from which it may have missed changes.
MOUNTS_AWAIT_WATCHER = Method[Nothing]("mounts.await_watcher")
MOUNTS_REPLAY = Method[HostChanges]("mounts.replay")


class Pipe(TypedDict):
    """Its path is in hex, since a name need not be text."""

    path: str
    mode: int
    uid: int
    gid: int
    mtime_ns: int


class Pipes(TypedDict):
    pipes: Sequence[Pipe]


class OpenFile(TypedDict):
    """Its path is in hex, since a name need not be text."""

    path: str
    inode: int


class LayerAction(TypedDict):
    action: str


class LayerScope(TypedDict, total=False):
    without: Sequence[str]
    through: Sequence[str]
    open_files: Sequence[OpenFile]
    with_fingerprints: bool


class ResumedApply(TypedDict):
    """An entry whose path has changed since this time is applied beside it, under this suffix."""

    since_ns: int
    suffix: str


class ApplyLayer(TypedDict, total=False):
    """With an `owner`, the archive is an upload, which deletes nothing."""

    root: str
    root_mode: str | None
    owner: str
    # With this, an upload's entries keep the owners that the archive names.
    keeps_owners: bool
    skip: int
    resumed: ResumedApply


PIPES_FIND = Method[Nothing]("pipes.find")
PIPES_MAKE = Method[Pipes]("pipes.make")
LAYERS = Method[LayerAction]("layers")
LAYERS_FIND_OPEN_FILES = Method[Nothing]("layers", action="find_open_files")
LAYERS_MARK = Method[LayerScope]("layers", action="mark")
LAYERS_EXPORT = Method[LayerScope]("layers", action="export")
LAYERS_APPLY = Method[ApplyLayer]("layers", action="apply")


class Helper(TypedDict):
    """With `otherwise`, a helper that does not run is not started, and that is the answer."""

    helper: str
    otherwise: NotRequired[Fields]


# The calls that the agent passes on to a helper are in keyvm.protocol.helper_methods.
HELPERS_CALL = Method[Helper]("helpers.call")
HELPERS_STOP = Method[Helper]("helpers.stop")


class Lookup(TypedDict):
    host: str


class Dial(Lookup, Port):
    pass


class Verdict(TypedDict):
    """This is the host's answer to a lookup or a dial."""

    ok: bool


# The guest calls these, and the host answers.
LOOKUP = Method[Lookup]("lookup")
DIAL = Method[Dial]("connect")
TRUST = Method[Nothing]("trust")
MIRRORS = Method[Nothing]("mirrors")
# After this call, the stream carries one connection to the socket of the guest's SSH agent.
SSH_AGENT = Method[Nothing]("ssh_agent")
