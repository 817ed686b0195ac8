"""The settings that a guest may change. None names a program, another file of settings or a file to write."""

import re
from collections.abc import Callable

from keyvm.runtimes.sharing.git.config import Setting, Settings
from keyvm.runtimes.sharing.refusals import BadContentError

_PLAIN = {
    "core": """abbrev autocrlf bare checkstat commitgraph compression eol filemode ignorecase logallrefupdates
        longpaths multipackindex precomposeunicode preloadindex quotepath repositoryformatversion safecrlf
        sparsecheckout sparsecheckoutcone symlinks trustctime untrackedcache warnambiguousrefs whitespace
        worktree""",
    "extensions": "objectformat preciousobjects refstorage worktreeconfig",
    "user": "name email useconfigonly",
    "author": "name email",
    "committer": "name email",
    "branch": "autosetupmerge autosetuprebase sort",
    "branch.*": "merge rebase gh-merge-base",
    "remote.*": """fetch push mirror prune prunetags skipdefaultupdate skipfetchall promisor
        partialclonefilter followremotehead gh-resolved""",
    "submodule": "active recurse alternatelocation alternateerrorstrategy",
    "submodule.*": "active branch ignore shallow fetchrecursesubmodules",
    "checkout": "defaultremote guess",
    "commit": "cleanup status verbose",
    "diff": """algorithm colormoved context ignoresubmodules mnemonicprefix noprefix renamelimit renames
        submodule""",
    "fetch": "prune prunetags recursesubmodules",
    "gc": "auto autodetach",
    "index": "sparse version",
    "init": "defaultbranch",
    "lfs": "repositoryformatversion",
    "lfs.*": "access locksverify",
    "log": "abbrevcommit date decorate follow",
    "maintenance": "auto",
    "merge": "autostash conflictstyle ff log renamelimit renames",
    "pull": "ff rebase",
    "push": "autosetupremote default followtags recursesubmodules",
    "rebase": "autosquash autostash updaterefs",
    "receive": "denycurrentbranch denydeletes denynonfastforwards",
    "rerere": "autoupdate enabled",
    "safe": "directory",
    "status": "branch short showuntrackedfiles submodulesummary",
    "tag": "sort",
}
# Git passes some values on as arguments, so none may look like an option.
_NO_OPTION = "(?!-).*"
_OFF = "false|no|off|0"
_FORMS = {f"{stem}.{key}": _NO_OPTION for stem, keys in _PLAIN.items() for key in keys.split()} | {
    "branch.*.description": ".*",
    "remote.*.tagopt": "--tags|--no-tags",
    "submodule.*.update": "checkout|rebase|merge|none",
    "core.sharedrepository": f"{_OFF}|umask|group|true|1",
    "core.fsmonitor": _OFF,
    "commit.gpgsign": _OFF,
    "tag.gpgsign": _OFF,
}
_WHOLE_SECTIONS = ("advice", "color")
# A remote's name stands for itself as an address when it has no `url`.
_ADDRESSES = {
    "remote.*.url", "remote.*.pushurl", "remote.pushdefault", "branch.*.remote", "branch.*.pushremote",
    "submodule.*.url", "extensions.partialclone",
}  # fmt: skip
# Git renames and removes these sections whole, with the keys that editors have put there.
_MOVABLE = ("branch", "remote")
_HOST = r"(?:\w[\w.+%~-]*@)?(?:\w[\w.-]*|\[[0-9a-f:.]+\])"
_NETWORK = re.compile(
    rf"https?://[^-].*|(?:ssh|git|git\+ssh|ssh\+git)://{_HOST}(?::\d*)?/.*|{_HOST}:(?!:|//|-).*", re.ASCII
)

IsSafePath = Callable[[str], bool]


def check_edit(before: Settings, after: Settings, is_safe_path: IsSafePath) -> None:
    """Raise BadContentError unless every setting that is not on the list stays as it was, in its order."""
    old = [one for one in before if not _is_allowed(one, is_safe_path)]
    new = [one for one in after if not _is_allowed(one, is_safe_path)]
    known = set(old)
    movable = {(one.pattern, one.value) for one in old if one.section in _MOVABLE}
    for one in new:
        may_move = (one.pattern, one.value) in movable and _has_safe_name(one, is_safe_path)
        if one not in known and not may_move:
            raise BadContentError(f"sets {one.name} to {one.value!r}, which the sandbox may not set")
    fixed_before, fixed_after = ([one for one in some if not _goes_with_section(one)] for some in (old, new))
    if fixed_before != fixed_after:
        changed = next((one for one in fixed_before if one not in fixed_after), fixed_before[0])
        raise BadContentError(f"changes {changed.name}, which only the host may change")


def _goes_with_section(setting: Setting) -> bool:
    return setting.subsection is not None and setting.section in (*_MOVABLE, "submodule")


def _has_safe_name(setting: Setting, is_safe_path: IsSafePath) -> bool:
    if setting.subsection is None:
        return True
    is_remote = setting.section == "remote"
    return _is_address(setting.subsection, is_safe_path) if is_remote else setting.subsection[:1] != "-"


def _is_allowed(setting: Setting, is_safe_path: IsSafePath) -> bool:
    value = "true" if setting.value is None else setting.value
    if not _has_safe_name(setting, is_safe_path):
        return False
    if setting.pattern in _ADDRESSES:
        return _is_address(value, is_safe_path)
    form = _NO_OPTION if setting.section in _WHOLE_SECTIONS else _FORMS.get(setting.pattern)
    return bool(form and re.fullmatch(form, value, re.DOTALL | re.IGNORECASE))


def _is_address(text: str, is_safe_path: IsSafePath) -> bool:
    """Tell whether this is a plain address. For other schemes, and `NAME::`, git runs a program."""
    if not text.isprintable() or text.startswith("-"):
        return False
    if text.startswith("file:///"):
        return "%" not in text and is_safe_path(text.removeprefix("file://"))
    return bool(_NETWORK.fullmatch(text)) if ":" in text.partition("/")[0] else is_safe_path(text)
