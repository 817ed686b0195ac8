"""Usage: git REAL_GIT ARGUMENT... It handles the commands that a refusal would leave half done.

For all others, the host undoes what git has changed, since git holds the index's lock meanwhile.
"""

import contextlib
import errno
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import NoReturn

from keyvm.guest.stand_ins.scripts import read_settings
from keyvm.guest.stand_ins.submodules import Submodules, empty_folder
from keyvm.protocol.protection import SET_UP_SIGNS

_FATAL = 128
_OPTIONS_WITH_A_VALUE = ("-C", "-c", "--git-dir", "--work-tree", "--namespace", "--config-env")
_INIT_OPTIONS_WITH_A_VALUE = ("-b", "--initial-branch", "--template", "--object-format", "--ref-format")
_CLONE_OPTIONS_WITH_A_VALUE = (
    "-b", "--branch", "-o", "--origin", "-c", "--config", "-j", "--jobs", "-u", "--upload-pack", "--depth",
    "--filter", "--name", "--reference", "--reference-if-able", "--revision", "--shallow-since",
    "--shallow-exclude", "--separate-git-dir", "--server-option", "--template", "--ref-format",
    "--bundle-uri",
)  # fmt: skip
_EMPTIED = re.compile(rb"warning: failed to remove .*: Device or resource busy\n")
_KEPT = re.compile(rb"warning: failed to remove .*: Read-only file system\n")
_SUBMODULE_FAILED = b"Unable to checkout '"
_READS_ONLY = {"--check", "--stat", "--numstat", "--summary", "--cached"}


class Git:
    def __init__(self, real: str, arguments: Sequence[str]) -> None:
        at = 0
        while at < len(arguments) and arguments[at].startswith("-"):
            at += 2 if arguments[at] in _OPTIONS_WITH_A_VALUE else 1
        self.start = [real, *arguments[:at]]
        self.command = arguments[at] if at < len(arguments) else ""
        self.arguments = list(arguments[at + 1 :])
        self.whole = [real, *arguments]
        self.folder = os.getcwd()
        for option, value in pairwise(arguments[:at]):
            self.folder = os.path.join(self.folder, value) if option == "-C" else self.folder
        self.top = self.ask("rev-parse", "--show-toplevel").removesuffix("\n") or os.path.realpath(
            self.folder
        )

    def ask(self, *arguments: str, stdin: bytes = b"") -> str:
        done = subprocess.run([*self.start, *arguments], input=stdin, capture_output=True, check=False)
        return os.fsdecode(done.stdout)

    def files(self, *arguments: str) -> Sequence[str]:
        return self.ask("-C", self.top, "ls-files", "-z", *arguments).split("\0")[:-1]

    def has_option(self, letter: str, name: str) -> bool:
        options = self.arguments[: self.arguments.index("--")] if "--" in self.arguments else self.arguments
        return any(word == name or re.fullmatch(rf"-[a-ln-z]*{letter}\w*", word) for word in options)

    def operands(self, options_with_a_value: Sequence[str] = ()) -> list[str]:
        pairs = pairwise(["", *self.arguments])
        return [word for before, word in pairs if word[:1] != "-" and before not in options_with_a_value]

    def pass_on(self) -> NoReturn:
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        os.execv(self.whole[0], self.whole)


def _refuse(message: str) -> int:
    print(f"fatal: {message} Nothing was changed.", file=sys.stderr)
    return _FATAL


def _is_read_only(path: str) -> bool:
    """Tell whether the path is protected, by a trial write that leaves no trace."""
    missing = [path]
    while not os.path.lexists(os.path.dirname(missing[-1])):
        missing.append(os.path.dirname(missing[-1]))
    try:
        with contextlib.ExitStack() as made:
            for folder in reversed(missing[1:]):
                os.mkdir(folder)
                made.callback(os.rmdir, folder)
            new = 0 if os.path.lexists(path) else os.O_CREAT | os.O_EXCL
            os.close(os.open(path, os.O_WRONLY | os.O_NOFOLLOW | os.O_NONBLOCK | new))
            if new:
                os.unlink(path)
    except OSError as error:
        return error.errno == errno.EROFS
    return False


def _clean(git: Git) -> int:
    """Run `git clean`, and count it a success if only private folders and protected files stay."""
    done = subprocess.run(git.whole, stderr=subprocess.PIPE, env=os.environ | {"LANGUAGE": "C"}, check=False)
    lines = done.stderr.splitlines(keepends=True)
    sys.stderr.buffer.writelines(line for line in lines if not _EMPTIED.fullmatch(line))
    is_expected = bool(lines) and all(_EMPTIED.fullmatch(line) or _KEPT.fullmatch(line) for line in lines)
    return 0 if done.returncode == 1 and is_expected else done.returncode


