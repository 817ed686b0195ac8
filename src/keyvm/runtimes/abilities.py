"""What each runtime can do, as data. This module can be imported on any platform."""

from dataclasses import dataclass
from typing import Literal, get_args

from keyvm.common.errors import KeyvmError

Ability = Literal[
    "disk_growth",
    "large_ids",
    "saving_open_files",
    "offline_reads",
    "guarded_mounts",
    "live_memory",
    "hotplug",
    "growth_limit",
    "changes",
    "new_agent",
    "any_folder_name",
    "movable_home",
    "separate_disk",
    "layers",
    "volumes",
    "pipes_on_disk",
    "extended_attributes",
]


@dataclass(frozen=True)
class Profile:
    isolation: Literal["virtual_machine", "user_space_kernel"]
    abilities: frozenset[Ability]


PROFILES = {
    "qemu": Profile("virtual_machine", frozenset(get_args(Ability))),
    "gvisor": Profile(
        "user_space_kernel",
        frozenset(
            {
                "disk_growth",
                "offline_reads",
                "guarded_mounts",
                "live_memory",
                "growth_limit",
                "changes",
                "new_agent",
                "any_folder_name",
                "movable_home",
                "separate_disk",
                "layers",
                "volumes",
            }
        ),
    ),
    "microsandbox": Profile(
        "virtual_machine",
        frozenset({"large_ids", "saving_open_files", "pipes_on_disk", "extended_attributes"}),
    ),
}
# Each ability has a description, and advice on how to do without it.
_MEANINGS: dict[Ability, tuple[str, str]] = {
    "disk_growth": ("grow a workspace's disk", "Choose the size for a new key"),
    "large_ids": ("hold files whose owner or group is above 65535", "Give the image's files smaller ids"),
    "saving_open_files": (
        "save processes that hold deleted files of any size in a mount",
        "End such processes first",
    ),
    "offline_reads": ("read a suspended workspace", "Resume it"),
    "live_memory": ("change the memory of a running workspace", "Upgrade it after the resize"),
    "hotplug": ("give a workspace elastic memory", "Choose a fixed size"),
    "growth_limit": ("count a running workspace with the memory that it uses", "Choose a smaller size"),
    "movable_home": ("find its workspaces in a home that was moved", "Move it back"),
    "separate_disk": ("boot a workspace whose saved memory is damaged", "Restore its folder from a backup"),
    "new_agent": ("give a workspace a newer agent", "Open a new key"),
    "layers": ("build templates or run a burst", "Open a workspace from an image, or resize it"),
    "volumes": ("mount volumes or run a file-first workspace's commands", "Mount a host folder"),
    "pipes_on_disk": ("keep named pipes through a cold boot", "Make them again"),
    "extended_attributes": (
        "set a file's extended attributes, ACLs or capabilities",
        "Turn them off in the program, as with tar's --no-xattrs",
    ),
    "changes": ("compare a workspace with its template", "Use git"),
    "any_folder_name": ("mount a folder whose path has a comma, colon or semicolon", "Rename the folder"),
    "guarded_mounts": (
        "hide files in a mounted folder, or keep git's hooks and clients' settings there from being changed",
        "Hide nothing, mount no folder that holds KEYVM_HOME or KEYVM_CACHE, and either mount read-only or "
        "accept that commands can change those files (--allow-config-writes, or `protect: false`)",
    ),
}


def runtime_with(ability: Ability) -> str:
    return next(name for name, profile in PROFILES.items() if ability in profile.abilities)


def missing(runtime: str, ability: Ability) -> KeyvmError:
    other = runtime_with(ability)
    (meaning, without) = _MEANINGS[ability]
    return KeyvmError(
        "conflict",
        f"The {runtime} runtime cannot {meaning}; {other} can.",
        reason="ability_not_available",
        hint=f"{without}. Or, on Linux, run `keyvm stop` and open it with KEYVM_RUNTIME={other}.",
        details={"ability": ability, "runtime": runtime, "available_on": other},
    )


def require(runtime: str, ability: Ability) -> None:
    if ability not in PROFILES[runtime].abilities:
        raise missing(runtime, ability)
