"""A mirror's lists of packages, and finding all that some packages need."""

import collections
import functools
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass

from keyvm.common.errors import KeyvmError
from keyvm.runtimes.images.debian import versions

_NEED = re.compile(r"([a-z0-9][a-z0-9+.-]*)(?::\w+)?\s*(?:\(\s*([<=>]+)\s*([^\s)]+)\s*\))?")
_PRIORITIES = ["required", "important", "standard"]
# This is a name, with a relation and a version that are both empty if any version will do.
Need = tuple[str, str, str]


def read_fields(paragraph: str) -> dict[str, str]:
    return dict(re.findall(r"^([\w-]+): ?(.*(?:\n .*)*)", paragraph, re.MULTILINE))


@dataclass(frozen=True, eq=False)
class Package:
    mirror: str
    fields: Mapping[str, str]

    @property
    def name(self) -> str:
        return self.fields["Package"]

    @property
    def version(self) -> str:
        return self.fields["Version"]

    @property
    def needs(self) -> list[list[Need]]:
        """Return the dependencies, each as a list of alternatives."""
        text = ",".join(self.fields.get(name, "") for name in ("Pre-Depends", "Depends"))
        return [_NEED.findall(one) for one in text.split(",") if one.strip()]

    def meets(self, need: Need) -> bool:
        name, relation, bound = need
        offers = [(self.name, "=", self.version), *_NEED.findall(self.fields.get("Provides", ""))]
        return any(
            offered == name and (not relation or (version and versions.holds(version, relation, bound)))
            for offered, _, version in offers
        )


class Index:
    """The lists have some 70,000 packages, so only those that are asked for are parsed."""

    def __init__(self, lists: Iterable[tuple[str, bytes]]) -> None:
        """Each list comes with the URL of its mirror."""
        self._paragraphs = collections.defaultdict[str, list[tuple[str, bytes]]](list)
        self._providers = collections.defaultdict[str, set[str]](set)
        self._packages: dict[str, Package] = {}
        self.essential: list[str] = []
        self.required: list[str] = []
        for mirror, content in lists:
            for paragraph in filter(None, content.strip().split(b"\n\n")):
                name = paragraph.partition(b"\n")[0].removeprefix(b"Package: ").decode()
                self._paragraphs[name].append((mirror, paragraph))
                for provided, _, _ in _NEED.findall(
                    paragraph.partition(b"\nProvides:")[2].partition(b"\n")[0].decode()
                ):
                    self._providers[provided].add(name)
                if b"\nEssential: yes" in paragraph:
                    self.essential.append(name)
                if b"\nPriority: required" in paragraph:
                    self.required.append(name)

    def _newest(self, name: str) -> Package:
        if name not in self._packages:
            found = [Package(mirror, read_fields(text.decode())) for mirror, text in self._paragraphs[name]]
            order = functools.cmp_to_key(versions.compare)
            self._packages[name] = max(found, key=lambda one: order(one.version))
        return self._packages[name]

    def _candidates(self, alternatives: list[Need]) -> Iterator[Package]:
        """Yield the packages that meet a dependency, in the order in which apt prefers them."""

        def rank(package: Package) -> tuple[int, str]:
            priority = package.fields.get("Priority", "")
            return [*_PRIORITIES, priority].index(priority), package.name

        for need in alternatives:
            itself = [self._newest(need[0])] if need[0] in self._paragraphs else []
            providers = sorted(map(self._newest, self._providers.get(need[0], ())), key=rank)
            yield from (one for one in (*itself, *providers) if one.meets(need))

    def closure(self, names: Iterable[str], installed: Collection[str] = ()) -> list[Package]:
        """Return these packages and all that they need. Among alternatives, an installed one is preferred."""
        chosen: dict[str, Package] = {}
        pending = collections.deque([(name, "", "")] for name in names)
        # A choice waits until all that leaves none has been taken, since that often settles it.
        choices = collections.deque[list[Package]]()
        while pending or choices:
            if pending:
                alternatives = pending.popleft()
                if not (candidates := list(self._candidates(alternatives))):
                    raise _lacks(alternatives[0][0])
                if len(candidates) > 1 and (
                    len(alternatives) > 1 or candidates[0].name != alternatives[0][0]
                ):
                    choices.append(candidates)
                    continue
                package = candidates[0]
            else:
                package = min(
                    choices.popleft(), key=lambda one: (one.name not in chosen, one.name not in installed)
                )
            if package.name not in chosen:
                chosen[package.name] = package
                pending += package.needs
        return list(chosen.values())


def _lacks(name: str) -> KeyvmError:
    return KeyvmError(
        "dependency_unavailable",
        f"The Debian mirror has no fitting version of the package {name}.",
        reason="package_not_found",
        hint="It may be in the middle of an update. Try again later, or set KEYVM_DEBIAN_MIRROR to another.",
        retryable=True,
    )
