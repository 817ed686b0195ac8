"""The flags that describe a sandbox, as typed and as checked."""

import os
import posixpath
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from decimal import Decimal
from pathlib import PurePosixPath
from typing import Any, TypeVar

from pydantic import BaseModel

from keyvm.client.connection.wire import checked
from keyvm.common.errors import KeyvmError
from keyvm.mcp.shell.host_git import is_git_folder
from keyvm.mcp.shell.paths import host_path, is_windows_form, locate
from keyvm.mcp.shell.platform_folders import find_platform_folders
from keyvm.models.egress import EgressPolicy
from keyvm.models.mounts import MAX_PATHS, RESERVED, Mount
from keyvm.models.sizes import CapsRequest
from keyvm.models.workspaces import OpenRequest

M = TypeVar("M", bound=BaseModel)

_MOUNT = re.compile(r"(?P<host>.+):(?P<guest>/[^:]*)(?::(?P<mode>ro|rw))?", re.DOTALL | re.IGNORECASE)
_OWN_PATH = re.compile(r"(?P<host>.+?)(?::(?P<mode>ro|rw))?", re.DOTALL | re.IGNORECASE)
# A mount at or above one of these would cover what the sandbox's commands need.
_SYSTEM_FOLDERS = (
    "/bin",
    "/etc",
    "/home/user",
    "/lib",
    "/root",
    "/sbin",
    "/tmp",
    "/usr/bin",
    "/usr/lib",
    "/usr/local/bin",
)
_OTHER_PATH = "/workspace"
_SIZE = re.compile(r"(?P<number>[0-9]{1,9}(?:\.[0-9]{1,9})?) *(?:(?P<unit>[mgt])(?:i?b)?)?", re.IGNORECASE)
_MIB_OF = {"m": 1, "g": 1 << 10, "t": 1 << 20}


@dataclass(frozen=True)
class Flags:
    """The flags as they were typed. Each field holds the flag of the same name."""

    sandbox: str | None = None
    image: str | None = None
    template: str | None = None
    mount: Sequence[str] = ()
    hide: Sequence[str] = ()
    private: Sequence[str] = ()
    auto_private: bool = False
    share: Sequence[str] = ()
    allow_config_writes: bool = False
    cpus: int | None = None
    memory: str | None = None
    disk: str | None = None
    network: str | None = None
    allow: Sequence[str] = ()
    secret: Sequence[str] = ()
    ssh_agent: bool = False

    def without(self, others: "Flags") -> "Flags":
        """Leave out the items of the others' lists, and each single flag that they have too."""
        left: dict[str, Any] = {}
        for one in fields(self):
            mine, theirs = getattr(self, one.name), getattr(others, one.name)
            if one.default == ():
                left[one.name] = [item for item in mine if item not in theirs] or ()
            elif not theirs:
                left[one.name] = mine
        return Flags(**left)

    def as_arguments(self) -> list[str]:
        arguments = []
        for one in fields(self):
            flag = "--" + one.name.replace("_", "-")
            value = getattr(self, one.name)
            if value is True:
                arguments.append(flag)
            elif value:
                for item in [value] if isinstance(value, str | int) else value:
                    arguments += [flag, str(item)]
        return arguments

    @classmethod
    def from_arguments(cls, arguments: Sequence[str]) -> "Flags":
        """Read what `as_arguments` wrote, or a user has edited. Raises ValueError."""
        defaults = {"--" + one.name.replace("_", "-"): one for one in fields(cls)}
        values: dict[str, Any] = {}
        words = iter(arguments)
        for word in words:
            flag, has_value, text = word.partition("=")
            if not (one := defaults.get(flag)):
                raise ValueError(f"{word} is not a flag of the sandbox")
            if one.default is False:
                values[one.name] = True
            elif (value := text if has_value else next(words, None)) is None:
                raise ValueError(f"{flag} has no value")
            elif one.default == ():
                values[one.name] = [*values.get(one.name, ()), value]
            else:
                values[one.name] = int(value) if one.name == "cpus" else value
        return cls(**values)


