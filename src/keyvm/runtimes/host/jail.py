"""Running a program from an unpacked Debian tree, with no network and only the files that it is given."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from keyvm.runtimes.host.programs import bubblewrap, run_program


def isolation(*, as_root: bool) -> list[str]:
    """Return bubblewrap with the options that cut a program off from all but the files that it is given."""
    command = [bubblewrap(), "--new-session", "--as-pid-1"]
    command += [f"--unshare-{kind}" for kind in ("pid", "net", "ipc", "uts", "cgroup-try")]
    command += ["--cap-add", "ALL"] if as_root else ["--unshare-user", "--cap-drop", "ALL"]
    return [*command, "--clearenv", "--setenv", "PATH", "/usr/bin:/usr/sbin", "--setenv", "LANG", "C.UTF-8"]


def jail_command(
    tree: Path,
    *,
    readable: Mapping[str, Path] = {},
    writable: Mapping[str, Path] = {},
    devices: Sequence[str] = (),
    as_root: bool = False,
) -> list[str]:
    """Return bubblewrap and its options, to which the caller adds `--` and the program.

    The mappings go from a path inside to one outside. `as_root` is for a caller that is root in a user
    namespace already, and keeps its ids and capabilities there.
    """
    command = isolation(as_root=as_root)
    command += ["--ro-bind", str(tree / "usr"), "/usr", "--dev", "/dev", "--chdir", "/"]
    command += ["--symlink", "usr/lib", "/lib", "--symlink", "usr/lib64", "/lib64"]
    command += ["--tmpfs", "/tmp", "--tmpfs", "/var/tmp"]
    for inside, outside in readable.items():
        command += ["--ro-bind", str(outside), inside]
    for inside, outside in writable.items():
        command += ["--bind", str(outside), inside]
    for device in devices:
        command += ["--dev-bind", device, device]
    return command


async def run_jailed(
    tree: Path, *argv: str, readable: Mapping[str, Path] = {}, writable: Mapping[str, Path] = {}
) -> None:
    jail = jail_command(tree, readable=readable, writable=writable)
    await run_program([*jail, "--die-with-parent", "--", *argv], name=argv[0])
