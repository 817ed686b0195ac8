"""The parts of an image's index, manifest and configuration that keyvm reads."""

from typing import Annotated, TypeVar

from pydantic import BaseModel, Field, ValidationError, model_validator

from keyvm.runtimes.host.architecture import this_architecture
from keyvm.runtimes.images.oci import limits, refusals

Digest = Annotated[str, Field(pattern=r"^(sha256:[0-9a-f]{64}|sha512:[0-9a-f]{128})$")]
Text = Annotated[str, Field(pattern=r"^[^\x00]*$")]


class GoJson(BaseModel):
    """This model reads JSON as Docker and skopeo do: keys match in any letter case, and null means absent."""

    @model_validator(mode="before")
    @classmethod
    def _fold_keys(cls, data: object) -> object:
        if not isinstance(data, dict):
            return data
        return {key.casefold(): value for key, value in data.items() if value is not None}


class Platform(GoJson):
    os: str
    architecture: str

    def __str__(self) -> str:
        return f"{self.os}/{self.architecture}"


class Descriptor(GoJson):
    digest: Digest
    size: int = 0
    urls: list[str] = []
    platform: Platform | None = None

    @property
    def file_name(self) -> str:
        return self.digest.partition(":")[2]


class Index(GoJson):
    """Any manifest reads as an index with no entries."""

    manifests: list[Descriptor] = []

    def variants(self) -> list[Descriptor]:
        """Return the entries that skopeo chooses among on this platform."""
        wanted = _this_platform()
        found = [entry for entry in self.manifests if str(entry.platform or wanted) == wanted]
        if self.manifests and not found:
            require_this_platform([entry.platform for entry in self.manifests if entry.platform])
        if len(found) > limits.MAX_VARIANTS:
            raise refusals.too_large(f"more than {limits.MAX_VARIANTS} variants for {wanted}")
        return found


class Manifest(GoJson):
    config: Descriptor
    layers: list[Descriptor] = []

    @property
    def size(self) -> int:
        return sum({blob.digest: max(blob.size, 0) for blob in (self.config, *self.layers)}.values())

    def require_pullable(self) -> None:
        if len(self.layers) > limits.MAX_LAYERS:
            raise refusals.too_large(f"more than {limits.MAX_LAYERS} layers")
        refusals.require_size(self.size)
        # skopeo would fetch such layers from wherever the image's author likes.
        if any(blob.urls for blob in (self.config, *self.layers)):
            raise refusals.unusable(
                "image_unsupported",
                "The image has foreign layers, which are kept at other addresses.",
                "Use an image that holds all its layers.",
            )


class Process(GoJson):
    user: Text = ""
    cwd: Text = Field("", alias="workingdir")
    env: list[Text] = []


class RootFileSystem(GoJson):
    diff_ids: list[Digest] = []


class Configuration(Platform):
    config: Process = Process()
    rootfs: RootFileSystem


Document = TypeVar("Document", bound=BaseModel)


def parse(kind: type[Document], content: bytes) -> Document:
    try:
        return kind.model_validate_json(content)
    except ValidationError as error:
        field = ".".join(map(str, error.errors()[0]["loc"])) or "JSON"
        raise refusals.unusable(
            "image_unsupported",
            f"This is not an OCI or Docker image: its {kind.__name__.lower()} has no valid {field}.",
            "Name a container image, built by a current tool.",
        ) from None


def _this_platform() -> str:
    # Debian and OCI have the same names for the architectures that keyvm runs on.
    return f"linux/{this_architecture().debian}"


def require_this_platform(offered: list[Platform]) -> None:
    wanted = _this_platform()
    # Attestations appear in an index as unknown/unknown.
    names = sorted({str(platform) for platform in offered} - {"unknown/unknown"})
    if wanted not in names:
        shown = refusals.printable(", ".join(names)) or "no platform"
        raise refusals.unusable(
            "image_platform_mismatch",
            f"The image is for {shown}, and this computer runs {wanted}.",
            f"Use a tag that has {wanted}, or build the image with --platform {wanted}.",
        )
