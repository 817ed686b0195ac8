"""Argument schemas in the plain form that every MCP client accepts: inline, typed, and never null."""

from collections.abc import Collection, Iterator
from itertools import islice
from typing import Any

from jsonschema import Draft202012Validator, ValidationError

from keyvm.common.errors import KeyvmError

Schema = dict[str, Any]

_MAX_ISSUES = 10
_UNLISTED = ("minLength", "maxLength", "minItems", "maxItems", "minimum", "maximum", "pattern")
# The library's own messages quote the whole value, which may have megabytes.
_MESSAGES = {
    "type": "must be of type {}",
    "enum": "must be one of {}",
    "pattern": "must match {}",
    "minimum": "must be at least {}",
    "maximum": "must be at most {}",
    "minLength": "must have at least {} characters",
    "maxLength": "must have at most {} characters",
    "minItems": "must have at least {} items",
    "maxItems": "must have at most {} items",
    "maxProperties": "must have at most {} entries",
}


def string(description: str, shortest: int = 1, longest: int = 4096, **more: object) -> Schema:
    return {"type": "string", "description": description, "minLength": shortest, "maxLength": longest, **more}


def choice(description: str, *values: str) -> Schema:
    return {"type": "string", "description": description, "enum": list(values)}


def integer(description: str, least: int, most: int = 2**53 - 1, **more: object) -> Schema:
    return {"type": "integer", "description": description, "minimum": least, "maximum": most, **more}


def boolean(description: str, default: bool = False) -> Schema:
    return {"type": "boolean", "description": description, "default": default}


def array(description: str, items: Schema, fewest: int, most: int) -> Schema:
    return {"type": "array", "description": description, "items": items, "minItems": fewest, "maxItems": most}


def text_map(description: str) -> Schema:
    return {"type": "object", "description": description, "additionalProperties": {"type": "string"}}


def record(required: dict[str, Schema], optional: dict[str, Schema]) -> Schema:
    schema = {"type": "object", "properties": required | optional, "additionalProperties": False}
    return schema | {"required": list(required)} if required else schema


def for_listing(schema: Schema, without: Collection[str] = ()) -> Schema:
    """Return a schema without these arguments, and without what a model hardly ever needs to read.

    Calls are checked against the whole schema, and an error names the bound that was passed.
    """
    shown = {name: value for name, value in schema.items() if name not in _UNLISTED and value is not False}
    if not shown.get("description"):
        shown.pop("description", None)
    if "items" in shown:
        shown["items"] = for_listing(shown["items"])
    if "properties" in shown:
        shown["properties"] = {
            name: for_listing(one, without)
            for name, one in shown["properties"].items()
            if name not in without
        }
    return shown


def invalid_arguments(*issues: tuple[str, str]) -> KeyvmError:
    """Build the error. Each issue is a path such as `/edits/0/old_text`, and what is wrong there."""
    return KeyvmError(
        "invalid_arguments",
        "; ".join(f"{path[1:]} {message}" for path, message in issues) + ".",
        hint="Correct the arguments and call again. Nothing was done.",
        details={"issues": [{"path": path, "message": message} for path, message in issues]},
    )


class Arguments:
    """A published schema, and the check against it."""

    def __init__(self, schema: Schema) -> None:
        self.schema = schema
        self._validator = Draft202012Validator(schema)

    def check(self, given: dict[str, Any]) -> dict[str, Any]:
        """Validate the arguments and fill in their defaults. An optional object that is null is left out."""
        optional = self.schema["properties"].keys() - set(self.schema.get("required", ()))
        objects = {name for name in optional if self.schema["properties"][name]["type"] == "object"}
        given = {name: value for name, value in given.items() if value is not None or name not in objects}
        found = (issue for error in self._validator.iter_errors(given) for issue in _issues(error))
        if issues := dict.fromkeys(islice(found, _MAX_ISSUES)):
            raise invalid_arguments(*issues)
        defaults = {
            name: one["default"] for name, one in self.schema["properties"].items() if "default" in one
        }
        # JSON Schema counts 5.0 as an integer, and some models write it so.
        return defaults | {
            name: int(value) if self.schema["properties"][name]["type"] == "integer" else value
            for name, value in given.items()
        }


def _issues(error: ValidationError) -> Iterator[tuple[str, str]]:
    path = "".join(f"/{str(part)[:64]}" for part in error.absolute_path)
    schema: Any = error.schema
    instance: Any = error.instance
    if error.validator == "required":
        yield from ((f"{path}/{name}", "is required") for name in schema["required"] if name not in instance)
    elif error.validator == "additionalProperties":
        message = f"is unknown (known: {', '.join(schema['properties'])})"
        yield from ((f"{path}/{name[:64]}", message) for name in instance if name not in schema["properties"])
    else:
        yield path, _MESSAGES.get(str(error.validator), "is not valid").format(error.validator_value)
