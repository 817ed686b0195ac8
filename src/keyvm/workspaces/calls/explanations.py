"""Notices that explain a command's failure where its runtime, and not the command, is the cause."""

import re

from keyvm.models.commands import Session
from keyvm.runtimes import abilities
from keyvm.workspaces.controller import WorkspaceController

_UNSUPPORTED = b"not supported"
_ATTRIBUTES = re.compile(rb"xattr|setfattr|setfacl|setcap|attribute|capabilit|preserving permissions")


def explain_failure(workspace: WorkspaceController, session: Session, output: bytes) -> list[str]:
    if not session.exit_code or workspace.can("extended_attributes") or _UNSUPPORTED not in output:
        return []
    # A traceback names the call on an earlier line than the error.
    end = output.rindex(_UNSUPPORTED)
    if not _ATTRIBUTES.search(output, max(0, end - 500), end):
        return []
    refusal = abilities.missing(workspace.record.runtime, "extended_attributes")
    return [f"{refusal.message} {refusal.hint}"]
