"""Recipe v2: what a template is built from, and what its workspaces start with."""

import posixpath
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from keyvm.common.errors import KeyvmError
from keyvm.models.base import Request
from keyvm.models.egress import Entry
from keyvm.models.sizes import CapsRequest

SCHEMA = "shardflux.template-recipe.v2"
MAX_UPLOAD_BYTES = 5 << 30
MAX_ARCHIVE_ENTRIES = 200_000
# Images with these prefixes would let an agent read files of the host.
LOCAL_IMAGES = ("oci:", "oci-archive:", "docker-archive:")
OWN_FOLDERS = ("/dev", "/proc", "/sys", "/run", "/tmp", "/var/lib/keyvm")


def _lower(value: object) -> object:
    return value.strip().lower() if isinstance(value, str) else value


def _as_text(value: object) -> object:
    """Turn numbers and booleans back into text, since a YAML parser converts 8000 and true."""
    return str(value).lower() if isinstance(value, int | float) else value


def _absolute(path: str) -> str:
    if not path.startswith("/") or ".." in path.split("/"):
        raise ValueError("write an absolute path without `..`, such as /home/user/app")
    return "/" + posixpath.normpath(path).lstrip("/")


def _absolute_or_local(path: str) -> str:
    return _absolute(path) if path.startswith("/") else path


def _octal(mode: object) -> object:
    if isinstance(mode, int):
        raise ValueError('write it in quotes, as in "0644"')
    return mode


def _package(name: str) -> str:
    if name.startswith("-") or not name.isprintable():
        raise ValueError("write a package's name, with its version if need be, and no option")
    return name.strip()


