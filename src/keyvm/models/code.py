"""Code cells, which run on a Jupyter kernel in a workspace."""

import base64
import contextlib
from typing import Annotated, Any, Literal

from pydantic import Field

from keyvm.models.base import Reply, Request
from keyvm.models.commands import MAX_WAIT_MS, Argument, EnvName, SessionId

ContextName = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9._-]{0,47}$")]
CellState = Literal["running", "succeeded", "failed", "timed_out", "interrupted", "kernel_died"]


class CellRequest(Request):
    """Run a cell, or find it by its id, and wait for it. Send it again to wait longer."""

    cell_id: SessionId
    code: str = Field(max_length=1 << 20)
    context: ContextName = Field("default", description="Each context has a kernel and variables of its own")
    restart: bool = Field(False, description="Start the context's kernel anew first")
    cwd: Annotated[Argument, Field(max_length=4096)] | None = Field(
        None, description="Where a new kernel starts"
    )
    env: dict[EnvName, Argument] = Field({}, max_length=4096, description="Variables for this cell alone")
    timeout_ms: int = Field(300_000, ge=1, le=86_400_000, description="When the code is interrupted")
    wait_ms: int = Field(MAX_WAIT_MS, ge=0, le=MAX_WAIT_MS)
    offsets: dict[Literal["stdout", "stderr"], Annotated[int, Field(ge=0)]] | None = Field(
        None, description="Leave out the text before these bytes, and answer as soon as there is more"
    )


class CellError(Reply):
    name: str
    message: str
    traceback: str


class Table(Reply):
    """A data frame's first 100 rows and columns."""

    columns: list[Any]
    index: list[Any]
    rows: list[list[Any]]
    total_rows: int


class CellOutput(Reply):
    """Something that the code has shown, or the value of its last expression."""

    is_value: bool
    data: dict[str, Any] = Field(description="Its forms by media type, as in a notebook")
    table: Table | None = None

    @property
    def text(self) -> str | None:
        return text if isinstance(text := self.data.get("text/plain"), str) else None

    @property
    def image(self) -> tuple[str, bytes] | None:
        """Return `png` or `jpeg` and the picture's bytes, if it is a picture."""
        for kind, start in (("png", b"\x89PNG"), ("jpeg", b"\xff\xd8")):
            with contextlib.suppress(KeyError, ValueError, TypeError):
                if (data := base64.b64decode(self.data[f"image/{kind}"])).startswith(start):
                    return kind, data
        return None


class Cell(Reply):
    cell_id: str
    context: str
    state: CellState
    new_kernel: bool = Field(False, description="Whether a kernel was started for it, with no variables")
    execution_count: int | None = None
    stdout: str = ""
    stderr: str = ""
    stdout_size: int = 0
    stderr_size: int = 0
    outputs: list[CellOutput] = Field(default_factory=list, description="Given once the cell has ended")
    omitted_outputs: int = 0
    error: CellError | None = None
    note: str | None = Field(None, description="What has happened to the kernel")
    notices: list[str] = Field(default_factory=list, description="The daemon's notices, each given once")

    @property
    def value(self) -> str | None:
        """Return the last expression's value as text."""
        return next((one.text for one in self.outputs if one.is_value), None)

    @property
    def images(self) -> list[tuple[str, bytes]]:
        return [image for one in self.outputs if (image := one.image)]

    @property
    def tables(self) -> list[Table]:
        return [one.table for one in self.outputs if one.table]


class Context(Reply):
    name: str
    state: Literal["idle", "busy", "dead"]
    cwd: str | None = None
