"""The languages that a recipe can add. All are Debian 13's own packages."""

from dataclasses import dataclass

from keyvm.models.recipes import Language, refuse


@dataclass(frozen=True)
class Offer:
    id: str
    name: str
    version: str
    apt: tuple[str, ...]
    is_default: bool = True

    @property
    def key(self) -> str:
        return f"{self.id}@{self.version}"


OFFERS = (
    Offer("python", "Python", "3.13", ("python3", "python3-pip", "python3-venv", "python3-dev")),
    Offer("node", "Node.js", "20", ("nodejs", "npm")),
    Offer("go", "Go", "1.24", ("golang-go",)),
    Offer("rust", "Rust", "1.85", ("rustc", "cargo")),
    Offer("java", "Java", "21", ("default-jdk-headless",)),
    Offer("java", "Java", "25", ("openjdk-25-jdk-headless",), is_default=False),
)


def offers_on(is_debian: bool) -> list[Offer]:
    return [offer for offer in OFFERS if is_debian or offer.is_default]


def choose(wanted: list[Language], is_debian: bool) -> list[Offer]:
    """Return the offers for these languages. An image gets whichever version its distribution has."""
    chosen: dict[str, Offer] = {}
    for index, language in enumerate(wanted):
        field = f"recipe.build.languages[{index}]"
        offers = offers_on(is_debian)
        versions = {one.version: one for one in offers if one.id == language.id and is_debian}
        default = next((one for one in offers if one.id == language.id and one.is_default), None)
        offer = versions.get(language.version) if language.version else default
        if not offer:
            choices = dict.fromkeys(f"{one.id} {one.version}" if is_debian else one.id for one in offers)
            problem = f"this base does not offer {language.id} {language.version or ''}".rstrip()
            raise refuse(field, "language_unavailable", problem, f"Use one of: {', '.join(choices)}.")
        if chosen.setdefault(offer.id, offer) != offer:
            raise refuse(field, "language_conflict", f"{offer.id} is there in two versions", "Keep one.")
    return list(chosen.values())
