"""The part of setup and doctor that only a Linux host needs."""

import os
import pwd
import subprocess
import sys
from collections.abc import Callable

import typer

from keyvm.common.errors import KeyvmError
from keyvm.runtimes.host import apparmor
from keyvm.runtimes.host.findings import Finding
from keyvm.runtimes.host.requirements import check_host, check_kvm
from keyvm.runtimes.images.debian.update import days_since_update
from keyvm.runtimes.images.store import ImageStore
from keyvm.runtimes.images.tools import tools_recipe

_FRESH_DAYS = 30


def _fix(finding: Finding) -> None:
    allowed = finding.automatic
    if finding.fix and not allowed and sys.stdin.isatty():
        allowed = typer.confirm(
            f"{finding.problem}\nChange that by running, as root: {finding.fix}\n", err=True
        )
    if finding.fix and allowed:
        print(f"{finding.problem} Running as root: {finding.fix}", file=sys.stderr, flush=True)
        sudo = ["sudo"] if os.getuid() else []
        command = ["sh", "-c", '"$@"', "sh", *sudo, "sh", "-c", f"PATH=$PATH:/usr/sbin:/sbin; {finding.fix}"]
        if not subprocess.run(command, stdout=sys.stderr, check=False).returncode:
            return
    hint = f"As root, run: {finding.fix}" if finding.fix else "See `keyvm doctor`."
    raise KeyvmError("dependency_unavailable", str(finding.problem), reason="setup_needed", hint=hint)


def prepare(user: str | None) -> None:
    if user and user not in (entry.pw_name for entry in pwd.getpwall()):
        raise typer.BadParameter(f"There is no user {user}.")
    tried = set()
    # One fix can make the next check possible.
    while finding := next((one for one in check_host(user) if one.problem), None):
        if finding.subject in tried:
            raise KeyvmError("dependency_unavailable", str(finding.problem), hint="See `keyvm doctor`.")
        tried.add(finding.subject)
        _fix(finding)


def remove_profile() -> None:
    if apparmor.is_installed():
        problem = "keyvm's AppArmor profile, which this computer's other users may need, is still installed."
        try:
            _fix(Finding("AppArmor profile", problem, apparmor.UNINSTALL, automatic=False))
        except KeyvmError as error:
            print(error.message, error.hint)


def report(show: Callable[..., None], store: ImageStore) -> bool:
    """Show the host's checks, and tell whether the runtime can be tried without building anything first."""
    findings = check_host()
    kvm = check_kvm()
    for finding in (*findings, kvm):
        mark = "ok" if not finding.problem else "note" if finding is kvm else "MISSING"
        fix = finding.fix and f"as root, {finding.fix}" + (" (then log in again)" if finding is kvm else "")
        show(mark, finding.subject, finding.problem or "", fix)
    if any(finding.problem for finding in findings):
        raise typer.Exit(1)

    if not store.find(tools_recipe()):
        show("note", "Images", "not built yet, so the first workspace will wait for them", "keyvm setup")
        return False
    days = days_since_update(store)
    age = f"as Debian had them {days} {'day' if days == 1 else 'days'} ago"
    if days > _FRESH_DAYS:
        show("note", "Images", f"{age}, so they may lack security fixes", "keyvm update")
    else:
        show("ok", "Images", age)
    return True