@dataclass(frozen=True)
class Wanted:
    """What the flags ask for. Whatever is None or empty was left out."""

    name: str
    image: str | None = None
    mounts: list[Mount] = field(default_factory=list)
    caps: CapsRequest = field(default_factory=CapsRequest)
    egress: EgressPolicy | None = None
    # For each mount, the relative paths that are to be neither hidden nor private.
    shared: Sequence[Sequence[str]] = ()
    auto_private: bool = False
    template: str | None = None
    secrets: Sequence[str] = ()
    ssh_agent: bool = False

    @property
    def shared_paths(self) -> list[str]:
        pairs = zip(self.mounts, self.shared, strict=False)
        return [f"{mount.guest_path}/{path}" for mount, paths in pairs for path in paths]


def invalid_flag(message: str, hint: str) -> KeyvmError:
    return KeyvmError("invalid_configuration", message, hint=hint)


def _valid(flag: str, model: type[M], **values: object) -> M:
    try:
        return model.model_validate(checked(model, **values))
    except KeyvmError as error:
        problems = "; ".join(issue["message"] for issue in error.details["issues"])
        raise invalid_flag(f"{flag} is not valid: {problems}.", "Correct it and try again.") from None


def check_flags(flags: Flags) -> Wanted:
    """Validate the flags, or raise `KeyvmError` with the code `invalid_configuration`."""
    if not flags.sandbox:
        raise invalid_flag("The sandbox has no name.", "Pass --sandbox NAME, or set KEYVM_SHELL_SANDBOX.")
    image = flags.image and absolute_image(flags.image)
    _valid("--sandbox", OpenRequest, key=flags.sandbox)
    _valid("--image", OpenRequest, key=flags.sandbox, image=image)
    _valid("--template", OpenRequest, key=flags.sandbox, template=flags.template)
    _valid("--secret", OpenRequest, key=flags.sandbox, secrets=list(flags.secret))
    if image and flags.template:
        raise invalid_flag("A sandbox starts from an image or from a template.", "Leave one of them out.")
    if flags.ssh_agent and os.name == "nt":
        raise invalid_flag("Windows has no agent's socket to forward.", "Push over HTTPS, with --secret.")
    mounts = _mounts(flags)
    _valid("--mount", OpenRequest, key=flags.sandbox, mounts=mounts)
    shared = _inside("--share", flags.share, mounts)
    egress = parse_egress(flags.network, flags.allow)
    return Wanted(
        flags.sandbox,
        image,
        mounts,
        _caps(flags),
        egress,
        shared,
        flags.auto_private,
        flags.template,
        flags.secret,
        flags.ssh_agent,
    )


def parse_egress(network: str | None, allow: Sequence[str]) -> EgressPolicy | None:
    if not network and not allow:
        return None
    mode = _valid("--network", EgressPolicy, mode=(network or "allowlist").lower()).mode
    if allow and mode in ("none", "internet"):
        raise invalid_flag(
            f"--allow has no effect with --network {mode}.",
            "Use --network allowlist or --network registries with it.",
        )
    return _valid("--allow", EgressPolicy, mode=mode, allow=list(allow))


def is_local_image(image: str | None) -> bool:
    kind, _, path = (image or "").partition(":")
    return bool(path) and kind in ("oci", "docker-archive")


def absolute_image(image: str) -> str:
    """Make a local image's path absolute, since the daemon has another working directory."""
    kind, _, path = image.partition(":")
    return f"{kind}:{_absolute(path)}" if is_local_image(image) else image


def _absolute(path: str) -> str:
    return path if is_windows_form(path) else os.path.abspath(os.path.expanduser(path))


def parse_mount(text: str) -> Mount:
    if match := _MOUNT.fullmatch(text):
        guest = posixpath.normpath("/" + match["guest"].lstrip("/"))
    elif (match := _OWN_PATH.fullmatch(text)) and _names_one_folder(match["host"]):
        guest = _default_guest_path(_absolute(match["host"]))
    else:
        raise invalid_flag(
            f"--mount {text} is not HOST or HOST:GUEST with an absolute GUEST, with or without :ro.",
            "Write it as in --mount . or --mount ../data:/data:ro.",
        )
    read_only = (match["mode"] or "").lower() == "ro"
    return _valid("--mount", Mount, host_path=_absolute(match["host"]), guest_path=guest, read_only=read_only)


def _names_one_folder(text: str) -> bool:
    """Tell a folder from a mistyped HOST:GUEST. A colon must follow a drive or be in a real folder."""
    return ":" not in text[2 if is_windows_form(text) else 0 :] or os.path.isdir(_absolute(text))


