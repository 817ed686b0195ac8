"""Reads a recipe from a YAML or JSON file. Every error names the file, and the field or line."""

import json
import re
from pathlib import Path
from typing import Any, ClassVar

import yaml

from keyvm.common import spaces
from keyvm.common.errors import KeyvmError

MAX_FILE_BYTES = 1 << 20
_MAX_VALUES = 100_000
_MAX_EXPANDED_BYTES = 4 << 20
_MAX_DEPTH = 20
_KEPT_TAGS = ("tag:yaml.org,2002:null", "tag:yaml.org,2002:merge")


class _AsText(yaml.SafeLoader):
    """Leaves scalars as text for each field to parse: 0600 stays a mode, 1.20 a version and `no` a word."""

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {  # type: ignore[misc]
        first: [pair for pair in resolvers if pair[0] in _KEPT_TAGS]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }


def _unreadable(place: str, problem: str, hint: str, reason: str = "invalid_recipe") -> KeyvmError:
    return KeyvmError("validation_failed", f"{place}: {problem}.", reason=reason, hint=hint)


def _too_large(file: Path, limit: str) -> KeyvmError:
    return _unreadable(
        str(file), f"it has more than {limit}", "Put long scripts into files.", "recipe_too_large"
    )


def _check_nodes(file: Path, root: yaml.Node) -> None:
    """Refuse repeated keys and huge documents. An alias counts each time it is used, but is not expanded."""
    pending = [(root, 1)]
    values = 0
    size = 0
    while pending:
        node, depth = pending.pop()
        values = values + 1
        size = size + (len(node.value) if isinstance(node, yaml.ScalarNode) else 0)
        if values > _MAX_VALUES or size > _MAX_EXPANDED_BYTES or depth > _MAX_DEPTH:
            raise _too_large(
                file, f"{_MAX_VALUES:,} values, 4 MiB or {_MAX_DEPTH} levels with its aliases expanded"
            )
        if isinstance(node, yaml.SequenceNode):
            pending += ((one, depth + 1) for one in node.value)
        elif isinstance(node, yaml.MappingNode):
            seen = set()
            for name, value in node.value:
                if isinstance(name, yaml.ScalarNode) and name.value in seen:
                    raise _unreadable(
                        f"{file}:{name.start_mark.line + 1}", f"{name.value} is there twice", "Keep one."
                    )
                seen.add(name.value if isinstance(name, yaml.ScalarNode) else None)
                pending += (name, depth + 1), (value, depth + 1)


class RecipeFile:
    def __init__(self, file: Path) -> None:
        self._file = file
        self._root: yaml.Node | None = None
        self._content = b""
        try:
            self._load(file)
        except KeyvmError:
            self.require_ordinary_spaces()
            raise

    def require_ordinary_spaces(self) -> None:
        """Name the likely cause of a refusal, which would otherwise point at text that looks right."""
        if odd := spaces.odd_space_in(self._content.decode(errors="replace")):
            raise _unreadable(f"{self._file}:{odd[0]}", odd[1], spaces.HINT) from None

    def _load(self, file: Path) -> None:
        try:
            if not file.is_file():
                raise _unreadable(str(file), "there is no such file", "Check the path.", "recipe_not_found")
            if file.stat().st_size > MAX_FILE_BYTES:
                raise _too_large(file, f"{MAX_FILE_BYTES >> 20} MiB")
            content = self._content = file.read_bytes()
            self.document = (
                self._from_json(content) if file.suffix.lower() == ".json" else self._from_yaml(content)
            )
        except OSError as error:
            raise _unreadable(str(file), str(error.strerror), "Check the path.", "recipe_not_found") from None
        except RecursionError:
            raise _too_large(file, f"{_MAX_DEPTH} levels") from None
        if not isinstance(self.document, dict):
            raise _unreadable(
                str(file), "it is not a mapping", "Begin it with a line such as `base: minimal`."
            )

    def _from_json(self, content: bytes) -> Any:
        def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
            seen = set[str]()
            if twice := [name for name, _ in pairs if name in seen or seen.add(name)]:  # type: ignore[func-returns-value]
                raise ValueError(f"{twice[0]} is there twice")
            return dict(pairs)

        try:
            return json.loads(content, object_pairs_hook=without_repeats, parse_float=str)
        except ValueError as error:
            raise _unreadable(
                str(self._file), f"it is not valid JSON ({error})", "Correct it there."
            ) from None

    def _from_yaml(self, content: bytes) -> Any:
        try:
            loader = _AsText(content)
            if root := loader.get_single_node():
                _check_nodes(self._file, root)
                self._root = root
                return loader.construct_document(root)
        except yaml.MarkedYAMLError as error:
            line = error.problem_mark.line + 1 if error.problem_mark else 1
            hint = "Indent with spaces, and put text that has `: ` or ` #` in quotes."
            raise _unreadable(
                f"{self._file}:{line}", f"it is not valid YAML ({error.problem})", hint
            ) from None
        except (yaml.YAMLError, ValueError):
            raise _unreadable(str(self._file), "it is not text in UTF-8", "Save it as UTF-8.") from None
        return None

    def place_of(self, field: str) -> str:
        """Return the file's name and, for YAML, the line of a field such as `recipe.build.steps[0].run`."""
        node = self._root
        line = None
        for part in re.findall(r"[^.\[\]]+", field)[1:]:
            if isinstance(node, yaml.MappingNode):
                found = [pair for pair in node.value if str(pair[0].value).lower() == part.lower()]
            elif isinstance(node, yaml.SequenceNode) and part.isdecimal():
                found = [(one, one) for one in node.value if one.tag != _KEPT_TAGS[0]][int(part) :]
            else:
                break
            line, node = (found[0][0].start_mark.line + 1, found[0][1]) if found else (line, None)
        return f"{self._file}:{line}" if line else str(self._file)
