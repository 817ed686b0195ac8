"""Building a home's images again from today's packages, and switching to them once they have been tried."""

import time
from dataclasses import replace
from pathlib import Path

from keyvm.runtimes.host.files import remove_tree, write_atomically
from keyvm.runtimes.images.bases import PACKAGE_VERSIONS
from keyvm.runtimes.images.debian.index import Index
from keyvm.runtimes.images.debian.recipes import DebianRecipe, versions_of
from keyvm.runtimes.images.store import UPDATE_MARK, ImageStore, Recipe, Report, edition_of


class UpdatingStore(ImageStore):
    """This store gives images of today's packages. Nobody else gets them before `commit`."""

    def __init__(self, home_images: Path, cache: Path, index: Index) -> None:
        super().__init__(home_images, cache)
        self._index = index
        self._held_back: set[str] = set()
        # This has, for each recipe's key, the recipe, its old image and the recipe of its new one.
        self._changes: dict[str, tuple[DebianRecipe, Path, Recipe]] = {}

    def hold_back(self, recipe: Recipe) -> None:
        self._held_back.add(recipe.key)
        self._changes.pop(recipe.key, None)

    async def get(self, recipe: Recipe, report: Report) -> Path:
        image = await super().get(recipe, report)
        if not isinstance(recipe, DebianRecipe) or recipe.key in self._held_back:
            return image
        if (todays := recipe.versions_in(self._index)) == versions_of(image):
            return image
        renewed = replace(recipe, inputs=repr((recipe.inputs, sorted(todays.items()))))
        self._changes[recipe.key] = recipe, image, renewed
        return await super().get(renewed, report)

    def commit(self) -> dict[str, list[str]]:
        """Switch to the new images. Return the names of the packages that have changed in each."""
        changed = {}
        mark = self.folder / UPDATE_MARK
        edition = edition_of(self.folder.parent)
        for recipe, old, renewed in self._changes.values():
            new = self.find(renewed)
            assert new, "the image was built before the commit"
            changed[recipe.name] = sorted(
                name for name, _ in versions_of(new).items() - versions_of(old).items()
            )
            for folder in (self.folder, self.cache):
                write_atomically(folder / f"{recipe.key}.ref", new.name)
                (folder / f"{renewed.key}.ref").unlink(missing_ok=True)
            # Every home that uses the old image has links of its own to its files.
            remove_tree(self.cache / old.name)
            if not recipe.is_system:
                edition = time.strftime("%Y%m%d%H%M%S", time.gmtime())
        self.folder.mkdir(parents=True, exist_ok=True)
        write_atomically(mark, edition)
        remove_tree(self.downloads)
        return changed


def days_since_update(store: ImageStore) -> int:
    """Return how long ago the home's oldest image was built, or was last found to be up to date."""
    named = (
        store.folder / reference.read_text() / PACKAGE_VERSIONS for reference in store.folder.glob("*.ref")
    )
    built = min((one.stat().st_mtime for one in named if one.exists()), default=time.time())
    mark = store.folder / UPDATE_MARK
    return int(time.time() - max(built, mark.stat().st_mtime if mark.exists() else 0)) // 86_400