def _default_guest_path(host: str) -> str:
    """Return the folder's own path, unless Linux has no such path or the sandbox needs it."""
    path = PurePosixPath(host)
    covers = any(PurePosixPath(needed).is_relative_to(path) for needed in (*_SYSTEM_FOLDERS, *RESERVED))
    is_reserved = any(path.is_relative_to(reserved) for reserved in RESERVED)
    return _OTHER_PATH if is_windows_form(host) or covers or is_reserved else host


def is_at_own_path(mount: Mount) -> bool:
    return host_path(mount.host_path) == PurePosixPath(mount.guest_path)


def format_mount(mount: Mount) -> str:
    place = mount.host_path if is_at_own_path(mount) else f"{mount.host_path}:{mount.guest_path}"
    return place + (":ro" if mount.read_only else "")


def _mounts(flags: Flags) -> list[Mount]:
    mounts = [parse_mount(text) for text in flags.mount]
    for name in ("hide", "private", "auto_private", "share", "allow_config_writes"):
        if not mounts and getattr(flags, name):
            flag = "--" + name.replace("_", "-")
            raise invalid_flag(f"{flag} is about mounted folders, and there is none.", "Add --mount HOST.")
    hidden = _inside("--hide", flags.hide, mounts)
    private = _inside("--private", flags.private, mounts)
    for mount, hide, own, shared in zip(
        mounts, hidden, private, _inside("--share", flags.share, mounts), strict=True
    ):
        if both := set(shared) & {*hide, *own}:
            raise invalid_flag(f"--share {min(both)} undoes a --hide or --private.", "Leave one of them out.")
        if flags.auto_private and not mount.read_only and not is_git_folder(mount.host_path):
            found = find_platform_folders(mount.host_path, shared, is_project=mount is mounts[0])
            own += _outside(found, [*hide, *own])[: max(0, MAX_PATHS - len(own))]
    return [
        _valid(
            "--hide or --private",
            Mount,
            **mount.model_dump() | {"hide": hide, "private": own, "protect": not flags.allow_config_writes},
        )
        for mount, hide, own in zip(mounts, hidden, private, strict=True)
    ]


def _outside(paths: Sequence[str], folders: Sequence[str]) -> list[str]:
    return [path for path in paths if not any(map(PurePosixPath(path).is_relative_to, folders))]


def _inside(flag: str, paths: Sequence[str], mounts: list[Mount]) -> list[list[str]]:
    """Return, for each mount, those of the paths that lie in it."""
    found: list[set[str]] = [set() for _ in mounts]
    for path in paths:
        if re.search(r"[*?]", path):
            raise invalid_flag(f"{flag} {path} is a pattern.", f"Give each path a {flag} of its own.")
        if not (place := locate(os.path.expanduser(path), mounts)):
            raise invalid_flag(
                f"{flag} {path} is not inside a mounted folder.",
                "Give a path relative to the first mount, or a full path in any mount, without `..`.",
            )
        found[place[0]].add(place[1])
    return [sorted(names) for names in found]


def _caps(flags: Flags) -> CapsRequest:
    if flags.cpus is not None and not 1 <= flags.cpus <= 64:
        raise invalid_flag(f"--cpus {flags.cpus} is out of range.", "Give a number from 1 to 64.")
    memory_mib = _size("--memory", flags.memory, "m")
    disk_gib = _size("--disk", flags.disk, "g")
    _valid("--memory (in MiB)", CapsRequest, memory_mib=memory_mib)
    _valid("--disk (in GiB)", CapsRequest, disk_gib=disk_gib)
    return CapsRequest(cpu_millis=flags.cpus and flags.cpus * 1000, memory_mib=memory_mib, disk_gib=disk_gib)


def _size(flag: str, text: str | None, unit: str) -> int | None:
    if text is None:
        return None
    if match := _SIZE.fullmatch(text.strip()):
        amount = Decimal(match["number"]) * _MIB_OF[(match["unit"] or unit).lower()] / _MIB_OF[unit]
        if amount == int(amount):
            return int(amount)
    raise invalid_flag(
        f"{flag} {text} is not a whole number of {unit.upper()}iB.", f"Write it as in {flag} 4G."
    )
