"""Notices that explain a command's failure where its runtime, and not the command, is the cause."""

import re

from keyvm.models.commands import Session
from keyvm.resources.templates.builtin import ALIASES
from keyvm.runtimes import abilities
from keyvm.runtimes.host.files import most_open_files
from keyvm.workspaces.controller import WorkspaceController

_TOO_MANY_FILES = re.compile(rb"[Tt]oo many open files")
_NO_DESKTOP = re.compile(rb"\b(chromium|xterm)\W{0,3}(command not found|not found|No such file)")
_ATTRIBUTES = re.compile(rb"xattr|setfattr|setfacl|setcap|attribute|capabilit|preserving permissions")


def explain_failure(workspace: WorkspaceController, session: Session, output: bytes) -> list[str]:
    if not session.exit_code:
        return []
    if workspace.record.mounts and _TOO_MANY_FILES.search(output):
        return [
            "Each file that is open or watched in a mounted folder takes one of the "
            f"{most_open_files()[1]} descriptors that the host allows keyvm. Have the watcher ignore large "
            "folders, or raise the host's hard limit (`ulimit -Hn`) and run `keyvm stop`."
        ]
    if workspace.record.template == ALIASES["default"] and _NO_DESKTOP.search(output):
        return [
            "This workspace gets Chromium when a browser tool is first used, and xterm when its desktop is. "
            "Use one of those first, or run `sudo apt-get install chromium xterm`."
        ]
    # A traceback names the call on an earlier line than the error.
    end = output.rfind(b"not supported")
    if (
        end > 0
        and not workspace.can("extended_attributes")
        and _ATTRIBUTES.search(output, max(0, end - 500), end)
    ):
        refusal = abilities.missing(workspace.record.runtime, "extended_attributes")
        return [f"{refusal.message} {refusal.hint}"]
    return []