Lower = BeforeValidator(_lower)
Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9 ._-]{0,47}$")]
Variable = Annotated[str, Field(max_length=128, pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")]
Value = Annotated[str, Field(max_length=32_768, pattern=r"^[^\x00]*$"), BeforeValidator(_as_text)]
InputValue = Annotated[str, Field(max_length=4096, pattern=r"^[^\x00\r\n]*$"), BeforeValidator(_as_text)]
Script = Annotated[
    str, Field(min_length=1, max_length=100_000, pattern=r"^[^\x00]*$"), BeforeValidator(_as_text)
]
Path = Annotated[str, Field(max_length=4096, pattern=r"^[^\x00]*$"), AfterValidator(_absolute)]
User = Annotated[
    str, Field(max_length=64, pattern=r"^[A-Za-z0-9_][A-Za-z0-9_.:-]*$"), BeforeValidator(_as_text)
]
Packages = Annotated[
    list[Annotated[str, Field(min_length=1, max_length=256), AfterValidator(_package)]],
    Field(max_length=1000),
]
Seconds = Annotated[int, Field(ge=1, le=86_400)]


class Part(Request):
    """Takes names in any letter case, and an empty value or list entry as if it were not there."""

    model_config = ConfigDict(serialize_by_alias=True, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _as_people_write(cls, given: object) -> object:
        if not isinstance(given, Mapping):
            return given
        fields = {_lower(name): value for name, value in given.items()}
        if len(fields) < len(given):
            raise ValueError("two of its names differ only in letter case; keep one")
        return {
            name: [one for one in value if one is not None] if isinstance(value, list) else value
            for name, value in fields.items()
            if value is not None
        }


class Language(Part):
    id: Annotated[str, Field(max_length=32), Lower]
    version: Annotated[str, Field(max_length=32), BeforeValidator(str)] | None = None

    @model_validator(mode="before")
    @classmethod
    def _by_name_alone(cls, given: object) -> object:
        return {"id": given} if isinstance(given, str) else given


class Pip(Part):
    packages: Packages = Field([])
    requirements: list[
        Annotated[
            str,
            Field(min_length=1, max_length=4096, pattern=r"^[^\x00]*$"),
            AfterValidator(_absolute_or_local),
        ]
    ] = Field([], max_length=32, description="Files in the template or, if relative, beside the recipe")

    @model_validator(mode="before")
    @classmethod
    def _as_a_list(cls, given: object) -> object:
        if not isinstance(given, list):
            return given
        files = [one for one in given if isinstance(one, str) and one.endswith(".txt")]
        packages = {"packages": [one for one in given if one is not None and one not in files]}
        return packages | {"requirements": files} if files else packages


class PackageLists(Part):
    apt: Packages = Field([])
    pip: Pip = Field(default_factory=Pip)
    npm: Packages = Field([], description="Installed globally")


class FileEntry(Part):
    source: str | None = Field(
        None, alias="from", description="A local file or folder, which the client uploads"
    )
    upload: Annotated[str, Field(pattern=r"^sha256:[0-9a-f]{64}$"), Lower] | None = None
    kind: Annotated[Literal["file", "tar"], Lower] | None = None
    to: Path
    owner: User | None = Field(None, description="Default: root")
    mode: Annotated[str, Field(pattern=r"^[0-7]{3,4}$"), BeforeValidator(_octal)] | None = Field(
        None, description="The mode of a file, or of a folder itself"
    )


class Command(Part):
    run: Script = Field(description="A script for bash, which stops at the first command that fails")
    user: User | None = None
    cwd: Path | None = None


class BuildStep(Command):
    """A step of the build. It runs as root unless it names a user."""

    name: Name
    timeout_seconds: Seconds = 3600


class Network(Part):
    mode: Annotated[Literal["auto", "none", "registries", "allowlist", "internet"], Lower] = Field(
        "auto",
        description="auto: packages come from the host's registries, and steps reach every public host",
    )
    allow: list[Entry] = Field([], max_length=1000)

    @model_validator(mode="after")
    def _allow_has_an_effect(self) -> Self:
        if self.allow and self.mode in ("none", "internet"):
            raise ValueError(f"allow has no effect in the mode {self.mode}; leave one out")
        return self


class Building(Part):
    languages: list[Language] = Field([], max_length=16)
    packages: PackageLists = Field(default_factory=PackageLists)
    files: list[FileEntry] = Field([], max_length=200)
    steps: list[BuildStep] = Field([], max_length=100)
    network: Network = Field(default_factory=Network)
    caps: CapsRequest | None = Field(None, description="The size of the machine that builds")


class Input(Part):
    kind: Annotated[Literal["text", "secret"], Lower] = "text"
    default: InputValue | None = None
    required: bool = False
    description: Annotated[str, Field(max_length=1024)] | None = None

    @model_validator(mode="after")
    def _secrets_have_no_default(self) -> Self:
        if self.kind == "secret" and self.default is not None:
            raise ValueError("a secret's value comes from the secret of its name; leave default out")
        return self


class StartCommand(Command):
    name: Name
    when: Annotated[Literal["create", "boot", "resume"], Lower] = "create"
    timeout_seconds: Seconds = 600


class Ready(Part):
    port: Annotated[int, Field(ge=1, le=65535)] | None = None
    command: Script | None = None
    timeout_seconds: Seconds = 60

    @model_validator(mode="after")
    def _one_test(self) -> Self:
        if (self.port is None) == (self.command is None):
            raise ValueError("give either port or command")
        return self


class Initialized(Part):
    compatibility: Annotated[Literal["cpu-service-v1", "cpu-service-fresh-inputs-v1"], Lower]
    reset: Script = Field(description="Runs in each new workspace, with its id in KEYVM_CLONE_ID")
    timeout_seconds: Seconds = Field(description="How long the reset may take")
    fresh_env_names: list[Variable] = Field([], max_length=64, description="Inputs that the reset takes up")

    @model_validator(mode="after")
    def _fresh_names_need_their_profile(self) -> Self:
        if self.fresh_env_names and self.compatibility == "cpu-service-v1":
            raise ValueError("fresh_env_names needs the compatibility cpu-service-fresh-inputs-v1")
        return self


class Service(Command):
    ready: Ready | None = None
    initialized_cpu: Initialized | None = None

    @model_validator(mode="after")
    def _fit_to_be_copied(self) -> Self:
        is_unprivileged = self.user and self.user.partition(":")[0] not in ("root", "0")
        if self.initialized_cpu and not (is_unprivileged and self.ready and self.ready.command):
            raise ValueError("with initialized_cpu, give a user other than root, and ready.command")
        return self


class Defaults(Part):
    lifetime: Annotated[Literal["persistent", "session"], Lower] | None = None
    idle_timeout_seconds: Seconds | None = Field(None, description="Idle time before a session is deleted")
    limits: CapsRequest | None = Field(None, description="The size of a workspace that asks for none")


class Settings(Part):
    env: dict[Variable, Value] = Field({}, max_length=256)
    inputs: dict[Variable, Input] = Field({}, max_length=64)
    start: list[StartCommand] = Field([], max_length=32)
    services: dict[Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9._-]{0,47}$")], Service] = Field(
        {}, max_length=32
    )
    defaults: Defaults = Field(default_factory=Defaults)

    @property
    def secret_inputs(self) -> dict[str, Input]:
        return {name: one for name, one in self.inputs.items() if one.kind == "secret"}

    @model_validator(mode="after")
    def _names_are_distinct(self) -> Self:
        if both := self.env.keys() & self.inputs.keys():
            raise ValueError(f"{min(both)} is in env and in inputs; keep one")
        if len({step.name for step in self.start}) < len(self.start):
            raise ValueError("two start commands have one name; rename one")
        for service in self.services.values():
            fresh = service.initialized_cpu.fresh_env_names if service.initialized_cpu else ()
            if unknown := set(fresh) - self.inputs.keys():
                raise ValueError(f"{min(unknown)} is in fresh_env_names; declare it in inputs")
        return self


class DockerfileSource(Part):
    text: str = Field(max_length=1 << 20, pattern=r"^[^\x00]*$")
    context: Annotated[str, Field(pattern=r"^sha256:[0-9a-f]{64}$"), Lower] | None = Field(
        None, description="The uploaded tar file that COPY and ADD take from"
    )
    args: dict[Variable, Value] = Field({}, max_length=256, description="Values for ARG")
    target: Annotated[str, Field(max_length=128)] | None = Field(None, description="Default: the last stage")


class Recipe(Part):
    format: Literal["shardflux.template-recipe.v2"] = Field("shardflux.template-recipe.v2", alias="schema")
    base: Annotated[str, Field(min_length=1, max_length=4096)] | None = Field(
        None, description="A template, as SLUG or SLUG@VERSION"
    )
    image: Annotated[str, Field(min_length=1, max_length=4096)] | None = Field(
        None, description="An OCI image, in place of a base"
    )
    dockerfile: DockerfileSource | None = Field(
        None, description="A Dockerfile, in place of a base and its steps"
    )
    build: Building = Field(default_factory=Building)
    settings: Settings = Field(default_factory=Settings)
    immutable: Annotated[list[Path], Field(max_length=8)] | None = Field(
        None, description="Folders that every workspace has read-only, from the newest published version"
    )

    @model_validator(mode="after")
    def _one_base(self) -> Self:
        if sum(one is not None for one in (self.base, self.image, self.dockerfile)) != 1:
            raise ValueError("give either base, such as minimal, or image")
        if self.dockerfile and (steps := self.build.model_fields_set - {"network", "caps"}):
            raise ValueError(f"a Dockerfile has all the steps; leave build.{min(steps)} out")
        return self


P = TypeVar("P", bound=Part)


_EXPECTED = {
    "list": "a list",
    "dict": "a mapping",
    "string": "text",
    "int": "a whole number",
    "bool": "true or false",
}
_PATTERNS = {
    r"^[A-Za-z0-9][A-Za-z0-9 ._-]{0,47}$": "have up to 48 letters, digits, spaces and the signs . _ -",
    r"^[A-Za-z0-9][A-Za-z0-9._-]{0,47}$": "have up to 48 letters, digits, dots, dashes and underscores",
    r"^[A-Za-z_][A-Za-z0-9_]*$": "have only letters, digits and underscores, and begin with no digit",
    r"^[A-Za-z0-9_][A-Za-z0-9_.:-]*$": "be a user's name or number, or USER:GROUP",
    r"^[0-7]{3,4}$": "be three or four octal digits, such as 0644",
    r"^sha256:[0-9a-f]{64}$": "be sha256: and 64 hexadecimal digits",
    r"^[^\x00]*$": "have no zero byte",
    r"^[^\x00\r\n]*$": "be one line",
}


def _kind_of(value: object) -> str:
    kinds: dict[type, str] = {
        list: "a list",
        dict: "a mapping",
        str: "text",
        bool: "true or false",
        type(None): "empty",
    }
    return kinds.get(type(value), "a number")


def refuse(field: str, reason: str, problem: str, fix: str, **details: object) -> KeyvmError:
    details["field"] = field
    return KeyvmError("validation_failed", f"{field}: {problem}.", reason=reason, hint=fix, details=details)


def parse(kind: type[P], document: object, root: str = "recipe") -> P:
    """Validate a document, or raise KeyvmError about the first field that is wrong."""
    try:
        return kind.model_validate(document)
    except ValidationError as error:
        issue = error.errors()[0]
    place = [part for part in issue["loc"] if part != "[key]"]
    field = root + "".join(f"[{part}]" if isinstance(part, int) else f".{part[:64]}" for part in place)
    problem = issue["msg"].removeprefix("Value error, ")
    fix = "Correct it; `keyvm template schema` has every field."
    if issue["type"] == "extra_forbidden":
        problem = "there is no such field"
        fix = f"Use one of: {', '.join(_fields_at(kind, place[:-1]))}."
    elif issue["type"] == "missing":
        problem = "it is missing"
        fix = "Add it."
    elif issue["type"] == "model_type":
        problem = f"it must be a mapping, and is {_kind_of(issue['input'])}"
        fix = f"Write it as `name: value` lines, with some of: {', '.join(_fields_at(kind, place))}."
    elif expected := _EXPECTED.get(re.sub("_(type|parsing|from_float)$", "", issue["type"])):
        problem = f"it must be {expected}, and is {_kind_of(issue['input'])}"
    elif issue["type"] == "string_pattern_mismatch":
        problem = f"it must {_PATTERNS.get(issue['ctx']['pattern'], 'be written as its schema says')}"
    else:
        problem = re.sub(r"^(Input|String|List|Dictionary) should ", "it must ", problem)
        problem = problem.replace(" after validation", "")
    raise refuse(field, _reason_for(field), problem, fix)


def _fields_at(kind: type[Part], place: list[str | int]) -> list[str]:
    schema = node = kind.model_json_schema()

    def follow(node: dict[str, Any]) -> Any:
        node = node.get("anyOf", [node])[0]
        return schema["$defs"][node["$ref"].rpartition("/")[2]] if "$ref" in node else node

    for part in place:
        inside = node.get("properties", {}).get(part) or node.get("items")
        node = follow(inside or next(iter(node["patternProperties"].values())))
    return list(node["properties"])


def _reason_for(field: str) -> str:
    if ".packages." in field:
        return "invalid_package"
    if ".immutable[" in field or field.endswith(".to"):
        return "invalid_path"
    return "invalid_settings" if "settings" in field.split(".")[:2] else "invalid_recipe"


def json_schema() -> dict[str, Any]:
    """Return the recipe's JSON Schema, with the short forms of languages and pip packages."""
    schema = Recipe.model_json_schema()
    for name, short in (
        ("Language", {"type": "string"}),
        ("Pip", {"type": "array", "items": {"type": "string"}}),
    ):
        schema["$defs"][name] = {"anyOf": [schema["$defs"][name], short]}
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}
