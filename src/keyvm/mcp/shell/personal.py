"""One user's settings for one project. They are kept outside the project, so that no clone can bring any."""

import hashlib
import json
import os
from dataclasses import dataclass, field
from pathlib import Path

from keyvm.common.errors import KeyvmError
from keyvm.common.home import settings_folder
from keyvm.mcp.shell.clients.files import Change
from keyvm.mcp.shell.flags import Flags

# Clients start servers with few of the user's variables.
KEPT_VARIABLES = ("KEYVM_HOME", "KEYVM_CACHE")


def default_name(project: Path) -> str:
    """Name a project's sandbox. Projects in different places may have the same name."""
    return f"{project.name}-{hashlib.sha256(os.fsencode(project)).hexdigest()[:6]}"


def _file_of(project: Path) -> Path:
    return settings_folder() / "projects" / f"{hashlib.sha256(os.fsencode(project)).hexdigest()[:32]}.json"


@dataclass(frozen=True)
class Personal:
    flags: Flags = field(default_factory=Flags)
    env: dict[str, str] = field(default_factory=dict)

    @classmethod
    def read(cls, project: Path) -> "Personal":
        file = _file_of(project)
        # A project's entry can set HOME, and so could point at a file of its own.
        if not file.exists() or file.resolve().is_relative_to(project):
            return cls()
        try:
            stored = json.loads(file.read_bytes())
            return cls(Flags.from_arguments(stored["flags"]), dict(stored["env"]))
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise KeyvmError(
                "validation_failed",
                f"Your settings for this project, in {file}, cannot be read: {error}.",
                reason="invalid_config_file",
                hint="Correct them, or run `keyvm init` with --reset to replace them.",
            ) from None

    def change(self, project: Path) -> Change | None:
        file = _file_of(project)
        before = file.read_text(errors="replace") if file.exists() else ""
        stored = {"project": str(project), "flags": self.flags.as_arguments(), "env": self.env}
        after = json.dumps(stored, indent=2) + "\n"
        if after == before or (not before and self == Personal()):
            return None
        return Change(file, str(file), before, after)
