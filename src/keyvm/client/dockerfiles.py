"""Reads a Dockerfile, and chooses the files of its folder that it copies. These functions block."""

import re
from collections.abc import Callable, Mapping
from pathlib import Path

from e2b_dockerfile_utils import PatternMatcher

from keyvm.client.recipe_files import MAX_FILE_BYTES
from keyvm.common.errors import KeyvmError
from keyvm.models.dockerfiles import Dockerfile, find_in_context, in_context, matches_pattern
from keyvm.models.recipes import DockerfileSource, parse


def is_dockerfile(file: Path) -> bool:
    """Go by the name, such as Dockerfile, Dockerfile.dev, e2b.Dockerfile or Containerfile."""
    name = file.name.lower()
    return bool(re.search("dockerfile|containerfile", name)) and not name.endswith((".yaml", ".yml", ".json"))


def _read(file: Path) -> str:
    try:
        if file.stat().st_size <= MAX_FILE_BYTES:
            return file.read_text("utf-8-sig")
        problem = f"it has more than {MAX_FILE_BYTES >> 20} MiB"
    except OSError as error:
        problem = str(error.strerror)
    except UnicodeError:
        problem = "it is not text in UTF-8"
    hint = "Check the path, and save it as UTF-8."
    raise KeyvmError("validation_failed", f"{file}: {problem}.", reason="invalid_dockerfile", hint=hint)


def read_source(file: Path, args: Mapping[str, str] | None, target: str | None) -> DockerfileSource:
    return parse(DockerfileSource, {"text": _read(file), "args": args, "target": target}, "recipe.dockerfile")


def context_filter(file: Path, source: DockerfileSource) -> Callable[[str, bool], bool] | None:
    """Return the test of whether a path, which may be a folder, is needed. Return None if none is."""
    patterns = [in_context(pattern) for _, pattern in Dockerfile(source).context_patterns()]
    ignores = (file.with_name(f"{file.name}.dockerignore"), file.with_name(".dockerignore"))
    ignore = next(filter(Path.exists, ignores), None)
    try:
        ignored = PatternMatcher(_read(ignore).splitlines() if ignore else [])
    except ValueError as error:
        raise KeyvmError(
            "validation_failed", f"{ignore}: {error}.", reason="invalid_dockerfile", hint="Correct it."
        ) from None

    def is_needed(path: str, is_folder: bool) -> bool:
        if ignored.matches(path) and not (is_folder and ignored.may_match_under(path)):
            return False
        parts = path.split("/")
        for pattern in patterns:
            wanted = pattern.split("/") if pattern else []
            shared = min(len(parts), len(wanted))
            if (is_folder or shared == len(wanted)) and matches_pattern(
                "/".join(parts[:shared]), "/".join(wanted[:shared])
            ):
                return True
        return False

    return is_needed if patterns else None


def require_sources(source: DockerfileSource, names: list[str]) -> None:
    known = set(names)
    for instruction, pattern in Dockerfile(source).context_patterns():
        find_in_context(instruction, pattern, known)
