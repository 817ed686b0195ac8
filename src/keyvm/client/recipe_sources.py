"""Turns what a user names, a recipe or a Dockerfile, into a recipe and the local files that it needs."""

import contextlib
import os
import posixpath
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from keyvm.client import recipe_uploads
from keyvm.client.recipe_files import RecipeFile
from keyvm.client.recipe_uploads import Source
from keyvm.common.errors import KeyvmError
from keyvm.models import recipes

_REQUIREMENTS = "/var/cache/keyvm-requirements"


class LocalRecipe:
    """Making one blocks, and checks every local file before the first is sent."""

    def __init__(
        self,
        given: Mapping[str, Any] | str | os.PathLike[str],
        within: str | os.PathLike[str] | None,
        build_args: Mapping[str, str] | None,
        target: str | None,
    ) -> None:
        from keyvm.client import dockerfiles

        self._file: RecipeFile | None = None
        # Each is the field that names it, what is to be uploaded, and the entry that gets the upload's name.
        self.sources: list[tuple[str, Source, recipes.FileEntry]] = []
        path = None if isinstance(given, Mapping) else Path(given)
        self._start = path.parent.resolve() if path else Path(within or ".").resolve()
        is_inside = self._start.is_relative_to(Path.cwd())
        self._limit = Path(within).resolve() if within else Path.cwd() if is_inside else self._start
        self._context = recipes.FileEntry.model_validate({"from": ".", "to": "/"})
        if path and dockerfiles.is_dockerfile(path):
            source = dockerfiles.read_source(path, build_args, target)
            self.recipe = recipes.Recipe(dockerfile=source)
            if is_needed := dockerfiles.context_filter(path, source):
                context = recipe_uploads.check(self._context, "context", self._start, self._limit, is_needed)
                dockerfiles.require_sources(source, [name for name, _ in context.entries or ()])
                self.sources.append(("context", context, self._context))
            return
        if build_args or target:
            message = "Build arguments and a target are only for a Dockerfile."
            raise KeyvmError("validation_failed", message, reason="invalid_recipe", hint="Leave them out.")
        self._file = RecipeFile(path) if path else None
        with self.placing_errors():
            self.recipe = recipes.parse(recipes.Recipe, self._file.document if self._file else given)
            for at, entry in enumerate(self.recipe.build.files):
                self._add(f"recipe.build.files[{at}]", entry)
            self._add_requirements()

    def _add(self, field: str, entry: recipes.FileEntry) -> None:
        if entry.source is not None:
            self.sources.append((field, recipe_uploads.check(entry, field, self._start, self._limit), entry))

    def _add_requirements(self) -> None:
        """Copy each file of requirements that lies beside the recipe into the template."""
        build = self.recipe.build
        requirements = build.packages.pip.requirements
        for at, name in enumerate(requirements):
            if not name.startswith("/"):
                requirements[at] = f"{_REQUIREMENTS}/{posixpath.normpath(f'/{name}').lstrip('/')}"
                entry = recipes.FileEntry.model_validate(
                    {"from": name, "to": requirements[at], "kind": "file"}
                )
                self._add(f"recipe.build.packages.pip.requirements[{at}]", entry)
                build.files = [*build.files, entry]

    def document(self) -> dict[str, Any]:
        if self.recipe.dockerfile and self._context.upload:
            self.recipe.dockerfile.context = self._context.upload
        return self.recipe.model_dump(exclude_unset=True, exclude_none=True)

    @contextlib.contextmanager
    def placing_errors(self) -> Iterator[None]:
        """Begin each error about a field with the file and the line that it is in."""
        try:
            yield
        except KeyvmError as error:
            if self._file and str(field := error.details.get("field")).startswith("recipe"):
                self._file.require_ordinary_spaces()
                error.details["file"] = self._file.place_of(str(field))
                problem = error.message.removeprefix("recipe.").removeprefix("recipe: ")
                error.message = f"{error.details['file']}: {problem}"
            raise
