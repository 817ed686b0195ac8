"""A recipe as a list of steps, each of which makes one layer."""

import shlex
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from keyvm.models.egress import EgressPolicy
from keyvm.models.recipes import FileEntry, Network, Recipe
from keyvm.resources.templates import languages
from keyvm.resources.templates.catalog import Version
from keyvm.runtimes.connection import AgentConnection

_PYTHON, _NODE = languages.OFFERS[:2]


@dataclass(frozen=True)
class Step:
    name: str
    script: str = ""
    file: FileEntry | None = None
    user: str = "0"
    cwd: str | None = None
    env: dict[str, str] = field(default_factory=dict)
    timeout_seconds: int = 3600
    installs_packages: bool = False
    # A Dockerfile's step has a command line in place of a script, or else puts files with this content.
    argv: tuple[str, ...] = ()
    content: str = ""
    put: Callable[[AgentConnection], Awaitable[None]] | None = None

    @property
    def identity(self) -> str:
        """Return everything that decides the step's result, apart from the outside world."""
        usual = (
            self.script,
            self.file and self.file.model_dump(),
            self.user,
            self.cwd,
            sorted(self.env.items()),
        )
        return repr((usual, self.argv, self.content) if self.argv or self.content else usual)

    def egress(self, network: Network) -> EgressPolicy:
        if network.mode != "auto":
            return EgressPolicy(mode=network.mode, allow=network.allow)
        return (
            EgressPolicy(mode="registries", allow=network.allow) if self.installs_packages else EgressPolicy()
        )


def _apt(packages: list[str]) -> str:
    install = f"apt-get install -y -q --no-install-recommends {shlex.join(packages)}"
    # Slim images lack this folder, without which Java's packages fail.
    prepare = "mkdir -p /usr/share/man/man1; apt-get update -q --error-on=any"
    return f"{prepare}; {install}; apt-get clean; rm -rf /var/lib/apt/lists/*"


def steps_of(recipe: Recipe, base: Version, env: dict[str, str]) -> list[Step]:
    """Return the steps. Those that change least come first, so that the cache serves most."""
    build = recipe.build
    steps = []

    def install(name: str, script: str, env: dict[str, str] = env) -> None:
        steps.append(Step(name, script, env=env, installs_packages=True))

    offers = languages.choose(build.languages, base.languages is not None)
    of_languages = [name for offer in offers if offer.key not in (base.languages or ()) for name in offer.apt]
    for name, packages in (("languages", of_languages), ("apt packages", build.packages.apt)):
        if packages:
            install(name, _apt(packages), {})
    with_pip = f"python3 -m pip --version >/dev/null 2>&1 || {{ {_apt(list(_PYTHON.apt))}; }}; "
    pip = (
        with_pip
        + "PIP_BREAK_SYSTEM_PACKAGES=1 PIP_ROOT_USER_ACTION=ignore python3 -m pip install --no-cache-dir"
    )
    if build.packages.pip.packages:
        install("pip packages", f"{pip} {shlex.join(build.packages.pip.packages)}")
    if build.packages.npm:
        with_npm = f"command -v npm >/dev/null || {{ {_apt(list(_NODE.apt))}; }}; "
        install("npm packages", f"{with_npm}npm install -g --cache /tmp/npm {shlex.join(build.packages.npm)}")
    steps += [Step(f"files {entry.to}", file=entry) for entry in build.files]
    if requirements := build.packages.pip.requirements:
        install("pip requirements", f"{pip} {shlex.join(f'--requirement={path}' for path in requirements)}")
    return steps + [
        Step(one.name, one.run, None, one.user or "0", one.cwd, env, one.timeout_seconds)
        for one in build.steps
    ]
