"""Templates, their versions and their builds."""

from datetime import datetime
from typing import Annotated, Any, Literal

from pydantic import Field

from keyvm.models.accounts import TokenRequest
from keyvm.models.base import Binary, Reply, Request
from keyvm.models.sizes import CapsRequest
from keyvm.models.workspaces import Inputs, Key, Operation

Slug = Annotated[str, Field(pattern=r"^[a-z0-9][a-z0-9._-]{0,62}$")]
Owner = Literal["platform", "organization"]
BuildState = Literal[
    "queued", "building", "testing", "publishing", "published", "succeeded", "failed", "canceled"
]


class _VersionRequest(Request):
    template_slug: Slug
    display_name: Annotated[str, Field(min_length=1, max_length=128)] | None = None
    description: Annotated[str, Field(max_length=4096)] | None = None
    auto_publish: bool = True


class BuildRequest(_VersionRequest):
    recipe: dict[str, Any] = Field(description="As /v1/template-recipe.schema.json describes it")
    no_cache: bool = Field(False, description="Run every step again")


class CheckRequest(Request):
    recipe: dict[str, Any] = Field(description="As for a build, but its files need not be uploaded")


class RecipeCheck(Reply):
    steps: list[str] = Field(description="What a build would do, in order")


class SaveRequest(_VersionRequest):
    checkpoint_id: Key | None = Field(None, description="Save this checkpoint, not the workspace as it is")
    settings: dict[str, Any] | None = Field(None, description="Each part replaces that of its template")
    defaults: dict[str, Any] | None = None


class TestInstanceRequest(TokenRequest):
    key: Key | None = None
    caps: CapsRequest | None = None
    inputs: Inputs | None = None


class UploadRequest(Request):
    sha256: str = Field(pattern=r"^[0-9a-f]{64}$")
    size: int = Field(ge=0)
    kind: Literal["file", "tar"]


class Upload(Reply):
    sha256: str
    size: int
    kind: str
    state: Literal["pending", "available"]


class SignedUrl(Reply):
    url: str = Field(repr=False)
    expires_at: datetime


class Put(SignedUrl):
    method: str = "PUT"
    headers: dict[str, str] = Field(default_factory=dict)


class UploadReply(Reply):
    upload: Upload
    put: Put | None = None


class LogUrl(SignedUrl):
    bytes: int


class StepState(Reply):
    name: str
    state: Literal["pending", "running", "built", "cached", "failed"]


class BuildFailure(Reply):
    code: str
    message: str
    details: dict[str, Any] = Field(
        default_factory=dict, description="Such as `step`, `exit_code`, `output_tail`"
    )


class Registration(Reply):
    state: Literal["pending", "registered"]


class Provenance(Reply):
    recipe_sha256: str | None


class Build(Reply):
    id: str
    template_slug: str
    state: BuildState = Field(
        description="Once the version exists: `published` with auto_publish, or else `succeeded`"
    )
    registration: Registration
    target_version: int
    auto_publish: bool
    recipe: dict[str, Any] | None
    provenance: Provenance
    immutable_paths: list[str]
    steps: list[StepState]
    failure: BuildFailure | None = None
    cancel_requested_at: datetime | None = None
    created_at: datetime
    started_at: datetime | None = None
    completed_at: datetime | None = None

    @property
    def done(self) -> bool:
        return self.completed_at is not None


class BuildLog(Reply):
    build: Build
    data: Binary
    next_offset: int


class SaveReply(Reply):
    operation: Operation | None
    build: Build


class Immutable(Reply):
    paths: list[str]
    bytes: int


class Version(Reply):
    id: str
    version: int
    published: bool
    description: str | None = None
    source_kind: Literal["recipe", "workspace"]
    settings: dict[str, Any]
    immutable: Immutable | None = None
    created_at: datetime | None = None


class Template(Reply):
    id: str
    slug: str
    name: str
    owner: Owner
    computer_use: bool = False
    open_version: Version | None = Field(description="The newest published version")
    versions: list[Version] = Field(description="All versions, newest first")


class VersionRecipe(Reply):
    version: int
    source_kind: str
    recipe: dict[str, Any] | None
    settings: dict[str, Any]


class OfferedLanguage(Reply):
    id: str
    name: str
    version: str | None = Field(description="Null on an image, where it is the distribution's own")
    default: bool = Field(description="Whether the id without a version means this one")
    included: bool
    apt: list[str]


class Languages(Reply):
    base: str
    platform_base: bool
    data: list[OfferedLanguage]
