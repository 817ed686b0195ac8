"""The `tool` decorator, which declares everything about a tool above its handler."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, Generic, Literal, TypedDict, TypeVar, Unpack

from mcp import types

from keyvm.mcp.schema import Schema, record
from keyvm.models.accounts import Permission

Fields = dict[str, Any]
R = TypeVar("R")
Handler = Callable[..., Awaitable[R]]
ANY_MODE = ("processful", "file_first")
Effect = Literal["reads", "changes", "destroys"]


@dataclass(frozen=True)
class Tool(Generic[R]):
    """A tool. Its handler gets its server's call object, then the checked arguments as keywords."""

    name: str
    description: str
    handler: Handler[R]
    effect: Effect
    idempotent: bool = False
    permission: Permission | None = None
    required: dict[str, Schema] = field(default_factory=dict)
    optional: dict[str, Schema] = field(default_factory=dict)
    needs_workspace: bool = True
    open_world: bool = False
    # The modes of workspace that it applies to. With none, it is about the project, and takes no key.
    modes: tuple[str, ...] = ("processful",)
    # The tool is listed only while this is in use: one of /v1/features, or `person` if there is a session.
    feature: str | None = None

    @property
    def group(self) -> str:
        """Return the name under which KEYVM_MCP_TOOLS lists this tool with its kin, which is its module's."""
        return self.handler.__module__.rpartition(".")[2]

    def schema(self, required: dict[str, Schema], optional: dict[str, Schema]) -> Schema:
        """Return the schema with the arguments that a server adds to all tools. The tool's own win."""
        added = {name: one for name, one in optional.items() if name not in self.optional}
        return record(required | self.required, self.optional | added)

    def listing(self, schema: Schema) -> types.Tool:
        # A hint that says nothing is left out, since every client would put it before its model.
        reads = self.effect == "reads"
        annotations = types.ToolAnnotations(
            read_only_hint=reads or None,
            destructive_hint=None if reads else self.effect == "destroys",
            idempotent_hint=(self.idempotent and not reads) or None,
            open_world_hint=None if self.open_world else False,
        )
        return types.Tool(
            name=self.name, description=self.description, input_schema=schema, annotations=annotations
        )


class Traits(TypedDict, total=False):
    idempotent: bool
    permission: Permission
    required: dict[str, Schema]
    optional: dict[str, Schema]
    needs_workspace: bool
    open_world: bool
    modes: tuple[str, ...]
    feature: str


def tool(name: str, effect: Effect, **traits: Unpack[Traits]) -> Callable[[Handler[R]], Tool[R]]:
    """Declare a tool. The handler's docstring is the description that the model reads."""

    def declare(handler: Handler[R]) -> Tool[R]:
        return Tool(name, " ".join((handler.__doc__ or "").split()), handler, effect, **traits)

    return declare
