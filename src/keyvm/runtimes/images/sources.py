"""What the agent is made of."""

import functools
import hashlib
import shutil
from pathlib import Path

PROGRAMS = ["python3-minimal", "libpython3-stdlib", "ripgrep", "python3-pil"]
_ROOT = Path(__file__).parents[2]


def _sources() -> list[Path]:
    patterns = ("guest/**/*.py", "guest/**/*.html", "guest/**/*.js", "protocol/**/*.py")
    return sorted(path for pattern in patterns for path in _ROOT.glob(pattern))


@functools.cache
def agent_digest() -> str:
    return hashlib.sha256(b"".join(path.read_bytes() for path in _sources())).hexdigest()


def python_library(tree: Path) -> Path:
    return next(tree.glob("usr/lib/python3.*"))


def copy_with_agent(interpreter: Path, tree: Path) -> None:
    shutil.copytree(interpreter, tree, symlinks=True, dirs_exist_ok=True)
    for path in _sources():
        target = python_library(tree) / "keyvm" / path.relative_to(_ROOT)
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, target)