@contextlib.contextmanager
def _set_up_left_alone(git: Git) -> Iterator[None]:
    """Keep keyvm's uncommitted set-up out of a stash, which could otherwise never be applied."""
    names = [
        name
        for name in git.files("--modified", "--", *SET_UP_SIGNS)
        if os.fsdecode(SET_UP_SIGNS[name]) not in git.ask("show", f"HEAD:{name}")
    ]
    if names:
        git.ask("-C", git.top, "update-index", "--skip-worktree", "--", *names)
    try:
        yield
    finally:
        if names:
            git.ask("-C", git.top, "update-index", "--no-skip-worktree", "--", *names)


def _stash(git: Git, private: Sequence[str]) -> int:
    verb = next(iter(git.arguments), "push")
    if not verb.startswith("-") and verb not in ("push", "save"):
        git.pass_on()
    stays = [os.path.relpath(path, git.top) for path in private if path.startswith(git.top + "/")]
    takes_all = git.has_option("a", "--all")
    if takes_all or git.has_option("u", "--include-untracked"):
        skipped = [f"--exclude=/{name}" for name in stays]
        others = git.files("--others", *skipped, *([] if takes_all else ["--exclude-standard"]))
        stays += [name for name in others if _is_read_only(f"{git.top}/{name}")]
    if takes_all and stays:
        return _refuse(f"`git stash --all` would have to remove {stays[0]}, which must stay. Use `-u`.")
    default = os.path.join(os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config"), "git/ignore")
    with tempfile.NamedTemporaryFile() as ignored, _set_up_left_alone(git):
        with (
            contextlib.suppress(OSError),
            open(git.ask("config", "--path", "core.excludesFile").strip() or default, "rb") as own,
        ):
            ignored.write(own.read() + b"\n")
        ignored.writelines(os.fsencode(re.sub(r"[\\*?\[ ]", r"\\\g<0>", f"/{name}\n")) for name in stays)
        ignored.flush()
        return subprocess.call(
            [*git.start, "-c", f"core.excludesFile={ignored.name}", "stash", *git.arguments]
        )


def _apply(git: Git) -> int:
    """Refuse a patch of a protected file early, since git deletes all files before it writes any."""
    if _READS_ONLY & set(git.arguments) and "--apply" not in git.arguments:
        git.pass_on()
    has_file = any(os.path.exists(os.path.join(git.folder, word)) for word in git.arguments)
    if any(word.startswith("/dev/") for word in git.arguments) or (not has_file and sys.stdin.isatty()):
        git.pass_on()
    patch = b"" if has_file and "-" not in git.arguments else sys.stdin.buffer.read()
    options = [word for word in git.arguments if word not in ("--apply", "-R", "--reverse")]
    # Of a renamed file, git lists only the new name.
    lists = (git.ask("apply", "--numstat", "-z", *way, *options, stdin=patch) for way in ([], ["-R"]))
    for name in sorted({line.split("\t", 2)[-1] for listed in lists for line in listed.split("\0") if line}):
        if _is_read_only(f"{git.top}/{name}"):
            return _refuse(f"The patch changes {name}, which is read-only here. Leave it out with --exclude.")
    return subprocess.run(git.whole, input=patch, check=False).returncode


def _move(git: Git) -> int:
    """Refuse a move of a protected file early, since git moves one operand after the other."""
    *sources, target = [os.path.join(git.folder, word) for word in git.operands()] or [""]
    if len(sources) > 1 and not git.has_option("n", "--dry-run"):
        for source in map(os.path.normpath, sources):
            moved = os.path.join(target, os.path.basename(source))
            for name in git.files("--", source):
                path = f"{git.top}/{name}"
                if _is_read_only(path) or _is_read_only(moved + path.removeprefix(source)):
                    return _refuse(f"{name} is read-only here, or its new place is.")
    return git.pass_on()


def _is_inside(folder: str, roots: Sequence[str]) -> bool:
    return any(f"{folder}/".startswith(f"{root}/") for root in roots)


def _run_with_submodules(git: Git) -> tuple[int, bool]:
    """Run the command. Return its exit code, and whether it failed to check out a submodule."""
    has_failed = False
    with subprocess.Popen(git.whole, stderr=subprocess.PIPE, env=os.environ | {"LANGUAGE": "C"}) as process:
        for line in process.stderr or ():
            os.write(2, line)
            has_failed |= _SUBMODULE_FAILED in line
    return process.returncode, has_failed and bool(process.returncode)


def _update_submodules(git: Git) -> int:
    """Undo the update if one submodule fails. Git would leave that one empty, and take it for up to date."""
    earlier = Submodules(git.ask, git.top)
    code, has_failed = _run_with_submodules(git)
    if not has_failed:
        return code
    earlier.restore()
    print("fatal: A submodule could not be checked out, so the update was undone.", file=sys.stderr)
    return code


def _add_worktree(git: Git, path: str) -> int:
    """Take back the branch and the parent folders, which git keeps when a new worktree's checkout fails."""
    options = re.findall(r"\0-[a-z]*?[bB]\0?([^\0]+)", "\0".join(git.arguments))
    # Without -b, git names a new branch after the folder, or after the remote's branch.
    names = options or [os.path.basename(os.path.normpath(path)), git.arguments[-1]]

    def tips() -> dict[str, str]:
        return {name: git.ask("rev-parse", "-q", "--verify", f"refs/heads/{name}").strip() for name in names}

    folder = os.path.abspath(os.path.join(git.folder, path))
    missing = [parent for parent in Path(folder).parents if not parent.exists()]
    earlier = tips()
    code = subprocess.call(git.whole)
    if code and not os.path.lexists(f"{folder}/.git"):
        for name, _ in tips().items() - earlier.items():
            git.ask("branch", *(["--force", name, earlier[name]] if earlier[name] else ["-D", name]))
        for parent in missing:
            with contextlib.suppress(OSError):
                parent.rmdir()
    return code


def _remove_remote(git: Git, name: str) -> int:
    """Try the change of settings first, since git makes it only after it has deleted the remote's refs."""
    section = f"remote.{name}"
    if git.ask("config", "--local", f"{section}.url"):
        git.ask("config", "--rename-section", section, f"{section}-removed")
        if git.ask("config", "--local", f"{section}.url"):
            return _refuse(f"The remote {name} cannot be removed here.")
        git.ask("config", "--rename-section", f"{section}-removed", section)
    return git.pass_on()


def _clone(git: Git, operands: Sequence[str], protected: Sequence[str]) -> int:
    """Clone, and remove the repository if its checkout fails. It would be in the host's way."""
    if len(operands) not in (1, 2):
        git.pass_on()
    default = re.split(r"[/:]", re.sub(r"/*(\.git)?/*\Z", "", operands[0]))[-1]
    folder = os.path.realpath(os.path.join(git.folder, operands[1] if operands[1:] else default))
    if not _is_inside(folder, protected) or os.path.lexists(f"{folder}/.git"):
        git.pass_on()
    made = [f"{folder}/.git" if os.path.exists(folder) else folder]
    if git.command == "submodule":
        name = os.path.relpath(folder, git.top)
        store = git.ask("rev-parse", "--absolute-git-dir").removesuffix("\n") + f"/modules/{name}"
        made += [] if os.path.lexists(store) else [store]
    is_recursive = any(word.startswith("--recurs") for word in git.arguments)
    code, has_failed = _run_with_submodules(git) if is_recursive else (subprocess.call(git.whole), False)
    # Without a HEAD, the repository may be that of another clone, which got to the folder first.
    was_fetched = code == _FATAL and git.ask(f"--git-dir={folder}/.git", "rev-parse", "--verify", "HEAD")
    if has_failed or (was_fetched and os.listdir(folder) == [".git"]):
        empty_folder(folder)
        for path in made:
            with contextlib.suppress(OSError):
                (shutil.rmtree if os.path.isdir(path) else os.unlink)(path)
        if not os.path.lexists(f"{folder}/.git"):
            return _refuse("The files could not be checked out, so the new repository was removed.")
    return code


def _init(git: Git, protected: Sequence[str]) -> int:
    names = git.operands(_INIT_OPTIONS_WITH_A_VALUE)
    folder = os.path.realpath(os.path.join(git.folder, *names[:1]))
    if _is_inside(folder, protected) and ".git/" not in f"{folder}/" and not os.path.exists(f"{folder}/HEAD"):
        return _refuse("In a mounted folder, the name of a bare repository must end in `.git`.")
    return git.pass_on()


def main(real: str, *arguments: str) -> int:
    private, protected = read_settings()
    git = Git(real, arguments)
    if git.command == "clean":
        return _clean(git)
    if git.command == "stash":
        return _stash(git, private)
    if git.command == "apply":
        return _apply(git)
    if git.command == "mv":
        return _move(git)
    operands = git.operands(_CLONE_OPTIONS_WITH_A_VALUE)
    if git.command == "clone":
        return _clone(git, operands, protected)
    if git.command == "submodule" and operands[:1] == ["add"]:
        return _clone(git, operands[1:], protected)
    if _is_inside(git.top, protected):
        if git.command == "submodule" and operands[:1] == ["update"]:
            return _update_submodules(git)
        if git.command == "remote" and len(operands) == 2 and operands[0] in ("remove", "rm"):
            return _remove_remote(git, operands[1])
    operands = git.operands(("-b", "-B", "--reason"))
    if git.command == "worktree" and len(operands) > 1 and operands[0] == "add":
        return _add_worktree(git, operands[1])
    if git.command == "init" and "--bare" in arguments:
        return _init(git, protected)
    if "--autostash" in git.arguments:
        with _set_up_left_alone(git):
            return subprocess.call(git.whole)
    return git.pass_on()


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
