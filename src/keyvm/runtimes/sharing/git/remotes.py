"""Keeping a guest from redirecting the remotes and branches that the host has set up.

A guest may add remotes of its own, and have its own branches follow them. To tell whose a setting or a branch
is, the mount guard records those that guests make. All others are the host's.
"""

import os
import re

from keyvm.runtimes.sharing import host_files
from keyvm.runtimes.sharing.git import work_trees
from keyvm.runtimes.sharing.git.config import Setting, Settings, last_value
from keyvm.runtimes.sharing.git.history import History
from keyvm.runtimes.sharing.places import Place
from keyvm.runtimes.sharing.refusals import RefusedError

_ADDRESSES = ("remote.*.url", "remote.*.pushurl")
_FIXED = (*_ADDRESSES, "remote.*.push", "remote.*.mirror")
_OF_A_BRANCH = ("branch.*.remote", "branch.*.pushremote")
# These settings choose the remote for a command that names none.
_CHOICES = (*_OF_A_BRANCH, "remote.pushdefault")
_THIS_REPOSITORY = "."
_PACKED_BRANCH = re.compile(r"^\w+ refs/heads/(.+)", re.MULTILINE)
# Git looks an address up among the remotes' names before it uses the address.
_LIKE_AN_ADDRESS = re.compile(r"[./~].*|.*:.*")


class Remotes:
    def __init__(self, history: History) -> None:
        self._history = history

    def note_ref_change(self, repository: str, place: Place) -> None:
        """Record whose a branch is when a guest first changes it, so that making it anew gains nothing."""
        notes = self._history.notes(repository)
        name = place.path.removeprefix(f"{repository}/refs/heads/")
        is_loose = name != place.path
        if f"branch {name}" in notes or not (is_loose or place.path == f"{repository}/packed-refs"):
            return
        packed = _PACKED_BRANCH.findall(os.fsdecode(host_files.read(f"{repository}/packed-refs")))
        if is_loose:
            owners = {
                f"branch {name}": "host" if name in packed or host_files.exists(place.path) else "guest"
            }
        else:
            owners = {f"branch {one}": "host" for one in packed if f"branch {one}" not in notes}
        self._history.add_notes(repository, owners)

    def check_edit(self, git_folder: str, before: Settings, after: Settings, *, has_programs: bool) -> None:
        """Raise RefusedError if the edit redirects what the host has set up, and otherwise record it."""
        repository = work_trees.common_folder_of(git_folder)
        notes = self._history.notes(repository)
        # The user's own files of settings, and included ones, can define remotes too.
        current = work_trees.settings_of(git_folder)
        hosts = [one for one in current if _key(one) not in notes]
        remotes = {one.subsection for one in hosts if one.pattern in _ADDRESSES}
        remotes |= {one.value for one in hosts if one.pattern in _CHOICES} - {_THIS_REPOSITORY}
        added = [one for one in after if one not in before]
        for one in added if remotes or has_programs else ():
            _check_refspec(one, remotes)
        news = {_key(one): "guest" for one in added if one.pattern in (*_ADDRESSES, *_CHOICES)}
        if remotes:
            _check_remotes(remotes, before, after)
            edited = [*(one for one in current if one not in before), *after]
            for branch in _branches_with_new_choices(before, after):
                key = f"destination {branch}"
                if any(one.pattern in _OF_A_BRANCH and one.subsection == branch for one in hosts):
                    news[key] = _destination(hosts, branch)
                allowed = None if notes.get(f"branch {branch}") == "guest" else remotes
                _check_branch(branch, edited, allowed, news.get(key) or notes.get(key))
        self._history.add_notes(repository, news)


def _key(setting: Setting) -> str:
    return f"setting {setting.name}\n{setting.value}"


def _refuse(change: str, advice: str) -> RefusedError:
    return RefusedError(
        f"The sandbox may not {change}, because the host's next push or pull could then go elsewhere. "
        f"{advice}, or ask the user to do this on the host."
    )


def _check_refspec(setting: Setting, remotes: set[str | None]) -> None:
    """Refuse to let the host's `git fetch --all` fill the host's own refs from a guest's remote."""
    target = (setting.value or "").partition(":")[2]
    if setting.pattern == "remote.*.fetch" and setting.subsection not in remotes and target:
        match = re.match(r"refs/remotes/([^/*]+)/", target)
        if not match or match[1] in remotes:
            raise _refuse(f"fetch into {target}", f"Fetch into refs/remotes/{setting.subsection}/")


def _check_remotes(remotes: set[str | None], before: Settings, after: Settings) -> None:
    def fixed(settings: Settings, name: str) -> Settings:
        return [one for one in settings if one.pattern in _FIXED and one.subsection == name]

    old = {one.subsection for one in before if one.pattern in _ADDRESSES}
    for name in {one.subsection or "" for one in (*before, *after) if one.pattern in _FIXED}:
        if fixed(before, name) == fixed(after, name):
            continue
        if name in remotes:
            raise _refuse(f"change or remove the host's remote {name}", "Add a remote under another name")
        # Git pushes a branch that has no remote to `origin`.
        if name not in old and (name == "origin" or _LIKE_AN_ADDRESS.fullmatch(name)):
            raise _refuse(f"add a remote named {name}", "Choose another name")
    if last_value(before, "remote.pushdefault") != last_value(after, "remote.pushdefault"):
        raise _refuse("change remote.pushDefault", "Name the remote in `git push`")


def _branches_with_new_choices(before: Settings, after: Settings) -> set[str]:
    def choices(settings: Settings) -> set[tuple[str, str | None, str | None]]:
        branches = {one.subsection or "" for one in settings if one.pattern in _OF_A_BRANCH}
        return {(branch, *_choices(settings, branch)) for branch in branches}

    return {branch for branch, _, _ in choices(before) ^ choices(after)}


def _choices(settings: Settings, branch: str) -> tuple[str | None, str | None]:
    return last_value(settings, f"branch.{branch}.pushremote"), last_value(
        settings, f"branch.{branch}.remote"
    )


def _destination(settings: Settings, branch: str) -> str:
    """Return the remote that `git push` uses on this branch."""
    for_pushes, for_all = _choices(settings, branch)
    return for_pushes or last_value(settings, "remote.pushdefault") or for_all or "origin"


def _check_branch(
    branch: str, settings: Settings, allowed: set[str | None] | None, hosts_destination: str | None
) -> None:
    """Judge a branch's remotes. `allowed` is None for a guest's own branch, which may follow any."""
    # Git removes these settings along with the branch.
    if not (chosen := set(_choices(settings, branch)) - {None, _THIS_REPOSITORY}):
        return
    is_moved = hosts_destination not in (None, _THIS_REPOSITORY, _destination(settings, branch))
    if is_moved or (allowed is not None and chosen - allowed):
        raise _refuse(f"give the host's branch {branch} another remote", "Push without -u, use a new branch")
